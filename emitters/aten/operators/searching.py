"""Operators that find which interval a number lies in: buckets, histograms, repetition, sampling and embedding bags."""

import math
from typing import Any

from emitters.aten.elements import Value, cast, common_type
from emitters.aten.gathers import gather_along, in_range, scatter, scatter_along, take
from emitters.aten.operators.indexing import embedding_backward
from emitters.aten.operators.random import draws, unit, unit_exponential
from emitters.aten.operators.reductions import running_sum
from emitters.aten.operators.sorting import topk
from emitters.aten.table import Call, aten, lowers
from emitters.hlo.builder import HloArray, elementwise, full, iota, where
from emitters.hlo.shapes import F64, S64

_SUM, _MEAN, _MAX = range(3)
"""The modes of a bag of embeddings."""


def search(rows: HloArray, values: HloArray, right: bool) -> HloArray:
    """Return where each value belongs in its sorted row: before the elements that equal it, or to their `right`."""
    size, found = rows.dims[-1], full(S64, values.dims, 0)
    for bit in reversed(range(size.bit_length())):
        probe = found + ((1 << bit) - 1)
        element = take(rows, 0, probe) if rows.rank == 1 else gather_along(rows, rows.rank - 1, probe)
        found = where((probe < size) & ~(element > values if right else element >= values), probe + 1, found)
    return found


@lowers(aten.searchsorted)
def searchsorted(call: Call, rows: HloArray, values: Value, *, sorter: HloArray | None = None, **how: Any) -> HloArray:
    element, right = common_type(rows, values), how.get("right") or how.get("side") == "right"
    if sorter is not None:
        rows = gather_along(rows, rows.rank - 1, in_range(call, sorter, rows.dims[-1], error=RuntimeError))
    return search(cast(rows, element), cast(values, element), right)


@lowers(aten.bucketize)
def bucketize(call: Call, values: Value, boundaries: HloArray, **how: Any) -> HloArray:
    return searchsorted(call, boundaries, values, **how)


@lowers(aten.histc, unless=lambda x, bins=100, low=0, high=0: None if low < high else "without a range")
def histc(call: Call, x: HloArray, bins: int, low: float, high: float) -> HloArray:
    x = x.widen()
    place = elementwise("minimum", ((x - low) * bins / (high - low)).convert(S64), bins - 1)
    return scatter(
        full(S64, [bins], 0), [0], [where((x >= low) & (x <= high), place, -1)], 0, full(S64, x.dims, 1), "add"
    )


def _has_no_size(counts: Any, output_size: Any = None) -> str | None:
    return "without output_size, because the data would decide a size" if output_size is None else None


@lowers(aten.repeat_interleave.Tensor, unless=_has_no_size)
def repeat_interleave(call: Call, counts: HloArray, *, output_size: int) -> HloArray:
    ends = running_sum(counts.convert(S64), 0)
    call.check((counts < 0) | ends[-1:].ne(output_size), RuntimeError, "the repeats must add up to output_size")
    return search(ends, iota(S64, [output_size]), right=True)


@draws(aten.multinomial)
def multinomial(call: Call, weights: HloArray, count: int, replacement: bool = False, *, generator: None = None) -> Any:
    weights, last = weights.convert(F64), weights.rank - 1
    total = weights.sum(last)
    is_valid = (weights >= 0) & (weights < math.inf) & (total > 0)
    call.check(~is_valid, RuntimeError, "probability tensor contains either `inf`, `nan` or element < 0, or only zeros")
    if not replacement:  # The first of some exponential clocks to ring are a sample without replacement.
        return topk(call, weights / unit_exponential(call, weights.dims, F64), count)[1]
    ends = running_sum(weights, last)
    return search(ends, unit(call, (*weights.dims[:-1], count), F64) * ends[..., -1:], right=True)


def _bag_of_each(index: HloArray, offsets: HloArray, padding: int) -> HloArray:
    """Return the bag that each index is in. It is -1, which a scatter skips, for padding."""
    bags = search(offsets.convert(S64), iota(S64, index.dims), right=True) - 1
    return where(index.eq(padding), -1, bags) if padding >= 0 else bags


@lowers(aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(
    call: Call,
    table: HloArray,
    index: HloArray,
    offsets: HloArray,
    by_count: bool = False,
    mode: int = _SUM,
    is_sparse: bool = False,
    weights: HloArray | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
) -> list[HloArray]:
    index = in_range(call, index, table.dims[0], error=RuntimeError)
    rows, bags, count = take(table, 0, index).widen(), _bag_of_each(index, offsets, padding), offsets.dims[0]
    rows = rows if weights is None else rows * weights.widen()[:, None]

    def combined(values: HloArray, opcode: str, initial: float) -> HloArray:
        start = full(values.element, (count - has_last_offset, *values.dims[1:]), initial)
        return scatter(start, [0], [bags], 0, values, opcode)

    sizes = combined(full(S64, index.dims, 1), "add", 0)
    if mode == _MAX:
        result = combined(rows, "maximum", -math.inf)
        places = where(rows.eq(take(result, 0, bags)), iota(S64, rows.dims), index.dims[0])
        is_empty = sizes.eq(0)[:, None]
        result, winners = where(is_empty, 0, result), take(index, 0, combined(places, "minimum", index.dims[0]))
    else:
        result, winners = combined(rows, "add", 0), sizes
        if mode == _MEAN:
            result /= elementwise("maximum", sizes, 1).convert(result.element)[:, None]
    # The other results serve only the gradient. PyTorch's fast path leaves some of them empty.
    shapes = [list(map(call.evaluation.concrete, fake.shape)) for fake in call.fake[1:]]
    extras = (elementwise("maximum", bags, 0), sizes, winners)
    return [result, *(x[tuple(map(slice, dims))].pad_to(dims) for x, dims in zip(extras, shapes))]


@lowers(aten._embedding_bag_backward, unless=lambda *args: "with sparse gradients" if args[9] else None)
def embedding_bag_backward(call: Call, grad: HloArray, index: HloArray, offsets: HloArray, *rest: Any) -> HloArray:
    _, sizes, winners, rows, by_count, mode, _, weights = rest[:8]
    padding = rest[8] if rest[8:] else -1
    grad, bags = grad.widen(), _bag_of_each(index, offsets, padding)
    sizes = sizes[: grad.dims[0], None]
    if mode == _MAX:
        zeros = full(grad.element, (rows, grad.dims[1]), 0)
        return scatter_along(zeros, 0, where(sizes > 0, winners, -1), grad, "add")
    shares = take(grad / sizes.convert(grad.element) if mode == _MEAN else grad, 0, bags)
    shares = shares if weights is None else shares * weights.widen()[:, None]
    return embedding_backward(call, where((bags < grad.dims[0])[:, None], shares, 0), index, rows, padding, by_count)
