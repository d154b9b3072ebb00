"""The logarithms, and the inverse hyperbolic functions that are built on them.

To compute log(x), write x = (1 + f) * 2^k with f in [-0.25, 0.5), so that log(x) = k log(2) + log(1 + f). In f32, log(1
+ f) = f + f^2 P(f). In f64 that polynomial would be too long, so a series in s = f / (2 + f) is used. For a zero,
negative, infinite or NaN argument, `split_exponent` gives a k that already is the result.
"""

import math

from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import F32
from emitters.kernel.maths import coefficients
from emitters.kernel.maths.floats import copysign, fabs, polynomial, split_exponent, sqrt

_LN2 = math.log(2)
_HUGE = 2.0**28  # Above this, x * x + 1 rounds to x * x in both f32 and f64.


def log(x: Value) -> Value:
    m, k = split_exponent(x)
    return x.builder.muladd(k, _LN2, _log_near_one(m - 1))


def log2(x: Value) -> Value:
    m, k = split_exponent(x)
    return k + _scaled_log_near_one(m - 1, 1 / _LN2, bulk=1)


def log10(x: Value) -> Value:
    b, (m, k), (high, low) = x.builder, split_exponent(x), coefficients.LOG10_2[x.type]
    return b.muladd(k, high, b.muladd(k, low, _scaled_log_near_one(m - 1, math.log10(math.e), bulk=0.5)))


def log1p(x: Value) -> Value:
    """Return log(1 + x), without the error that rounding 1 + x would cause near zero."""
    if x.type is not F32:
        return copysign(_compensated_log1p(x), x)
    # Where k is 0, f is x itself. Elsewhere the rounding of 1 + x is tolerated: docs/numerics.md has the error.
    b = x.builder
    m, k = split_exponent(x + 1, may_be_subnormal=False)
    is_near_zero = k.eq(0)
    series = _log_near_one(b.select(is_near_zero, x, m - 1))
    return b.select(is_near_zero, series, b.muladd(k, _LN2, series))


def _log_near_one(f: Value) -> Value:
    """Return log(1 + f) for f in [-0.25, 0.5)."""
    return f.builder.muladd(*_higher_terms(f), f)


def _scaled_log_near_one(f: Value, factor: float, bulk: float) -> Value:
    """Return factor * log(1 + f).

    `bulk` is a power of two near `factor`. The largest term, f * bulk, is then exact, and only smaller terms are
    rounded.
    """
    b, (left, right) = f.builder, _higher_terms(f)
    return b.muladd(f, bulk, b.muladd(f, factor - bulk, left * right * factor))


def _higher_terms(f: Value) -> tuple[Value, Value]:
    """Return two factors whose product is log(1 + f) - f, so that the caller can fuse their multiplication."""
    if f.type is F32:
        return f * f, polynomial(f, coefficients.LOG)
    # A division halves the degree: log(1 + f) = 2 atanh(s) with s = f / (2 + f), and 2s = f - s * f.
    s = f / (f + 2)
    square = s * s
    return s, f.builder.muladd(square, polynomial(square, coefficients.LOG), -f)


def _compensated_log1p(x: Value, doubled: Value | None = None) -> Value:
    """Return log(1 + x), plus log(2) in the lanes where `doubled`.

    With t the rounded sum 1 + x, log(1 + x) is very nearly log(t) + (1 + x - t) / t, which restores what rounding lost.
    """
    b, total = x.builder, x + 1
    m, k = split_exponent(total, may_be_subnormal=False)
    k = k if doubled is None else b.select(doubled, k + 1, k)
    f, (high, low) = m - 1, coefficients.LN2[x.type]
    lost = b.select(fabs(k) < math.inf, (x - (total - 1)) / total, 0)
    return b.muladd(k, high, f + b.muladd(*_higher_terms(f), b.muladd(k, low, lost)))


def asinh(x: Value) -> Value:
    """Return log1p(|x| + x^2 / (sqrt(x^2 + 1) + 1)), and the sign of x.

    For a huge x, whose square may overflow, the result is log(2|x|).
    """
    b, size, square = x.builder, fabs(x), x * x
    is_huge = size > _HUGE
    argument = b.select(is_huge, size - 1, size + square / (sqrt(square + 1) + 1))
    return copysign(_compensated_log1p(argument, is_huge), x)


def acosh(x: Value) -> Value:
    """Return log1p(t + sqrt(t^2 + 2t)) with t = x - 1. For a huge x the result is log(2x), and below 1 it is NaN."""
    b, t, is_huge = x.builder, x - 1, x > _HUGE
    argument = b.select(is_huge, t, t + sqrt(b.muladd(t, t, t + t)))
    return b.select(x < 1, math.nan, _compensated_log1p(argument, is_huge))


def atanh(x: Value) -> Value:
    """Return log1p(2|x| / (1 - |x|)) / 2, and the sign of x.

    Below 1/2 the argument is written 2|x| + 2x^2 / (1 - |x|), so that the division rounds only the smaller term.
    """
    b, size = x.builder, fabs(x)
    twice = size + size
    quotient = twice / (1 - size)
    argument = b.select(size < 0.5, b.muladd(quotient, size, twice), quotient)
    return copysign(_compensated_log1p(argument) * 0.5, x)
