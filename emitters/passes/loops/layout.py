"""Transposes, ahead of a loop, a constant matrix whose short rows the loop sums, as in `matrix @ state`.

A sum along a row ends by folding its lanes together, which for a short row is most of the work. With the matrix
transposed, each lane has a sum of its own. One product would not repay the transposition, but a loop of them does.
"""

from collections.abc import Container

from emitters.hlo.builder import HloArray, operands_of
from emitters.hlo.module import Instruction
from emitters.indexing.index_maps import VIEWS
from emitters.passes.loops.counters import trip_count
from emitters.passes.loops.state import with_prepared_inputs
from emitters.passes.rewrite import Replacement

_FEWEST_TURNS = 8
_FEWEST_ROWS = 5
_LONGEST_ROW = 128
_MOST_BYTES = 1 << 18
"""The loop may read the original matrix too, and both should stay in cache."""


def transpose_invariant_matrices(loop: Instruction) -> Replacement:
    """Give each product of an invariant matrix and a vector a transposed copy of the matrix, made before the loop."""
    if (turns := trip_count(loop)) is not None and turns < _FEWEST_TURNS:
        return None
    return with_prepared_inputs(loop, _sum_columns)


def _sum_columns(value: Instruction, given: Container[Instruction]) -> tuple[Instruction, Instruction] | None:
    if not _sums_short_rows(value):
        return None
    matrix, vector = sorted(operands_of(value.operands[0]), key=lambda x: x.instruction.opcode == "broadcast")
    if not _is_invariant(matrix.instruction, given) or not _is_repeated_row(vector.instruction):
        return None
    transposed = matrix.transpose((1, 0))
    terms = transposed * HloArray(vector.instruction.operands[0]).broadcast(transposed.dims, [0])
    operands, attributes = (terms.instruction, value.operands[1]), {**value.attributes, "dimensions": (0,)}
    return Instruction("reduce", value.shape, operands, attributes, value.calls), transposed.instruction


def _sums_short_rows(value: Instruction) -> bool:
    if value.opcode != "reduce" or len(value.operands) != 2 or value.operands[0].opcode != "multiply":
        return False
    terms = value.operands[0].array
    if terms.rank != 2 or value.attributes["dimensions"] != (1,) or terms.nbytes > _MOST_BYTES:
        return False
    return terms.dims[0] >= max(_FEWEST_ROWS, terms.dims[1] // 2) and terms.dims[1] <= _LONGEST_ROW


def _is_invariant(value: Instruction, given: Container[Instruction]) -> bool:
    while value.opcode in VIEWS and value.opcode != "broadcast":
        value = value.operands[0]
    return value in given or value.opcode == "constant"


def _is_repeated_row(value: Instruction) -> bool:
    is_row = value.opcode == "broadcast" and value.attributes["dimensions"] == (1,)
    return is_row and value.operands[0].array.dims == value.array.dims[1:]
