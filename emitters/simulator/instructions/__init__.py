"""The meaning of each PTX instruction that the simulator knows. Each file adds a chapter of the ISA to `table.py`."""

from emitters.simulator.instructions import accesses, conversions, floats, integers, matrices, warps  # noqa: F401
from emitters.simulator.instructions.table import form

__all__ = ["form"]
