"""Recognises an operand that is weights: a view of a prepacked array, or a narrow array that is widened or dequantised.

No attribute survives in plain HLO, so the layout is found by following one element of the operand down to its source.
"""

import math
from collections.abc import Container
from typing import NamedTuple

from emitters.cpu.matmul.narrow_weights import NIBBLES, varying_operand
from emitters.hlo.module import Instruction
from emitters.indexing.algebra import Indices, delinearize, linearize, variables_for
from emitters.indexing.index_maps import VIEWS
from emitters.indexing.sizes import ceil_div

_UNPACKING = ("and", "concatenate", "shift-left", "shift-right-arithmetic", "shift-right-logical")
"""The operations that take nibbles out of the integers in their first operand."""
_LONGEST_CHAIN = 32


class Weights(NamedTuple):
    """The one large array from which a `matmul`'s right operand is made."""

    source: Instruction
    is_narrow: bool
    """Whether the array takes fewer bytes for each weight than the operand does."""
    is_prepacked: bool
    """Whether it has the layout of `prepacking.py`."""
    step_stride: int | None
    lane_stride: int | None
    """How far apart it holds the steps of k, and the columns. None stands for an uneven distance."""
    vector_bytes: int
    """What a prepacked vector of columns takes over the whole depth."""


def find_weights(
    rhs: Instruction, batch: int, depth: int, lanes: int, stored: Container[Instruction] = ()
) -> Weights | None:
    """Return what a right operand is made from, if that is prepacked or narrow, and is given or `stored`."""
    dims = rhs.array.dims
    groups = dims[:batch], dims[batch : batch + depth], dims[batch + depth :]
    batches, k, n = map(math.prod, groups)
    number, step, vector, lane = variables_for((batches, k, ceil_div(n, lanes), lanes))
    index = sum(map(delinearize, (number, step, vector * lanes + lane), groups), ())
    source, index = traced(rhs, index, stored)
    if source not in stored and source.opcode not in ("constant", "parameter"):
        return None
    position = linearize(index, source.array.dims)
    step_stride, lane_stride, vector_stride = (position.stride(at.as_atom()) for at in (step, lane, vector))
    has_whole_vectors = lane_stride == 1 and position.high < source.array.size
    is_prepacked = has_whole_vectors and vector_stride in (k * lanes, k * lanes / NIBBLES)
    has_nibbles = is_prepacked and vector_stride != k * lanes
    is_narrow = has_nibbles or source.array.element.size < rhs.array.element.size
    if 0 in (step_stride, lane_stride) or not (is_narrow or is_prepacked):
        return None
    vector_bytes = (vector_stride or 0) * source.array.element.size
    return Weights(source, is_narrow, is_prepacked, step_stride, lane_stride, vector_bytes)


def traced(value: Instruction, index: Indices, stored: Container[Instruction]) -> tuple[Instruction, Indices]:
    """Follow an element down through views and dequantising, and return the array and the position that it reaches."""
    for _ in range(_LONGEST_CHAIN):
        if value in stored:
            break
        if value.opcode in VIEWS:
            value, index = value.operands[0], VIEWS[value.opcode](value, index)
        elif value.opcode in _UNPACKING and value.array.element.is_integer:
            value = value.operands[0]
        elif source := varying_operand(value):
            value = source
        else:
            break
    return value, index
