"""The exponentials, and the functions built on them.

Each writes x as n * log(2) + r with n an integer and |r| <= log(2) / 2, and scales a polynomial in r by 2^n.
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
    """e^(x + tail), where `tail` is far below 1."""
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
    """A power of the base in which two has the logarithm `log_of_two`.

    Masked softmax is full of arguments far below zero. They get their zero without passing through a subnormal,
    which would take a slow microcode path.
    """
    b, layout, step = x.builder, layout_of(x.type), sum(log_of_two[x.type])
    r = b.minimum((layout.bias + 3) * step, x)
    if not b.machine.has_avx512:
        r = b.maximum(-2 * layout.bias * step, r)  # Here both factors below are zero.
    n, fields = nearest_integer(r, 1 / step, 2 * layout.bias - halved)
    for piece in log_of_two[x.type]:
        r = r - n if piece == 1 else b.muladd(n, -piece, r)
    r = r if tail is None else r + tail
    power = b.muladd(polynomial(r, series), r, 1)
    if b.machine.has_avx512:
        vanishes = x < -(layout.bias + layout.mantissa_bits + 1) * step
        return b.select(vanishes, 0, avx512.scale(power, n - 1 if halved else n))
    # 2^n in two factors, since it may be out of range when the result is not.
    fields = fields.bitcast(UNSIGNED[x.type.bits])
    half = fields >> 1
    return power * from_exponent_field(half, x.type) * from_exponent_field(fields - half, x.type)


def expm1(x: Value) -> Value:
    b, layout = x.builder, layout_of(x.type)
    limited = clamp(x, -(layout.mantissa_bits + 3) * _LN2, (layout.bias + 1.25) * _LN2)
    # Half the result first, since 2^n may overflow when the result does not.
    scale, excess = _scale_and_excess(limited, coefficients.LN2[x.type], exponent_offset=-1)
    half = b.muladd(scale, excess, scale - 0.5)
    return b.select(fabs(x) < 2.0 ** -(layout.mantissa_bits + 1), x, half + half)


def _scale_and_excess(x: Value, ln2: Sequence[float], exponent_offset: int = 0) -> tuple[Value, Value]:
    """2^(n + exponent_offset) and e^r - 1."""
    b, r = x.builder, x
    n, field = nearest_integer(x, 1 / _LN2, layout_of(x.type).bias + exponent_offset)
    for piece in ln2:
        r = b.muladd(n, -piece, r)
    return from_exponent_field(field, x.type), b.muladd(r * r, polynomial(r, coefficients.EXPM1), r)


def _saturating_expm1(x: Value) -> Value:
    """e^x - 1 for functions that flatten out as |x| grows, which hides the error of a log(2) in one piece."""
    scale, excess = _scale_and_excess(x, [_LN2])
    return x.builder.muladd(scale, excess, scale - 1)


def tanh(x: Value) -> Value:
    """t / (t + 2) with t = e^(2|x|) - 1, which cannot exceed 1."""
    size = x.builder.minimum((layout_of(x.type).mantissa_bits + 4) * _LN2 / 2, fabs(x))
    t = _saturating_expm1(size + size)
    return copysign(t / (t + 2), x)


def erf(x: Value) -> Value:
    """1 - e^-w, where w = -log(erfc |x|) is so nearly quadratic that one polynomial covers the whole range."""
    b = x.builder
    size = b.minimum(coefficients.ERF_LIMIT[x.type], fabs(x))
    return copysign(_saturating_expm1(b.muladd(size, polynomial(size, coefficients.ERF), -size)), x)


def logistic(x: Value) -> Value:
    small = exp(-fabs(x))
    return x.builder.select(x < 0, small, 1) / (small + 1)


def cosh(x: Value) -> Value:
    half = _half_exp(fabs(x))
    return half + 0.25 / half


def sinh(x: Value) -> Value:
    b, size, square = x.builder, fabs(x), x * x
    near_zero = b.muladd(size * square, polynomial(square, coefficients.SINH), size)
    half = _half_exp(size)
    return copysign(b.select(size < 1, near_zero, half - 0.25 / half), x)


def _half_exp(x: Value) -> Value:
    return _exponential(x, coefficients.LN2, coefficients.EXP, halved=True)
