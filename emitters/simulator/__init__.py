"""Runs a module's GPU kernels on the CPU, and reports what would go wrong on a GPU.

`module.py` compiles a module and keeps its kernel IR, `retarget.py` rewrites that IR into checked code for the CPU,
`fibres.py` is the runtime that runs a block's threads, and `device.py` presents the result to the GPU loader.
"""

from emitters.simulator.device import SimulationError
from emitters.simulator.module import SimulatedModule, simulate

__all__ = ["SimulatedModule", "SimulationError", "simulate"]
