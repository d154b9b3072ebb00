"""Runs the kernels of a GPU artifact on the CPU, and reports what would go wrong on a GPU."""

from emitters.simulator.device import SimulationError, simulate

__all__ = ["SimulationError", "simulate"]
