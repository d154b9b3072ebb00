"""Builds a concatenation of many pieces in place, one piece at a time."""

import math
from typing import Any

import numpy as np

from emitters.hlo.builder import HloArray, concatenate, constant, operands_of, operation
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import S64
from emitters.indexing.index_maps import concatenated_operands
from emitters.passes.rewrite import Replacement, Rules

MOST_FUSED_PIECES = 8
"""A concatenation of more pieces is not inlined, since each element would first have to search for its piece."""
_LARGEST_TINY_PIECE = 4
"""A piece of at most this many elements is written by straight code, which has its position as a constant."""
_SHORTEST_RUN = 4
"""Pieces that have fewer consecutive elements in the result would be written with scatters."""
_FEWEST_TRANSPOSED_ROWS = 16


def _stack_and_transpose(instruction: Instruction) -> Replacement:
    """Join many columns as rows, and transpose the result, which takes whole vectors where columns take scatters."""
    dims, (axis,) = instruction.array.dims, instruction.attributes["dimensions"]
    if len(instruction.operands) <= MOST_FUSED_PIECES or math.prod(dims[:axis]) < _FEWEST_TRANSPOSED_ROWS:
        return None
    if math.prod(dims[axis:]) >= _SHORTEST_RUN * len(instruction.operands):
        return None
    rows, inner = math.prod(dims[:axis]), math.prod(dims[axis + 1 :])
    pieces = [piece.reshape((rows, piece.dims[axis] * inner)).transpose((1, 0)) for piece in operands_of(instruction)]
    return concatenate(pieces, 0).transpose((1, 0)).reshape(dims)


def _update_each_piece(instruction: Instruction) -> Replacement:
    """Turn a concatenation of many pieces into one update in place for each piece.

    The starts are read from memory rather than compiled in, so that pieces of the same shape share a kernel.
    """
    if len(instruction.operands) <= MOST_FUSED_PIECES:
        return None
    shape, (axis,) = instruction.array, instruction.attributes["dimensions"]
    result = operation("unwritten", shape.element, shape.dims)
    for piece, start in concatenated_operands(instruction):
        mark: dict[str, Any] = {} if piece.array.size <= _LARGEST_TINY_PIECE else {"stored": True}
        first = operation("constant", S64, (), literal=np.array(start, np.int64), **mark)
        corner = [first if at == axis else constant(S64, 0) for at in range(shape.rank)]
        result = operation("dynamic-update-slice", shape.element, shape.dims, result, HloArray(piece), *corner)
    return result


CONCATENATIONS: Rules = {"concatenate": [_stack_and_transpose, _update_each_piece]}
