"""Operators that only move elements: views, their inverses, concatenation and padding."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from emitters.aten.elements import Value, cast
from emitters.aten.gathers import scatter
from emitters.aten.strides import strided
from emitters.aten.table import Call, along, aten, axes_of, axis_of, lowers, prims, replaced
from emitters.hlo.builder import (
    HloArray,
    concatenate,
    constant,
    elementwise,
    full,
    iota,
    make_complex,
    operation,
    stack,
    where,
)
from emitters.hlo.shapes import PRED, S64, U8


@lowers(aten.view.default, aten._unsafe_view, aten.reshape, aten._reshape_copy, prims.reshape)
def view(call: Call, x: HloArray, size: Sequence[int]) -> HloArray:
    return x.reshape(math.prod(x.dims) // -math.prod(size) if extent == -1 else extent for extent in size)


def _is_complex_view(x: torch.Tensor, dtype: torch.dtype) -> str | None:
    return "for complex types" if x.is_complex() or dtype.is_complex else None


@lowers(aten.view.dtype, unless=_is_complex_view)
def view_as_type(call: Call, x: HloArray, dtype: torch.dtype) -> HloArray:
    x, element = x.convert(U8) if x.element is PRED else x, U8 if call.element is PRED else call.element
    if element.size == x.element.size:
        return x.bitcast(element)
    *outer, last = x.dims
    count = last * x.element.size // element.size
    if element.size > x.element.size:
        parts = x.reshape((*outer, count, element.size // x.element.size))
        return operation("bitcast-convert", element, (*outer, count), parts)
    return operation("bitcast-convert", element, (*x.dims, x.element.size // element.size), x).reshape((*outer, count))


@lowers(aten.view_as_real)
def view_as_real(call: Call, x: HloArray) -> HloArray:
    return stack([x.real, x.imag], x.rank)


@lowers(aten.view_as_complex)
def view_as_complex(call: Call, x: HloArray) -> HloArray:
    return make_complex(x[..., 0], x[..., 1])


@lowers(aten.permute)
def permute(call: Call, x: HloArray, dims: Sequence[int]) -> HloArray:
    return x.transpose(dim % x.rank for dim in dims)


@lowers(aten.transpose.int, aten.t)
def transpose(call: Call, x: HloArray, dim0: int = 0, dim1: int = -1) -> HloArray:
    swap = {axis_of(x, dim0): axis_of(x, dim1), axis_of(x, dim1): axis_of(x, dim0)}
    return x.transpose(swap.get(axis, axis) for axis in range(x.rank))


@lowers(aten.expand)
def expand(call: Call, x: HloArray, size: Sequence[int], *, implicit: bool = False) -> HloArray:
    return x.broadcast_to([x.dims[axis - len(size)] if extent == -1 else extent for axis, extent in enumerate(size)])


@lowers(prims.broadcast_in_dim)
def broadcast_in_dim(call: Call, x: HloArray, size: Sequence[int], axes: Sequence[int]) -> HloArray:
    placed = dict(zip(axes, x.dims))
    return x.reshape(placed.get(axis, 1) for axis in range(len(size))).broadcast_to(size)


@lowers(aten.unsqueeze)
def unsqueeze(call: Call, x: HloArray, dim: int) -> HloArray:
    axis = dim % (x.rank + 1)
    return x.reshape((*x.dims[:axis], 1, *x.dims[axis:]))


@lowers(aten.squeeze)
def squeeze(call: Call, x: HloArray, dims: int | Sequence[int] | None = None) -> HloArray:
    axes = () if dims in ([], ()) else axes_of(x, dims)
    return x.reshape(size for axis, size in enumerate(x.dims) if size != 1 or axis not in axes)


@lowers(aten.slice.Tensor)
def slice_(call: Call, x: HloArray, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> HloArray:
    return along(x, dim % x.rank, slice(start, end, step))


@lowers(aten.select.int)
def select(call: Call, x: HloArray, dim: int, index: int) -> HloArray:
    return along(x, dim % x.rank, index)


@lowers(aten.split_with_sizes)
def split_with_sizes(call: Call, x: HloArray, sizes: Sequence[int], dim: int = 0) -> list[HloArray]:
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [along(x, dim % x.rank, slice(start, end)) for start, end in edges]


@lowers(aten.flip)
def flip(call: Call, x: HloArray, dims: Sequence[int]) -> HloArray:
    return x.reverse(*axes_of(x, dims)) if dims and x.rank else x


@lowers(aten.repeat)
def repeat(call: Call, x: HloArray, repeats: Sequence[int]) -> HloArray:
    dims = (1,) * (len(repeats) - x.rank) + x.dims
    tiles = x.reshape(dims).broadcast(
        [size for pair in zip(repeats, dims) for size in pair], range(1, 2 * len(dims), 2)
    )
    return tiles.reshape(map(operator.mul, repeats, dims))


@lowers(aten.cat)
def cat(call: Call, arrays: Sequence[HloArray], dim: int = 0) -> HloArray:
    # PyTorch skips a vector of no elements, whatever the rank of the others.
    parts = [cast(x, call.element) for x in arrays if x.dims != (0,)]
    return concatenate(parts, dim % parts[0].rank) if len(parts) > 1 else (parts or arrays)[0]


@lowers(aten.constant_pad_nd)
def constant_pad(call: Call, x: HloArray, widths: Sequence[int], value: Value = 0) -> HloArray:
    edges = [(low, high, 0) for low, high in zip(widths[::2], widths[1::2])]
    return x.pad([(0, 0, 0)] * (x.rank - len(edges)) + edges[::-1], cast(value, x.element))


@lowers(aten.replication_pad1d_backward, aten.replication_pad2d_backward, aten.replication_pad3d_backward)
def replication_pad_backward(call: Call, grad: HloArray, x: HloArray, widths: Sequence[int]) -> HloArray:
    grad = grad.widen()
    for axis, low in zip(reversed(range(x.rank)), widths[::2]):
        source = elementwise("clamp", 0, iota(S64, [grad.dims[axis]]) - low, x.dims[axis] - 1)
        zeros = full(grad.element, replaced(grad.dims, axis, x.dims[axis]), 0)
        grad = scatter(zeros, [axis], [source], axis, grad, "add")
    return grad


@lowers(aten.slice_scatter)
def slice_scatter(
    call: Call, x: HloArray, source: HloArray, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> HloArray:
    axis = dim % x.rank
    places = range(x.dims[axis])[start:end:step]
    source = cast(source, x.element).broadcast_to(replaced(x.dims, axis, len(places)))
    if source.dims == x.dims or not places:
        return source if places else x
    if step == 1:
        return x.write(axis, constant(S64, places.start), source)
    return where(_spread(full(PRED, source.dims, True), axis, places, x.dims), _spread(source, axis, places, x.dims), x)


@lowers(aten.select_scatter)
def select_scatter(call: Call, x: HloArray, source: HloArray, dim: int, index: int) -> HloArray:
    start = index % x.dims[dim]
    return slice_scatter(call, x, unsqueeze(call, source, dim), dim, start, start + 1)


@lowers(aten.slice_backward)
def slice_backward(call: Call, grad: HloArray, size: Sequence[int], dim: int, *bounds: int) -> HloArray:
    return _spread(grad, dim % grad.rank, range(size[dim])[slice(*bounds)], size)


@lowers(aten.select_backward)
def select_backward(call: Call, grad: HloArray, size: Sequence[int], dim: int, index: int) -> HloArray:
    start = index % size[dim]
    return _spread(unsqueeze(call, grad, dim), dim % len(size), range(start, start + 1), size)


def _spread(x: HloArray, axis: int, places: range, dims: Sequence[int]) -> HloArray:
    """Return zeros of the shape `dims`, with `x` at some places along `axis`."""
    if not places:
        return full(x.element, dims, 0)
    edges = (places.start, dims[axis] - 1 - places[-1], places.step - 1)
    return x.pad([edges if other == axis else (0, 0, 0) for other in range(x.rank)], constant(x.element, 0))


@lowers(aten.diagonal.default)
def diagonal(call: Call, x: HloArray, offset: int = 0, dim1: int = 0, dim2: int = 1) -> HloArray:
    rows, columns = dim1 % x.rank, dim2 % x.rank
    others = [axis for axis in range(x.rank) if axis not in (rows, columns)]
    corner = x.transpose([*others, rows, columns])[..., max(-offset, 0) :, max(offset, 0) :]
    length = min(corner.dims[-2:])
    return corner[..., :length, :length].reshape((*corner.dims[:-2], length * length))[..., :: length + 1]


@lowers(aten.diagonal_scatter)
def diagonal_scatter(
    call: Call, x: HloArray, source: HloArray, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> HloArray:
    rows, columns = dim1 % x.rank, dim2 % x.rank
    others, before = [axis for axis in range(x.rank) if axis not in (rows, columns)], max(-offset, 0)
    by_row = _spread(
        cast(source, x.element),
        source.rank - 1,
        range(before, before + source.dims[-1]),
        [x.dims[axis] for axis in (*others, rows)],
    )
    by_row = by_row.move_axis(-1, sum(axis < rows for axis in others)).broadcast(x.dims, sorted([*others, rows]))
    return where((iota(S64, x.dims, rows) + offset).eq(iota(S64, x.dims, columns)), by_row, x)


@lowers(aten.unfold)
def unfold(call: Call, x: HloArray, dim: int, size: int, step: int) -> HloArray:
    if not x.rank:
        return x.broadcast_to([size])
    axis = dim % x.rank
    strides = [math.prod(x.dims[other + 1 :]) for other in range(x.rank)]
    dims = replaced(x.dims, axis, (x.dims[axis] - size) // step + 1)
    flat = x.reshape([math.prod(x.dims)])
    return strided(flat, (*dims, size), (*replaced(strides, axis, strides[axis] * step), strides[axis]))
