"""Operators that read or write at positions which a tensor gives."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from emitters.aten import gathers
from emitters.aten.elements import Value, cast, limits
from emitters.aten.gathers import in_range, take
from emitters.aten.known import as_progression
from emitters.aten.operators.pointwise import scaled
from emitters.aten.operators.reductions import running_sum
from emitters.aten.table import Call, aten, axis_of, lowers, replaced
from emitters.hlo.builder import HloArray, broadcast_dims, constant, elementwise, full, operation, where
from emitters.hlo.shapes import PRED, S64

_MASKS = (torch.bool, torch.uint8)
_OPCODES = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "maximum", "amin": "minimum"}


def _vector(x: HloArray) -> HloArray:
    """Return a scalar as a vector of one element, and any other array as it is."""
    return x.reshape(x.dims or [1])


@lowers(aten.embedding)
def embedding(call: Call, weight: HloArray, index: HloArray, *gradient_settings: Any) -> HloArray:
    return take(weight, 0, in_range(call, index, weight.dims[0]))


@lowers(aten.embedding_dense_backward)
def embedding_backward(
    call: Call, grad: HloArray, index: HloArray, rows: int, padding: int, by_count: bool
) -> HloArray:
    grad, index = grad.widen(), index.convert(S64)
    if by_count:
        counts = gathers.scatter(
            full(grad.element, [rows], 0), [0], [index], 0, full(grad.element, index.dims, 1), "add"
        )
        grad /= take(counts, 0, index)[..., None]
    # A scatter skips a position that is out of range.
    index = where(index.eq(padding), rows, index) if padding >= 0 else index
    return gathers.scatter(full(grad.element, (rows, grad.dims[-1]), 0), [0], [index], 0, grad, "add")


@lowers(aten.index_select)
def index_select(call: Call, x: HloArray, dim: int, index: HloArray) -> HloArray:
    axis = axis_of(x, dim)
    taken = take(_vector(x), axis, in_range(call, _vector(index), _vector(x).dims[axis]))
    return taken if x.rank else taken.reshape(())


def _has_mask(x: Any, indices: Sequence[Any]) -> str | None:
    has_mask = any(index is not None and index.dtype in _MASKS for index in indices)
    return "with a Boolean mask, because the data would decide a size" if has_mask else None


def _advanced(call: Call, x: HloArray, indices: Sequence[HloArray | None]) -> tuple[list[int], list[HloArray], int]:
    """Return the indexed axes, their checked indices, and where NumPy's rule puts the indices' dimensions."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    arrays = [in_range(call, index, x.dims[axis], wraps=True) for axis, index in given.items()]
    return list(given), arrays, min(given) if max(given) - min(given) < len(given) else 0


def _are_separable(axes: Sequence[int], arrays: Sequence[HloArray]) -> bool:
    """Return whether each index varies along axes of its own, as in upsampling, so that they apply one at a time."""
    varying = [axis for array in arrays for axis, size in enumerate(array.dims, -array.rank) if size != 1]
    return axes[-1] - axes[0] < len(axes) and varying == sorted(set(varying))


@lowers(aten.index.Tensor, aten._unsafe_index, unless=_has_mask)
def index_(call: Call, x: HloArray, indices: Sequence[HloArray | None]) -> HloArray:
    axes, arrays, at = _advanced(call, x, indices)
    batch = broadcast_dims(*(array.dims for array in arrays))
    if not _are_separable(axes, arrays):
        return gathers.gather(x, axes, [array.broadcast_to(batch) for array in arrays], at)
    dims = (*x.dims[:at], *batch, *x.dims[axes[-1] + 1 :])
    for axis, array in zip(axes, arrays):
        x = take(x, axis, array.reshape([math.prod(array.dims)]))
    return x.reshape(dims)


def _has_mask_and_many_values(x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> str | None:
    is_fill = sum(index is not None for index in indices) == 1 and all(type(n) is int and n == 1 for n in values.shape)
    return None if is_fill else _has_mask(x, indices)


@lowers(aten.index_put, aten._unsafe_index_put, unless=_has_mask_and_many_values)
def index_put(
    call: Call, x: HloArray, indices: Sequence[HloArray | None], values: HloArray, accumulate: bool = False
) -> HloArray:
    values = cast(values, x.element)
    axis, first = next((axis, index) for axis, index in enumerate(indices) if index is not None)
    if first.element.bits == 8:
        mask, value = cast(first, PRED).broadcast(x.dims, range(axis, axis + first.rank)), values.reshape(())
        return where(mask, x + value if accumulate else value, x)
    axes, arrays, at = _advanced(call, x, indices)
    batch, kept = broadcast_dims(*(array.dims for array in arrays)), [n for a, n in enumerate(x.dims) if a not in axes]
    dims = (*kept[:at], *batch, *kept[at:])
    updates = values.reshape(values.dims[max(values.rank - len(dims), 0) :]).broadcast_to(dims)
    if accumulate and _are_separable(axes, arrays) and (sums := _sum_repeats(x, axes, arrays, updates)):
        return x + sums
    arrays = [array.broadcast_to(batch) for array in arrays]
    return gathers.scatter(x, axes, arrays, at, updates, "add" if accumulate else None)


def _sum_repeats(x: HloArray, axes: Sequence[int], arrays: Sequence[HloArray], updates: HloArray) -> HloArray | None:
    """Return the sum of the updates for each element of `x`, if each index just repeats every position in turn."""
    dims = list(x.dims[: axes[0]])
    for axis, array in zip(axes, arrays):
        progression = as_progression(array, x.dims[axis])
        if progression is None or len(progression[0]) != x.dims[axis]:
            return None
        dims += [x.dims[axis], progression[1]]
    by_repeat = updates.widen().reshape((*dims, *x.dims[axes[-1] + 1 :]))
    return by_repeat.sum(*range(axes[0] + 1, len(dims), 2)).reshape(x.dims).convert(x.element)


def _write_slices(call: Call, x: HloArray, dim: int, index: HloArray, source: HloArray, opcode: str | None) -> HloArray:
    target, axis, index = _vector(x), axis_of(x, dim), _vector(index)
    index = in_range(call, index, target.dims[axis])
    updates = source.reshape(replaced(target.dims, axis, *index.dims))
    if opcode is None and index.dims == (1,) and target.dims[axis]:
        return target.write(axis, index.reshape(()), updates).reshape(x.dims)
    return gathers.scatter(target, [axis], [index], axis, updates, opcode).reshape(x.dims)


@lowers(aten.index_copy.default)
def index_copy(call: Call, x: HloArray, dim: int, index: HloArray, source: HloArray) -> HloArray:
    return _write_slices(call, x, dim, index, source, None)


@lowers(aten.index_add.default)
def index_add(call: Call, x: HloArray, dim: int, index: HloArray, source: HloArray, *, alpha: Value = 1) -> HloArray:
    return _write_slices(call, x, dim, index, scaled(source, alpha), "add")


def _corner(x: HloArray, dims: Sequence[int], whole_axis: int | None = None) -> HloArray:
    return x[tuple(slice(None if axis == whole_axis else size) for axis, size in enumerate(dims))]


@lowers(aten.gather.default)
def gather(call: Call, x: HloArray, dim: int, index: HloArray, *, sparse_grad: bool = False) -> HloArray:
    if 0 in index.dims:
        return full(x.element, index.dims, 0)
    x, axis = _vector(x), axis_of(x, dim)
    places = in_range(call, _vector(index), x.dims[axis], error=RuntimeError)
    return gathers.gather_along(_corner(x, places.dims, axis), axis, places).reshape(index.dims)


def _scatter_elements(
    call: Call, x: HloArray, dim: int, index: HloArray, source: Value, opcode: str | None
) -> HloArray:
    if 0 in index.dims:
        return x
    target, axis = _vector(x), axis_of(x, dim)
    index, values = in_range(call, _vector(index), target.dims[axis], error=RuntimeError), cast(source, x.element)
    updates = _corner(values, index.dims) if values.rank else values.broadcast_to(index.dims)
    part = gathers.scatter_along(_corner(target, index.dims, axis), axis, index, updates, opcode)
    if part.dims != target.dims:
        part = operation("dynamic-update-slice", x.element, x.dims, x, part, *[constant(S64, 0)] * x.rank)
    return part.reshape(x.dims)


@lowers(aten.scatter)
def scatter(
    call: Call, x: HloArray, dim: int, index: HloArray, source: Value, *, reduce: str | None = None
) -> HloArray:
    return _scatter_elements(call, x, dim, index, source, reduce)


@lowers(aten.scatter_add)
def scatter_add(call: Call, x: HloArray, dim: int, index: HloArray, source: HloArray) -> HloArray:
    return _scatter_elements(call, x, dim, index, source, "add")


@lowers(aten.scatter_reduce)
def scatter_reduce(
    call: Call, x: HloArray, dim: int, index: HloArray, source: HloArray, reduce: str, *, include_self: bool = True
) -> HloArray:
    x, opcode = x.widen(), _OPCODES[reduce]
    if not include_self:
        identity = int(reduce == "prod") if opcode in ("add", "multiply") else limits(x.element)[reduce == "amin"]
        x = _scatter_elements(call, x, dim, index, identity, None)
    result = _scatter_elements(call, x, dim, index, source, opcode)
    if reduce != "mean":
        return result
    counts = _scatter_elements(call, full(S64, x.dims, include_self), dim, index, 1, "add")
    divisor = elementwise("maximum", counts, 1).convert(x.element)
    return result / divisor - (result % divisor < 0).convert(x.element) if x.element.is_integer else result / divisor


@lowers(aten.index_reduce)
def index_reduce(
    call: Call, x: HloArray, dim: int, index: HloArray, source: HloArray, *how: Any, **kw: Any
) -> HloArray:
    places = _vector(index).broadcast(_vector(source).dims, [axis_of(x, dim)])
    return scatter_reduce(call, x, dim, places, source, *how, **kw)


@lowers(aten.put)
def put(call: Call, x: HloArray, index: HloArray, source: HloArray, accumulate: bool = False) -> HloArray:
    flat = x.reshape([math.prod(x.dims)])
    return index_put(call, flat, [index.convert(S64)], source.reshape(index.dims), accumulate).reshape(x.dims)


@lowers(aten.masked_scatter)
def masked_scatter(call: Call, x: HloArray, mask: HloArray, source: HloArray) -> HloArray:
    dims, available = broadcast_dims(x.dims, mask.dims), math.prod(source.dims)
    used = running_sum(mask.broadcast_to(dims).reshape([math.prod(dims)]).convert(S64), 0)
    call.check(used[-1:] > available, RuntimeError, "Number of elements of source < number of ones in mask")
    return where(mask, take(source.reshape([available]), 0, used - 1).reshape(dims), x)


@lowers(aten.masked_scatter_backward)
def masked_scatter_backward(call: Call, grad: HloArray, mask: HloArray, dims: Sequence[int]) -> HloArray:
    mask = mask.broadcast_to(grad.dims).reshape([math.prod(grad.dims)])
    places, zeros = where(mask, running_sum(mask.convert(S64), 0) - 1, -1), full(grad.element, [math.prod(dims)], 0)
    return gathers.scatter(zeros, [0], [places], 0, grad.reshape(mask.dims), None).reshape(dims)
