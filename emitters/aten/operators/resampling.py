"""Antialiased resizing, as a product with a constant matrix along each axis.

PyTorch rewrites its other kinds of resizing into indexing while it traces, before any table is consulted.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emitters.aten.table import Call, aten, lowers
from emitters.hlo.builder import HloArray, dot, operation


def _triangle(x: NDArray[Any]) -> NDArray[Any]:
    return np.maximum(1 - x, 0)


def _cubic(x: NDArray[Any]) -> NDArray[Any]:
    """Keys's kernel, with a = -1/2."""
    return np.select([x < 1, x < 2], [(1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2])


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
