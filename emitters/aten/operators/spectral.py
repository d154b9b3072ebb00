"""Fourier transforms. HLO transforms the last axis, so each axis is moved there in turn."""

import math
from collections.abc import Sequence

from emitters.aten.table import Call, aten, lowers
from emitters.hlo.builder import HloArray, make_complex, operation
from emitters.hlo.shapes import COMPLEX_OF, component_type


def _transform(x: HloArray, axis: int, kind: str, length: int) -> HloArray:
    rows, real = x.move_axis(axis, -1), component_type(x.element)
    rows = rows[..., : length // 2 + 1] if kind == "IRFFT" else rows
    dims = (*rows.dims[:-1], length // 2 + 1 if kind == "RFFT" else length)
    element = real if kind == "IRFFT" else COMPLEX_OF[real]
    return operation("fft", element, dims, rows, fft_type=kind, fft_length=(length,)).move_axis(-1, axis)


def _normalised(x: HloArray, count: int, normalization: int, is_inverse: bool) -> HloArray:
    """Scale by `count` to the power of minus half `normalization`. HLO's inverse has already divided by `count`."""
    factor = count ** (is_inverse - normalization / 2)
    if factor == 1:
        return x
    return make_complex(x.real * factor, x.imag * factor) if x.element.is_complex else x * factor


@lowers(aten._fft_c2c)
def fft_c2c(call: Call, x: HloArray, axes: Sequence[int], normalization: int, is_forward: bool) -> HloArray:
    for axis in axes:
        x = _transform(x, axis, "FFT" if is_forward else "IFFT", x.dims[axis])
    return _normalised(x, math.prod(x.dims[axis] for axis in axes), normalization, not is_forward)


@lowers(aten._fft_r2c)
def fft_r2c(call: Call, x: HloArray, axes: Sequence[int], normalization: int, is_one_sided: bool) -> HloArray:
    if not is_one_sided:
        return fft_c2c(call, make_complex(x, 0), axes, normalization, True)
    half = fft_c2c(call, _transform(x, axes[-1], "RFFT", x.dims[axes[-1]]), axes[:-1], 0, True)
    return _normalised(half, math.prod(x.dims[axis] for axis in axes), normalization, False)


@lowers(aten._fft_c2r)
def fft_c2r(call: Call, x: HloArray, axes: Sequence[int], normalization: int, length: int) -> HloArray:
    y = _transform(fft_c2c(call, x, axes[:-1], 2, False), axes[-1], "IRFFT", length)
    return _normalised(y, math.prod(y.dims[axis] for axis in axes), normalization, True)
