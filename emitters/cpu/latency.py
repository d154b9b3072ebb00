"""Decides how many vectors a long body works on side by side.

A processor overlaps successive steps of a loop only if the body is short. A hash or a binary search is one long chain
of operations that each wait for the one before, so it leaves most of the processor idle unless it has several vectors.
"""

from emitters.hlo.module import Instruction
from emitters.planning.costs import COSTS
from emitters.planning.kernels import Kernel

_LONG_CHAIN = 50
"""A chain of this many simple operations is longer than a processor looks ahead."""
_GATHER_LATENCY = 10
_MOST_QUADRUPLED_COST = 260
"""A body of more machine operations is at most doubled, since LLVM has to compile it once for each vector."""


def vectors_side_by_side(kernel: Kernel, element_size: int, cost: int) -> int:
    """Return how many vectors suit a body of `cost` operations, whose widest elements have `element_size` bytes."""
    if cost < _LONG_CHAIN or _longest_chain(kernel) < _LONG_CHAIN:
        return 1
    # Often only a few of the values have 64 bits, and the rest would fill half a vector.
    return 4 if element_size == 8 and cost <= _MOST_QUADRUPLED_COST else 2


def _longest_chain(kernel: Kernel) -> int:
    """Return the most operations that wait for each other. An elementary function counts as one."""
    lengths: dict[Instruction, int] = {}
    for instruction in kernel.body():
        own = _GATHER_LATENCY if instruction.opcode == "gather" else int(instruction.opcode in COSTS)
        lengths[instruction] = own + max((lengths.get(operand, 0) for operand in instruction.operands), default=0)
    return max(lengths.values())
