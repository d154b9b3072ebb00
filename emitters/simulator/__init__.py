"""Executes a GPU artifact's PTX on the CPU, and reports what would go wrong on a GPU.

The simulator follows NVIDIA's *PTX ISA*, and shares nothing with the code that it checks. It interprets each
instruction for many threads at once: a register is a NumPy array with one element for each thread.

`syntax.py` reads the PTX, `flow.py` orders its basic blocks, `decoding.py` gives each instruction its meaning from
`instructions/`, and `interpreter.py` runs them. `memory.py` checks every access, with `races.py`, and `counts.py`
measures them. `device.py` presents all this to the GPU loader.
"""

from emitters.simulator.counts import Counts
from emitters.simulator.faults import SimulationError
from emitters.simulator.module import SimulatedModule, simulate

__all__ = ["Counts", "SimulatedModule", "SimulationError", "simulate"]
