"""Rewrite rules that cut one long chain of dependent work into many short ones, so that it can fill a GPU."""

import math

from emitters.gpu.matmul import MAX_SUM_STEPS
from emitters.hlo.builder import (
    HloArray,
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

_ENOUGH_RESULTS = 1 << 19
"""A product with this many elements gives every multiprocessor a tile, so its sum is split no further."""
_MIN_PART_STEPS = 256
"""Each part of a split sum has at least this many steps of k."""
_MAX_LINE_LENGTH = 4096
"""A scan along more elements than this is split."""
_PIECE_LENGTH = 1024
"""The number of elements in each piece of a split scan."""


def split_long_sum(matmul: Instruction) -> Replacement:
    """Split the sum of a `matmul` that has few results and a long depth, as a weight's gradient has.

    One summed dimension is cut into as many equal parts as are useful, and at least four. The parts become a new batch
    dimension, which a `reduce` then adds up.
    """
    (lhs, rhs), batch, depth = operands_of(matmul), matmul.attributes["batch"], matmul.attributes["depth"]
    k_dims = lhs.dims[-depth:]
    most = min(_ENOUGH_RESULTS // matmul.array.size, math.prod(k_dims) // _MIN_PART_STEPS)
    cuts = [(count, axis) for axis, size in enumerate(k_dims) for count in range(4, most + 1) if size % count == 0]
    if math.prod(k_dims) <= MAX_SUM_STEPS or not cuts:
        return None
    count, axis = max(cuts, key=lambda cut: cut[0])
    operands = in_parts(lhs, lhs.rank - depth + axis, count)[0], in_parts(rhs, batch + axis, count)[0]
    products = operation("matmul", lhs.element, (count, *matmul.array.dims), *operands, batch=batch + 1, depth=depth)
    return reduce_by("add", products, constant(lhs.element, 0), [0])


def split_long_scan(scan: Instruction) -> Replacement:
    """Split a long scan: scan each piece, scan the pieces' totals, and combine each piece with the total before it.

    The last piece is padded with the reducer's identity, so the rule applies only to plain operators that have one.
    """
    axis, operator, shape = scan.attributes["axis"], operator_of(scan.calls[0]), scan.operands[0].array
    neutral, length = identity(operator, shape.element), shape.dims[axis]
    if operator is None or neutral is None or length <= _MAX_LINE_LENGTH:
        return None
    array, initial = operands_of(scan)
    filler, pieces = constant(shape.element, neutral), ceil_div(length, _PIECE_LENGTH)
    before, after = math.prod(shape.dims[:axis]), math.prod(shape.dims[axis + 1 :])

    def padded(array: HloArray, value: HloArray, low: int, high: int) -> HloArray:
        dims, padding = (before, array.dims[1] + low + high, after), ((0, 0, 0), (low, high, 0), (0, 0, 0))
        return operation("pad", shape.element, dims, array, value, padding=padding)

    def scanned(array: HloArray, axis: int) -> HloArray:
        operands = instructions([array, filler])
        return unpack(Instruction("prefix-scan", tuple_shape([array]), operands, {"axis": axis}, scan.calls))[0]

    whole = padded(array.reshape((before, length, after)), filler, 0, pieces * _PIECE_LENGTH - length)
    within = scanned(whole.reshape((before, pieces, _PIECE_LENGTH, after)), 2)
    totals = within[:, : pieces - 1, _PIECE_LENGTH - 1 :].reshape((before, pieces - 1, after))
    starts = scanned(padded(totals, initial, 1, 0), 1).broadcast(within.dims, (0, 1, 3))
    combined = elementwise(operator, starts, within).reshape(whole.dims)
    return pack([combined[:, :length].reshape(shape.dims)])
