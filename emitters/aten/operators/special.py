"""Special functions that HLO lacks. They are rare, so they are computed in f64 by the simplest convergent method."""

import math

from emitters.aten.operators.pointwise import copysign, pointwise
from emitters.aten.table import aten
from emitters.hlo.builder import HloArray, elementwise, where
from emitters.hlo.shapes import F64

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)
"""The Bernoulli numbers B2, B4 and so on, which Stirling's series needs."""
_SHIFT = 10
"""Stirling's series is accurate to f64 from here up."""


def _log(x: HloArray) -> HloArray:
    return elementwise("log", x)


@pointwise(aten.erfc)
def erfc(x: HloArray) -> HloArray:
    """Return 1 - erf(x). Where that would cancel, Laplace's continued fraction converges quickly."""
    x = fraction = x.convert(F64)
    for term in range(32, 0, -1):
        fraction = x + term / 2 / fraction
    tail = elementwise("exponential", -x * x) / (fraction * math.sqrt(math.pi))
    return where(x > 2.5, tail, 1 - elementwise("erf", x))


@pointwise(aten.erfinv)
def erfinv(y: HloArray) -> HloArray:
    """Refine Winitzki's approximation, which has three digits, by Halley's method."""
    size, a = abs(y).convert(F64), 0.147
    log = elementwise("log-plus-one", -size * size)
    middle = 2 / (math.pi * a) + log / 2
    x = elementwise("sqrt", elementwise("maximum", elementwise("sqrt", middle * middle - log / a) - middle, 0))
    for _ in range(3 if y.element is F64 else 2):
        error = where(size > 0.5, 1 - size - erfc(x), elementwise("erf", x) - size)
        x -= error / (2 / math.sqrt(math.pi) * elementwise("exponential", -x * x) + x * error)
    return copysign(where(size.eq(1), math.inf, x), y)


def _reflected(x: HloArray) -> tuple[HloArray, HloArray]:
    """Return x or 1 - x, whichever is at least a half, and pi times the distance from the nearest integer to x."""
    return where(x < 0.5, 1 - x, x), math.pi * (x - elementwise("round-nearest-even", x))


@pointwise(aten.lgamma)
def lgamma(x: HloArray) -> HloArray:
    x = x.convert(F64)
    z, angle = _reflected(x)
    far = where(z < _SHIFT, z + _SHIFT, z)
    series = (far - 0.5) * _log(far) - far + math.log(math.tau) / 2
    for k, number in enumerate(_BERNOULLI, 1):
        series += number / (2 * k * (2 * k - 1)) / math.prod([far] * (2 * k - 2), start=far)
    value = where(z < _SHIFT, series - _log(math.prod((z + k for k in range(1, _SHIFT)), start=z)), series)
    value = where(z.eq(1) | z.eq(2), 0, value)
    value = where(x < 0.5, math.log(math.pi) - _log(abs(elementwise("sine", angle))) - value, value)
    return where(abs(x).eq(math.inf), math.inf, value)


@pointwise(aten.digamma)
def digamma(x: HloArray) -> HloArray:
    x = x.convert(F64)
    z, angle = _reflected(x)
    far = z + _SHIFT
    value = _log(far) - 0.5 / far - sum(1 / (z + k) for k in range(_SHIFT))
    for k, number in enumerate(_BERNOULLI, 1):
        value -= number / (2 * k) / math.prod([far] * (2 * k - 1), start=far)
    value = where(x < 0.5, value - math.pi / elementwise("tan", angle), value)
    return where(angle.eq(0) & (x <= 0), where(x.eq(0), -1 / x, math.nan), value)
