"""The logarithms, and the inverse hyperbolic functions.

Each writes its argument as (1 + f) * 2^k with f in [-0.25, 0.5), and adds k * log(2) to a series for log(1 + f).
"""

import math

from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import F32
from emitters.kernel.maths import coefficients
from emitters.kernel.maths.floats import copysign, fabs, polynomial, split_exponent, sqrt

_LN2 = math.log(2)
_HUGE = 2.0**28  # From here on, x * x + 1 is x * x in either type.


def log(x: Value) -> Value:
    m, k = split_exponent(x)
    return x.builder.muladd(k, _LN2, _series(m - 1))


def log2(x: Value) -> Value:
    m, k = split_exponent(x)
    return k + _scaled_series(m - 1, 1 / _LN2, bulk=1)


def log10(x: Value) -> Value:
    b, (m, k), (high, low) = x.builder, split_exponent(x), coefficients.LOG10_2[x.type]
    return b.muladd(k, high, b.muladd(k, low, _scaled_series(m - 1, math.log10(math.e), bulk=0.5)))


def log1p(x: Value) -> Value:
    if x.type is not F32:
        return copysign(_careful_log1p(x), x)
    # Where k is 0, f is x itself. Elsewhere the result bears the rounding of 1 + x, as trying every f32 shows.
    b = x.builder
    m, k = split_exponent(x + 1, may_be_subnormal=False)
    is_near_zero = k.eq(0)
    series = _series(b.select(is_near_zero, x, m - 1))
    return b.select(is_near_zero, series, b.muladd(k, _LN2, series))


def _series(f: Value) -> Value:
    return f.builder.muladd(*_higher_terms(f), f)


def _scaled_series(f: Value, factor: float, bulk: float) -> Value:
    """factor * log(1 + f). The bulk of it is f times a power of two, which is exact."""
    b, (left, right) = f.builder, _higher_terms(f)
    return b.muladd(f, bulk, b.muladd(f, factor - bulk, left * right * factor))


def _higher_terms(f: Value) -> tuple[Value, Value]:
    """Two factors of log(1 + f) - f."""
    if f.type is F32:
        return f * f, polynomial(f, coefficients.LOG)
    # A division halves the degree: log(1 + f) = 2 atanh(s) with s = f / (2 + f), and 2s = f - s * f.
    s = f / (f + 2)
    square = s * s
    return s, f.builder.muladd(square, polynomial(square, coefficients.LOG), -f)


def _careful_log1p(x: Value, doubled: Value | None = None) -> Value:
    """log(1 + x) with the rounding of 1 + x made good, plus log(2) where `doubled`."""
    b, total = x.builder, x + 1
    m, k = split_exponent(total, may_be_subnormal=False)
    k = k if doubled is None else b.select(doubled, k + 1, k)
    f, (high, low) = m - 1, coefficients.LN2[x.type]
    lost = b.select(fabs(k) < math.inf, (x - (total - 1)) / total, 0)
    return b.muladd(k, high, f + b.muladd(*_higher_terms(f), b.muladd(k, low, lost)))


def asinh(x: Value) -> Value:
    b, size, square = x.builder, fabs(x), x * x
    is_huge = size > _HUGE
    argument = b.select(is_huge, size - 1, size + square / (sqrt(square + 1) + 1))
    return copysign(_careful_log1p(argument, is_huge), x)


def acosh(x: Value) -> Value:
    b, t, is_huge = x.builder, x - 1, x > _HUGE
    argument = b.select(is_huge, t, t + sqrt(b.muladd(t, t, t + t)))
    return b.select(x < 1, math.nan, _careful_log1p(argument, is_huge))


def atanh(x: Value) -> Value:
    """log((1 + x) / (1 - x)) / 2. Near zero, the quotient's rounding falls on a small term only."""
    b, size = x.builder, fabs(x)
    twice = size + size
    quotient = twice / (1 - size)
    argument = b.select(size < 0.5, b.muladd(quotient, size, twice), quotient)
    return copysign(_careful_log1p(argument) * 0.5, x)
