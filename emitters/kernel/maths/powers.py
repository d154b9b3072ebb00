"""Powers and roots."""

import math
from collections.abc import Callable, Mapping

from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import F32, F64
from emitters.kernel.maths import avx512, coefficients
from emitters.kernel.maths.exponentials import exp
from emitters.kernel.maths.floats import (
    bits_of,
    clamp,
    copysign,
    fabs,
    fast_two_sum,
    flip_sign,
    from_exponent_field,
    is_nan,
    layout_of,
    nearest_integer,
    polynomial,
    split_exponent,
    sqrt,
    two_product,
)


def rsqrt(x: Value) -> Value:
    b = x.builder
    if x.type is F64 or not b.machine.has_avx512:
        return 1 / sqrt(x)
    # One Newton step. It makes a NaN of zeros and infinities, whose estimates are already right.
    estimate = avx512.rsqrt_estimate(x)
    residual = b.muladd(x * estimate, -estimate, 1)
    return b.select(is_nan(residual), estimate, b.muladd(estimate * 0.5, residual, estimate))


def cbrt(x: Value) -> Value:
    """With |x| = z * 8^n, two of Halley's steps from a first guess at the cube root of z."""
    b, bias = x.builder, layout_of(x.type).bias
    m, k = split_exponent(fabs(x))
    n, field = nearest_integer(k, 1 / 3, bias)
    _, leftover_field = nearest_integer(b.muladd(n, -3, k), 1, bias)
    z = m * from_exponent_field(leftover_field, x.type)
    root = polynomial(z, coefficients.CBRT)
    for _step in range(2):
        square = root * root
        root = b.muladd(root, b.muladd(-square, root, z) / b.muladd(square, root + root, z), root)
    return b.select(fabs(k) < math.inf, copysign(root * from_exponent_field(field, x.type), x), x)


def _as_root_operand(x: Value) -> Value:
    """Unlike a square root, a power of one half takes -0 as +0 and -inf as +inf."""
    return x.builder.select(x.eq(-math.inf), math.inf, x + 0.0)


_BY_CONSTANT_EXPONENT: Mapping[float, Callable[[Value], Value]] = {
    -1: lambda x: 1 / x,
    -0.5: lambda x: rsqrt(_as_root_operand(x)),
    0.5: lambda x: sqrt(_as_root_operand(x)),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}


def power(x: Value, y: Value) -> Value:
    """C's pow. The logarithm needs more precision than the type has, since the exponential magnifies its error."""
    b = x.builder
    if y.op == "constant" and y.data in _BY_CONSTANT_EXPONENT:
        return b.splat(_BY_CONSTANT_EXPONENT[y.data](x), max(x.lanes, y.lanes))
    # Any larger exponent, infinity too, is even and gives the same result.
    y = clamp(y, -(2.0**70), 2.0**70)
    size = (_power_in_f64 if x.type is F32 else _power_in_pairs)(*split_exponent(fabs(x)), y)
    whole, half = b.intrinsic("trunc", y), y * 0.5
    is_odd = whole.eq(y) & b.intrinsic("trunc", half).ne(half)
    result = flip_sign(size, b.select(is_odd, bits_of(x), 0))
    result = b.select((x < 0) & (x > -math.inf) & whole.ne(y), math.nan, result)
    return b.select(x.eq(1) | y.eq(0), 1, result)


def _power_in_f64(m: Value, k: Value, y: Value) -> Value:
    """(m * 2^k)^y for f32, with polynomials only as long as f32 needs."""
    b, m = m.builder, m.to(F64)
    s = (m - 1) / (m + 1)
    logarithm = b.muladd(s, polynomial(s * s, coefficients.POWER_LOG2), k.to(F64))
    exponent = clamp(logarithm * y.to(F64), -200, 200)
    n, field = nearest_integer(exponent, 1, layout_of(F64).bias)
    r = exponent - n
    return (b.muladd(polynomial(r, coefficients.POWER_EXP2), r, 1) * from_exponent_field(field, F64)).to(F32)


def _power_in_pairs(m: Value, k: Value, y: Value) -> Value:
    """(m * 2^k)^y for f64, with the logarithm as the sum of two floats."""
    b = m.builder
    logarithm, logarithm_error = _log_as_pair(m, k)
    exponent, error = two_product(logarithm, y)
    exponent = b.select(fabs(k) < math.inf, exponent, k * y)
    return exp(exponent, b.select(fabs(exponent) < 750, b.muladd(logarithm_error, y, error), 0))


def _log_as_pair(m: Value, k: Value) -> tuple[Value, Value]:
    """k log(2) + 2s + 2s^3 / 3 + s^5 P(s^2) with s = (m - 1) / (m + 1). Only the last term is rounded."""
    b, numerator, denominator = m.builder, m - 1, m + 1
    s = numerator / denominator
    product, product_error = two_product(s, denominator)
    s_error = ((numerator - product) - product_error - s * (m - (denominator - 1))) / denominator

    square, square_error = two_product(s, s)
    cube, cube_error = two_product(square, s)
    two_thirds, two_thirds_error = coefficients.TWO_THIRDS
    cubic, error = two_product(cube, b.constant(F64, two_thirds))
    error = b.muladd(b.muladd(square_error, s, cube_error), two_thirds, b.muladd(cube, two_thirds_error, error))
    # The series has the slope 2 / (1 - s^2).
    error = b.muladd(s_error + s_error, b.muladd(square, square, square + 1), error)

    ln2_high, ln2_low = coefficients.LN2[F64]
    series, series_error = fast_two_sum(s + s, cubic)
    total, total_error = fast_two_sum(k * ln2_high, series)
    error = b.muladd(k, ln2_low, error + series_error + total_error)
    return fast_two_sum(total, b.muladd(cube * square, polynomial(square, coefficients.POWER_LOG), error))
