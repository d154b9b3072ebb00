"""Transposes the points that a pairwise computation reads over and over, as in `x[:, None] - y`.

The lanes run along the points of `y`. With its coordinates side by side in memory, each vector of one coordinate takes
several loads and shuffles, again for every point of `x`. From a transposed copy it takes one load.
"""

import math

from emitters.hlo.builder import HloArray, operands_of, stack
from emitters.hlo.module import Instruction
from emitters.passes.rewrite import Replacement

_COORDINATES = range(2, 9)
_FEWEST_POINTS = 32
_FEWEST_REPEATS = 32


def transpose_points(difference: Instruction) -> Replacement:
    """Have a subtraction of two broadcasts read the list of points that it repeats from a transposed copy."""
    if any(operand.opcode != "broadcast" for operand in difference.operands):
        return None
    left, right = map(_from_transposed, difference.operands)
    if left is None and right is None:
        return None
    return (left or HloArray(difference.operands[0])) - (right or HloArray(difference.operands[1]))


def _from_transposed(broadcast: Instruction) -> HloArray | None:
    """Return the same array as a broadcast of a transposed copy, if it repeats a list of points."""
    (source,), dims = operands_of(broadcast), broadcast.array.dims
    last_axes = (len(dims) - 2, len(dims) - 1)
    if broadcast.attributes["dimensions"][-2:] != last_axes or source.instruction.opcode == "transpose":
        return None
    *repeats, points, coordinates = dims
    is_list = source.dims[-2:] == (points, coordinates) and math.prod(source.dims[:-2]) == 1
    if (
        not is_list
        or coordinates not in _COORDINATES
        or points < _FEWEST_POINTS
        or math.prod(repeats) < _FEWEST_REPEATS
    ):
        return None
    # A plain transpose is a view, which would be inlined again. Fusion stores a stack whose elements are read often.
    rows = source.reshape((points, coordinates))
    return stack([rows[:, number] for number in range(coordinates)], 0).transpose((1, 0)).broadcast(dims, last_axes)
