"""Antialiased resizing, as a product with a constant matrix along each axis, and the gradient of `grid_sample`.

PyTorch rewrites its other kinds of resizing into indexing while it traces, before any table is consulted.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emitters.aten.gathers import gather, scatter
from emitters.aten.table import Call, aten, lowers
from emitters.hlo.builder import HloArray, dot, elementwise, full, iota, operation, stack, where
from emitters.hlo.shapes import S32


def _triangle(x: NDArray[Any]) -> Any:
    return np.where(x < 1, 1 - x, 0)


def _cubic(x: NDArray[Any]) -> Any:
    """Keys's kernel, with a = -1/2."""
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, np.where(x < 2, ((2.5 - 0.5 * x) * x - 4) * x + 2, 0))


def _weights(call: Call, old: int, new: int, aligns_corners: bool, factor: float | None) -> HloArray:
    """Return the [new, old] matrix of a filter that is stretched when it shrinks an axis."""
    kernel: Callable[..., NDArray[Any]] = _cubic if "bicubic" in call.node.target.name() else _triangle
    step = (old - 1) / (new - 1) if new > 1 else 0
    step = step if aligns_corners else 1 / factor if factor else old / new
    rows = kernel(np.abs(np.arange(old) + 0.5 - step * (np.arange(new)[:, None] + 0.5)) / max(step, 1))
    rows = rows / rows.sum(1, keepdims=True) if new != old else np.eye(old)
    return operation("constant", call.opmath, rows.shape, literal=rows.astype(call.opmath.dtype))


def _is_integer(x: Any, *args: Any) -> str | None:
    return None if x.is_floating_point() else "for integers"


@lowers(aten._upsample_bilinear2d_aa.default, aten._upsample_bicubic2d_aa.default, unless=_is_integer)
def resize(call: Call, x: HloArray, size: Sequence[int], aligns_corners: bool, *factors: float | None) -> HloArray:
    x = x.widen()
    for old, new, factor in zip(x.dims[2:], size, (*factors, None, None)):
        x = dot(x, _weights(call, old, new, aligns_corners, factor), (2, 1))
    return x


@lowers(aten._upsample_bilinear2d_aa_backward, aten._upsample_bicubic2d_aa_backward)
def resize_backward(
    call: Call, grad: HloArray, size: Sequence[int], dims: Sequence[int], aligns_corners: bool, *factors: float | None
) -> HloArray:
    grad = grad.widen()
    for old, new, factor in zip(dims[2:], size, (*factors, None, None)):
        grad = dot(grad, _weights(call, old, new, aligns_corners, factor), (2, 0))
    return grad


def _is_not_bilinear(grad: Any, x: Any, grid: Any, mode: int, padding: int, *rest: Any) -> str | None:
    return None if mode == 0 and padding < 2 else "unless it is bilinear, with zeros or the border as padding"


@lowers(aten.grid_sampler_2d_backward, unless=_is_not_bilinear)
def grid_sample_backward(call: Call, grad: HloArray, x: HloArray, grid: HloArray, *settings: Any) -> list[HloArray]:
    _, repeats_border, aligns_corners, _ = settings
    grad, x = (each.widen().move_axis(1, -1) for each in (grad, x))
    sides, slopes = [], []
    for part, size in enumerate((x.dims[2], x.dims[1])):
        place, slope = grid[..., part].widen(), (size - aligns_corners) / 2
        place = place * slope + (size - 1) / 2
        is_free = (place > 0) & (place < size - 1) if repeats_border else place.eq(place)
        place = elementwise("clamp", 0, place, size - 1) if repeats_border else place
        low = elementwise("floor", place)
        sides.append([(low.convert(S32), low + 1 - place, -1), (low.convert(S32) + 1, place - low, 1)])
        slopes.append(is_free.convert(place.element) * slope)
    of_x, across, down = full(x.element, x.dims, 0), *[full(x.element, grid.dims[:3], 0)] * 2
    for (column, by_column, rightward), (row, by_row, downward) in itertools.product(*sides):
        corner = [iota(S32, row.dims), row, column]
        of_x = scatter(of_x, [0, 1, 2], corner, 0, grad * (by_column * by_row)[..., None], "add")
        is_inside = (row >= 0) & (row < x.dims[1]) & (column >= 0) & (column < x.dims[2])
        pull = where(is_inside, (grad * gather(x, [0, 1, 2], corner, 0)).sum(3)[..., 0], 0)
        across, down = across + pull * by_row * rightward, down + pull * by_column * downward
    return [of_x.move_axis(-1, 1), stack([across * slopes[0], down * slopes[1]], 3)]
