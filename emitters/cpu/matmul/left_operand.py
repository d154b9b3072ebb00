"""Copies a transposed left operand, such as the one in a weight's gradient, so that the micro-kernel can stream it.

In place, each step of k would load a few elements from another page, and from one of a few sets of the cache. The copy
has the layout of `prepacking.py`, with rows for columns, so it moves whole vectors and transposes nothing.
"""

import math

from emitters.cpu.matmul.prepacking import packed, unpacked
from emitters.hlo.builder import operands_of, operation
from emitters.hlo.module import Instruction
from emitters.machine import Machine
from emitters.passes.dots import contiguous_axis, is_windows, materialized, viewed_array
from emitters.passes.rewrite import Replacement

_LEAST_SIDE = 64
"""With fewer rows or steps, the operand is too compact to need a copy."""
_FEWEST_COLUMNS = 128
"""With fewer columns, it is read too seldom to repay one."""
_LEAST_BYTES = 1 << 17


def with_packed_left(matmul: Instruction, machine: Machine) -> Replacement:
    (lhs, rhs), batch, depth = operands_of(matmul), matmul.attributes["batch"], matmul.attributes["depth"]
    first_k, operand = lhs.rank - depth, lhs.instruction
    if operand.opcode != "transpose" or not batch <= contiguous_axis(operand) < first_k:
        return None
    m, k, n = map(math.prod, (lhs.dims[batch:first_k], lhs.dims[first_k:], rhs.dims[batch + depth :]))
    if min(m, k) < _LEAST_SIDE or n < _FEWEST_COLUMNS or m * k * lhs.element.size < _LEAST_BYTES:
        return None
    source = viewed_array(operand)
    if source.opcode == "materialize" or source.array.size < operand.array.size or is_windows(operand):
        return None
    order = [*range(batch), *range(first_k, lhs.rank), *range(batch, first_k)]
    by_steps = lhs.transpose(order)
    copy = materialized(packed(by_steps, batch, depth, machine.vector_bytes // lhs.element.size))
    left = unpacked(copy, by_steps.dims, batch, depth).transpose(map(order.index, range(lhs.rank)))
    return operation("matmul", lhs.element, matmul.array.dims, left, rhs, **matmul.attributes)
