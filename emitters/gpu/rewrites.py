"""Rewrite rules that cut one long chain of work into many, which fill a GPU."""

import math

from emitters.gpu.matmul import LONGEST_SUM
from emitters.hlo.builder import (
    Array,
    constant,
    elementwise,
    in_parts,
    instructions,
    operands_of,
    operation,
    pack,
    tuple_shape,
    unpack,
)
from emitters.hlo.module import Instruction
from emitters.hlo.reducers import identity, operator_of
from emitters.indexing.sizes import ceil_div
from emitters.passes.reductions import reduce_by
from emitters.passes.rewrite import Replacement

_ENOUGH_RESULTS = 1 << 19  # To give every multiprocessor a tile.
_SHORTEST_PART = 256  # Steps of a sum.
_LONGEST_LINE = 4096
_PIECE = 1024  # Of a line.


def split_long_sum(matmul: Instruction) -> Replacement:
    """With few results and a long sum, as in a weight's gradient, parts of the sum become batches to be added up."""
    (lhs, rhs), batch, depth = operands_of(matmul), matmul.attributes["batch"], matmul.attributes["depth"]
    k_dims = lhs.dims[-depth:]
    most = min(_ENOUGH_RESULTS // matmul.array.size, math.prod(k_dims) // _SHORTEST_PART)
    cuts = [(count, axis) for axis, size in enumerate(k_dims) for count in range(4, most + 1) if size % count == 0]
    if math.prod(k_dims) <= LONGEST_SUM or not cuts:
        return None
    count, axis = max(cuts, key=lambda cut: cut[0])
    operands = in_parts(lhs, lhs.rank - depth + axis, count)[0], in_parts(rhs, batch + axis, count)[0]
    products = operation("matmul", lhs.element, (count, *matmul.array.dims), *operands, batch=batch + 1, depth=depth)
    return reduce_by("add", products, constant(lhs.element, 0), [0])


def split_long_scan(scan: Instruction) -> Replacement:
    """Scan each piece of a line, scan the pieces' totals, and give each piece the total of those before it."""
    axis, operator, shape = scan.attributes["axis"], operator_of(scan.calls[0]), scan.operands[0].array
    neutral, length = identity(operator, shape.element), shape.dims[axis]
    if operator is None or neutral is None or length <= _LONGEST_LINE:
        return None
    (array, initial), filler, pieces = operands_of(scan), constant(shape.element, neutral), ceil_div(length, _PIECE)
    before, after = math.prod(shape.dims[:axis]), math.prod(shape.dims[axis + 1 :])

    def padded(array: Array, value: Array, low: int, high: int) -> Array:
        dims, padding = (before, array.dims[1] + low + high, after), ((0, 0, 0), (low, high, 0), (0, 0, 0))
        return operation("pad", shape.element, dims, array, value, padding=padding)

    def scanned(array: Array, axis: int) -> Array:
        operands = instructions([array, filler])
        return unpack(Instruction("prefix-scan", tuple_shape([array]), operands, {"axis": axis}, scan.calls))[0]

    whole = padded(array.reshape((before, length, after)), filler, 0, pieces * _PIECE - length)
    within = scanned(whole.reshape((before, pieces, _PIECE, after)), 2)
    totals = within[:, : pieces - 1, _PIECE - 1 :].reshape((before, pieces - 1, after))
    starts = scanned(padded(totals, initial, 1, 0), 1).broadcast(within.dims, (0, 1, 3))
    return pack([elementwise(operator, starts, within).reshape(whole.dims)[:, :length].reshape(shape.dims)])
