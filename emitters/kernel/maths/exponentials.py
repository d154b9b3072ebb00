"""The exponentials, and the functions that are built on them.

To compute e^x, write x = n log(2) + r, where n is the integer nearest to x / log(2), so that |r| <= log(2) / 2. Then
e^x = 2^n e^r, where e^r = 1 + r P(r), and 2^n is built directly in a float's exponent field. log(2) is subtracted in
two pieces, the first so short that its product with n is exact (Cody and Waite's reduction). Other bases differ only in
the logarithm of 2 and in the polynomial.

Arguments are clamped just beyond where the result overflows or vanishes, so infinities need no case of their own. The
clamps are ordered so that a NaN passes through them.
"""

import math
from collections.abc import Mapping, Sequence

from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import UNSIGNED, Type
from emitters.kernel.maths import avx512, coefficients
from emitters.kernel.maths.floats import (
    clamp,
    copysign,
    fabs,
    from_exponent_field,
    layout_of,
    nearest_integer,
    polynomial,
)

_LN2 = math.log(2)


def exp(x: Value, tail: Value | None = None) -> Value:
    """Return e^(x + tail). `tail` is an optional correction to x that is far below 1."""
    return _exponential(x, coefficients.LN2, coefficients.EXP, tail=tail)


def exp2(x: Value) -> Value:
    return _exponential(x, {x.type: (1.0,)}, coefficients.EXP2)


def exp10(x: Value) -> Value:
    return _exponential(x, coefficients.LOG10_2, coefficients.EXP10)


def _exponential(
    x: Value,
    log_of_two: Mapping[Type, Sequence[float]],
    series: Mapping[Type, Sequence[float]],
    *,
    tail: Value | None = None,
    halved: bool = False,
) -> Value:
    """Return base^(x + tail), or half of it if `halved`, given the logarithm of 2 in that base and its polynomial.

    A masked softmax is full of arguments far below zero. Their result becomes zero without passing through a subnormal,
    which would take a slow microcode path.
    """
    b, layout, step = x.builder, layout_of(x.type), sum(log_of_two[x.type])
    r = b.minimum((layout.bias + 3) * step, x)
    if not b.machine.has_avx512:
        r = b.maximum(-2 * layout.bias * step, r)  # At this bound, both factors of 2^n below are zero.
    n, fields = nearest_integer(r, 1 / step, 2 * layout.bias - halved)
    for piece in log_of_two[x.type]:
        r = r - n if piece == 1 else b.muladd(n, -piece, r)
    r = r if tail is None else r + tail
    power = b.muladd(polynomial(r, series), r, 1)
    if b.machine.has_avx512:
        vanishes = x < -(layout.bias + layout.mantissa_bits + 1) * step
        return b.select(vanishes, 0, avx512.scale(power, n - 1 if halved else n))
    # 2^n is applied as two factors, since it may be out of range when the result is not. `fields` is the sum of their
    # exponent fields.
    fields = fields.bitcast(UNSIGNED[x.type.bits])
    half = fields >> 1
    return power * from_exponent_field(half, x.type) * from_exponent_field(fields - half, x.type)


def expm1(x: Value) -> Value:
    """Return e^x - 1 as 2^n (e^r - 1) + (2^n - 1), which does not cancel near zero, where n is 0.

    A tiny x is returned unchanged, which keeps subnormals and the sign of zero.
    """
    b, layout = x.builder, layout_of(x.type)
    limited = clamp(x, -(layout.mantissa_bits + 3) * _LN2, (layout.bias + 1.25) * _LN2)
    # Half of the result is computed first, since 2^n may overflow when the result does not.
    scale, excess = _scale_and_excess(limited, coefficients.LN2[x.type], exponent_offset=-1)
    half = b.muladd(scale, excess, scale - 0.5)
    return b.select(fabs(x) < 2.0 ** -(layout.mantissa_bits + 1), x, half + half)


def _scale_and_excess(x: Value, ln2: Sequence[float], exponent_offset: int = 0) -> tuple[Value, Value]:
    """Return 2^(n + exponent_offset), and e^r - 1 = r + r^2 P(r). `ln2` holds the pieces of log(2)."""
    b, r = x.builder, x
    n, field = nearest_integer(x, 1 / _LN2, layout_of(x.type).bias + exponent_offset)
    for piece in ln2:
        r = b.muladd(n, -piece, r)
    return from_exponent_field(field, x.type), b.muladd(r * r, polynomial(r, coefficients.EXPM1), r)


def _saturating_expm1(x: Value) -> Value:
    """Return a cheaper e^x - 1, with log(2) in one piece and no special cases.

    Its error grows with |x|, so it suits only functions that flatten out there, and that clamp their argument.
    """
    scale, excess = _scale_and_excess(x, [_LN2])
    return x.builder.muladd(scale, excess, scale - 1)


def tanh(x: Value) -> Value:
    """Return t / (t + 2) with t = e^(2|x|) - 1, and the sign of x. |x| is clamped where the result rounds to 1."""
    size = x.builder.minimum((layout_of(x.type).mantissa_bits + 4) * _LN2 / 2, fabs(x))
    t = _saturating_expm1(size + size)
    return copysign(t / (t + 2), x)


def erf(x: Value) -> Value:
    """Return 1 - e^w with w = log(erfc |x|), and the sign of x.

    w is so nearly quadratic that one polynomial covers all of the range in which the result does not round to 1.
    """
    b = x.builder
    size = b.minimum(coefficients.ERF_LIMIT[x.type], fabs(x))
    log_erfc = b.muladd(size, polynomial(size, coefficients.ERF), -size)
    return copysign(_saturating_expm1(log_erfc), x)


def logistic(x: Value) -> Value:
    """Return 1 / (1 + e^-x), as e^x / (e^x + 1) below zero, so that the exponential never overflows."""
    small = exp(-fabs(x))
    return x.builder.select(x < 0, small, 1) / (small + 1)


def cosh(x: Value) -> Value:
    """Return h + 1 / (4h) with h = e^|x| / 2."""
    half = _half_exp(fabs(x))
    return half + 0.25 / half


def sinh(x: Value) -> Value:
    """Return h - 1 / (4h) with h = e^|x| / 2, and the sign of x. Below 1 that would cancel, so a polynomial is used."""
    b, size, square = x.builder, fabs(x), x * x
    near_zero = b.muladd(size * square, polynomial(square, coefficients.SINH), size)
    half = _half_exp(size)
    return copysign(b.select(size < 1, near_zero, half - 0.25 / half), x)


def _half_exp(x: Value) -> Value:
    """Return e^x / 2, which is still finite for some x where e^x overflows."""
    return _exponential(x, coefficients.LN2, coefficients.EXP, halved=True)
