"""Powers and roots.

x^y is the exponential of y log|x|. The exponential turns an absolute error in that product into a relative error in the
result, so the logarithm needs more precision than the type has. An f32 power is therefore computed in f64, and an f64
power with pairs of floats, each a rounded value and its error.
"""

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
    """Return 1 / sqrt(x). For f32, AVX-512 has an estimate that needs only one step of Newton's method."""
    b = x.builder
    if x.type is F64 or not b.machine.has_avx512:
        return 1 / sqrt(x)
    # The step gives NaN for zeros and infinities. Their estimates are already exact, so those are kept.
    estimate = avx512.rsqrt_estimate(x)
    residual = b.muladd(x * estimate, -estimate, 1)
    return b.select(is_nan(residual), estimate, b.muladd(estimate * 0.5, residual, estimate))


def cbrt(x: Value) -> Value:
    """Return the cube root.

    Write |x| = z * 8^n with z in [0.375, 3), so that the root is cbrt(z) * 2^n. A polynomial gives a first guess at
    cbrt(z), and each of two steps of Halley's method triples its correct bits. Zeros, infinities and NaN are returned
    unchanged.
    """
    b, bias = x.builder, layout_of(x.type).bias
    m, k = split_exponent(fabs(x))
    n, field = nearest_integer(k, 1 / 3, bias)
    _, leftover_field = nearest_integer(b.muladd(n, -3, k), 1, bias)
    z = m * from_exponent_field(leftover_field, x.type)
    root = polynomial(z, coefficients.CBRT)
    for _step in range(2):
        square = root * root
        correction = b.muladd(-square, root, z) / b.muladd(square, root + root, z)  # (z - root^3) / (2 root^3 + z)
        root = b.muladd(root, correction, root)
    return b.select(fabs(k) < math.inf, copysign(root * from_exponent_field(field, x.type), x), x)


def _as_root_operand(x: Value) -> Value:
    """Return `x` with -0 as +0 and -inf as +inf, which is where a power of 1/2 differs from a square root."""
    return x.builder.select(x.eq(-math.inf), math.inf, x + 0.0)


_BY_CONSTANT_EXPONENT: Mapping[float, Callable[[Value], Value]] = {
    -1: lambda x: 1 / x,
    -0.5: lambda x: rsqrt(_as_root_operand(x)),
    0.5: lambda x: sqrt(_as_root_operand(x)),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}
"""The cheaper forms of a power whose exponent is one of these constants."""


def power(x: Value, y: Value) -> Value:
    """Return C's pow(x, y).

    This computes |x|^y and then applies the special cases. An odd integer y keeps the sign of x. A finite negative x
    with a fractional y gives NaN. If x is 1 or y is 0 the result is 1, even if the other is NaN.
    """
    b = x.builder
    if y.op == "constant" and y.data in _BY_CONSTANT_EXPONENT:
        return b.splat(_BY_CONSTANT_EXPONENT[y.data](x), max(x.lanes, y.lanes))
    # Every larger exponent, including infinity, counts as an even integer and gives the same result as this bound.
    y = clamp(y, -(2.0**70), 2.0**70)
    m, k = split_exponent(fabs(x))
    size = _power_in_f64(m, k, y) if x.type is F32 else _power_in_pairs(m, k, y)
    whole, half = b.intrinsic("trunc", y), y * 0.5
    is_odd = whole.eq(y) & b.intrinsic("trunc", half).ne(half)
    result = flip_sign(size, b.select(is_odd, bits_of(x), 0))
    result = b.select((x < 0) & (x > -math.inf) & whole.ne(y), math.nan, result)
    return b.select(x.eq(1) | y.eq(0), 1, result)


def _power_in_f64(m: Value, k: Value, y: Value) -> Value:
    """Return (m * 2^k)^y for f32, as 2^(y (k + log2 m)) in f64, with polynomials only as long as f32 needs."""
    b, m = m.builder, m.to(F64)
    s = (m - 1) / (m + 1)
    logarithm = b.muladd(s, polynomial(s * s, coefficients.POWER_LOG2), k.to(F64))
    exponent = clamp(logarithm * y.to(F64), -200, 200)
    n, field = nearest_integer(exponent, 1, layout_of(F64).bias)
    r = exponent - n
    return (b.muladd(polynomial(r, coefficients.POWER_EXP2), r, 1) * from_exponent_field(field, F64)).to(F32)


def _power_in_pairs(m: Value, k: Value, y: Value) -> Value:
    """Return (m * 2^k)^y for f64, with the logarithm and its product with y each held as a pair of floats."""
    b = m.builder
    logarithm, logarithm_error = _log_as_pair(m, k)
    exponent, error = two_product(logarithm, y)
    exponent = b.select(fabs(k) < math.inf, exponent, k * y)
    # Past 750 the result is zero or infinite, and the error term may be large or NaN, so it is dropped.
    tail = b.select(fabs(exponent) < 750, b.muladd(logarithm_error, y, error), 0)
    return exp(exponent, tail)


def _log_as_pair(m: Value, k: Value) -> tuple[Value, Value]:
    """Return log(m * 2^k) as a rounded value and its error.

    With s = (m - 1) / (m + 1), it is k log(2) + 2s + 2s^3 / 3 + s^5 P(s^2). The rounding error of every term but the
    last is tracked.
    """
    b, numerator, denominator = m.builder, m - 1, m + 1
    s = numerator / denominator
    product, product_error = two_product(s, denominator)
    s_error = ((numerator - product) - product_error - s * (m - (denominator - 1))) / denominator

    square, square_error = two_product(s, s)
    cube, cube_error = two_product(square, s)
    two_thirds, two_thirds_error = coefficients.TWO_THIRDS
    cubic, error = two_product(cube, b.constant(F64, two_thirds))
    error = b.muladd(b.muladd(square_error, s, cube_error), two_thirds, b.muladd(cube, two_thirds_error, error))
    # The error of s is multiplied by the series' derivative, 2 / (1 - s^2), which is about 2 (1 + s^2 + s^4).
    error = b.muladd(s_error + s_error, b.muladd(square, square, square + 1), error)

    ln2_high, ln2_low = coefficients.LN2[F64]
    series, series_error = fast_two_sum(s + s, cubic)
    total, total_error = fast_two_sum(k * ln2_high, series)
    error = b.muladd(k, ln2_low, error + series_error + total_error)
    return fast_two_sum(total, b.muladd(cube * square, polynomial(square, coefficients.POWER_LOG), error))
