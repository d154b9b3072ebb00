"""The complex elementary functions, built from real HLO operations.

Each function uses a formula that neither cancels nor overflows before its result does, and selects another where that
one fails. The error is small relative to the result's magnitude, though not always to each part. Most c64 functions are
computed in f64 and rounded once. Special values follow Annex G of C99. The formulas for `sqrt` and the inverse
functions are Kahan's, from "Branch cuts for complex elementary functions".

Throughout, z = x + iy.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction

import numpy as np

from emitters.hlo.builder import HloArray, elementwise, where
from emitters.hlo.shapes import F32, F64
from emitters.passes.split_complex.arithmetic import (
    Complex,
    ScaledComplex,
    choose,
    copysign,
    divide,
    headroom,
    is_finite,
    is_infinite,
    is_negative,
    magnitude,
    maximum,
    minimum,
    sign,
)
from emitters.passes.split_complex.double_double import LN2, LN10, DoubleDouble, double_double, exact_sum
from emitters.passes.split_complex.precise_log import log_remainder

_sqrt, _exp, _log, _log1p, _sin, _cos, _atan2, _fma = (
    functools.partial(elementwise, opcode)
    for opcode in ("sqrt", "exponential", "log", "log-plus-one", "sine", "cosine", "atan2", "fma")
)
_LN2, _LN10 = float(LN2), float(LN10)
# Beyond this size, 1 is negligible beside z² in f64 and z² is close to overflow, so asymptotic formulas take over.
_HUGE = 1e150


def _near_overflow(x: HloArray) -> HloArray:
    """Return whether exp(x) might overflow although its product with a sine or a cosine does not."""
    return x > math.log(np.finfo(x.element.dtype).max) - 1


def _vanishing_product(a: HloArray, b: HloArray) -> HloArray:
    """Return a * b, except that zero times an infinity or a NaN is zero."""
    product = a * b
    return where(product.ne(product) & (a.eq(0) | b.eq(0)), where(a.eq(0), a, b), product)


def exp(z: Complex) -> Complex:
    """Return exp(x) (cos y + i sin y). Near overflow, it multiplies by exp(x / 2) twice instead."""
    x, y = z.real, z.imag
    large = _near_overflow(x)
    first = _exp(where(large, x * 0.5, x))
    result = Complex(_cos(y), _sin(y)).times(first).times(where(large, first, 1))
    result = result.unless(is_infinite(x) & ~is_finite(y), first, where(x < 0, 0, result.imag))
    return Complex(result.real, where(y.eq(0), y, result.imag))


def expm1(z: Complex) -> Complex:
    """Return exp(z) - 1. For a small x the real part is expm1(x) cos y - 2 sin²(y / 2), which never subtracts 1."""
    plain, half_sine = exp(z), _sin(z.imag * 0.5)
    near_zero = elementwise("exponential-minus-one", z.real) * _cos(z.imag) - 2 * half_sine * half_sine
    return Complex(where(abs(z.real) < 1, near_zero, plain.real - 1), plain.imag)


def _exp_of_sum(z: Complex, remainder: Complex) -> Complex:
    """Return exp(z + remainder), where `remainder` is the rounding error of z.

    The remainder is tiny, so the Taylor series 1 + r + r² / 2 gives its exponential.
    """
    result = exp(z)
    usable = result.is_finite() & (remainder.largest_part() < 2.0**-16)
    second_order = remainder + (remainder * remainder).times(0.5)
    return choose(usable & ~remainder.is_zero(), result + result * second_order, result)


def _exp_in_base(opcode: str, log_of_base: Fraction, z: Complex) -> Complex:
    """Return base^z as exp(z log base), keeping the product's rounding error. `opcode` is the real function."""
    factor = double_double(log_of_base)
    rounded = z.times(factor.high)
    remainder = Complex(_fma(z.real, factor.high, -rounded.real), _fma(z.imag, factor.high, -rounded.imag))
    result = _exp_of_sum(rounded, remainder + z.times(factor.low))
    return result.unless(z.imag.eq(0), elementwise(opcode, z.real), z.imag)


def _log_magnitude(z: Complex) -> HloArray:
    """Return log |z|. Near the unit circle it is log1p(x² + y² - 1) / 2, with fused multiply-adds for the sum."""
    scaled = ScaledComplex(z)
    larger, smaller = z.largest_part(), elementwise("minimum", abs(z.real), abs(z.imag))
    near_one = 0.5 * _log1p(_fma(smaller, smaller, _fma(larger, larger, -1)))
    return where((larger > 0.5) & (larger < 2), near_one, _log(scaled.magnitude) - scaled.log_factor())


def log(z: Complex) -> Complex:
    return Complex(_log_magnitude(z), z.argument())


def log1p(z: Complex) -> Complex:
    """Return log(1 + z). For a small z the real part is log1p(x (2 + x) + y²) / 2, which never rounds 1 + x."""
    x, y = z.real, z.imag
    plain = log(z.plus(1))
    return Complex(where(z.largest_part() < 0.5, 0.5 * _log1p(_fma(y, y, x * (2 + x))), plain.real), plain.imag)


def _sum_of_products(a: HloArray, b: HloArray, c: HloArray, d: HloArray) -> DoubleDouble:
    """Return a b + c d in extra precision. The high part is the plain f64 result, even where that is infinite."""
    first, second = _vanishing_product(a, b), _vanishing_product(c, d)
    total = exact_sum(first, second)
    return DoubleDouble(total.high, total.low + _fma(a, b, -first) + _fma(c, d, -second))


def power(z: Complex, w: Complex) -> Complex:
    """Return z^w as exp(w log z).

    The absolute error of w log z becomes the relative error of the result, so that product needs extra precision. For
    c64, f64 is enough. For c128, the product and the logarithm both carry their rounding errors along.
    """
    element = z.real.element
    z, w = z.convert(F64), w.convert(F64)
    logarithm = log(z)
    real = _sum_of_products(w.real, logarithm.real, -w.imag, logarithm.imag)
    imag = _sum_of_products(w.real, logarithm.imag, w.imag, logarithm.real)
    exponent = Complex(real.high, imag.high)
    if element is F32:
        return exp(exponent).convert(F32)
    return _exp_of_sum(exponent, Complex(real.low, imag.low) + w * log_remainder(z, logarithm))


def sqrt(z: Complex) -> Complex:
    """Return the principal root. Its larger part is sqrt((|x| + |z|) / 2), a sum that cannot cancel.

    The smaller part is |y| divided by twice the larger.
    """
    x, y = z.real, z.imag
    scaled = ScaledComplex(z)
    larger = _sqrt((abs(scaled.value.real) + scaled.magnitude) * 0.5) * scaled.factor(-1 / 2)
    smaller = where(z.is_zero(), 0, abs(y) / (2 * larger))
    root = Complex(where(x < 0, smaller, larger), copysign(where(x < 0, larger, smaller), y))
    return root.unless(is_infinite(y), math.inf, y)


def rsqrt(z: Complex) -> Complex:
    """Return 1 / sqrt(z) as conj(sqrt(z)) / |z|."""
    scaled = ScaledComplex(z)
    result = sqrt(z).conj().times(scaled.factor(1 / 2)).over(scaled.magnitude).times(scaled.factor(1 / 2))
    return result.unless(z.is_zero(), math.inf, math.nan).unless(z.is_infinite(), 0, copysign(0.0, -z.imag))


def cbrt(z: Complex) -> Complex:
    """Return the principal cube root, in polar form."""
    scaled, angle = ScaledComplex(z), z.argument() / 3
    radius = elementwise("cbrt", scaled.magnitude) * scaled.factor(-1 / 3)
    return Complex(radius * _cos(angle), _vanishing_product(radius, _sin(angle)))


def _hyperbolic(z: Complex, on_cosine: str, on_sine: str) -> Complex:
    """Return f(x) cos y + i g(x) sin y, where the opcodes `on_cosine` and `on_sine` name f and g."""
    x, y = z.real, z.imag
    large = _near_overflow(abs(x))
    # Near overflow, f(x) is computed as f(x / 2) * 2 cosh(x / 2), with the second factor applied last. That is exact
    # for sinh, and holds for cosh to within rounding at this size.
    reduced = where(large, x * 0.5, x)
    rest = where(large, 2 * elementwise("cosh", reduced), 1)
    f, g = elementwise(on_cosine, reduced), elementwise(on_sine, reduced)
    result = Complex(_vanishing_product(f, _cos(y)) * rest, _vanishing_product(_vanishing_product(g, _sin(y)), rest))
    return result.unless(is_infinite(x) & ~is_finite(y), f, math.nan)


def sinh(z: Complex) -> Complex:
    return _hyperbolic(z, "sinh", "cosh")


def cosh(z: Complex) -> Complex:
    return _hyperbolic(z, "cosh", "sinh")


def tanh(z: Complex) -> Complex:
    """Return (u (1 + w) + 4i w sin y cos y) / (u² + 4 w cos² y), where w = exp(-2|x|) and u = 1 - w.

    Every sum in it has positive terms, so nothing cancels, even next to a pole. The real part takes the sign of x.
    """
    x, y = z.real, z.imag
    u, four_w, cosine = -elementwise("exponential-minus-one", -2 * abs(x)), 4 * _exp(-2 * abs(x)), _cos(y)
    result = Complex(copysign(u * (2 - u), x), four_w * cosine * _sin(y)).over(u * u + four_w * cosine * cosine)
    result = result.unless(is_infinite(x) & ~is_finite(y), copysign(1.0, x), 0)
    return Complex(where(x.eq(0), x, result.real), where(y.eq(0), y, result.imag))


def logistic(z: Complex) -> Complex:
    """Return 1 / (1 + exp(-z)), by whichever of two formulas does not cancel.

    exp(z) / (exp(z) + 1) cancels near the poles on the imaginary axis, and (tanh(z / 2) + 1) / 2 cancels where x is
    very negative.
    """
    growth = exp(z)
    return choose(z.real < -1, divide(growth, growth.plus(1)), tanh(z.times(0.5)).plus(1).times(0.5))


def _arcsine_and_arccosine(z: Complex) -> tuple[Complex, Complex]:
    """Return asin z and acos z, by Kahan's formulas in sqrt(1 - z) and sqrt(1 + z).

    Taking the two roots separately avoids the cancellation in 1 - z², and lets the sign of a zero choose the side of a
    branch cut. The two results have opposite imaginary parts, of size log |2z| for a huge z.
    """
    x, y = z.real, z.imag
    below, above = sqrt((-z).plus(1)), sqrt(z.plus(1))
    huge = (abs(x) > _HUGE) | (abs(y) > _HUGE)
    height = elementwise("asinh", (below.conj() * above).imag)
    height = copysign(where(huge, _log_magnitude(z) + _LN2, height), y)
    arcsine = _atan2(x, where(huge, abs(y), (below * above).real))
    arccosine = _atan2(where(huge, abs(y), below.real), where(huge, x, above.real))
    arccosine = where(huge, arccosine, 2 * arccosine)
    return Complex(where(x.eq(0), x, arcsine), height), Complex(where(x.eq(0), math.pi / 2, arccosine), -height)


def asin(z: Complex) -> Complex:
    return _arcsine_and_arccosine(z)[0]


def acos(z: Complex) -> Complex:
    return _arcsine_and_arccosine(z)[1]


def acosh(z: Complex) -> Complex:
    arccosine = acos(z)
    return Complex(abs(arccosine.imag), copysign(arccosine.real, z.imag))


def atanh(z: Complex) -> Complex:
    """Return log1p(4x / ((1 - x)² + y²)) / 4 + i atan2(2y, (1 - x)(1 + x) - y²) / 2, computed for |x|."""
    x, y = abs(z.real), z.imag
    gap = 1 - x
    real = 0.25 * _log1p(4 * x / (gap * gap + y * y))
    # Next to the pole at 1, y² underflows, so the logarithm is taken of y itself.
    real = where(gap.eq(0) & (abs(y) < 1 / _HUGE), 0.5 * (_LN2 - _log(abs(y))), real)
    result = Complex(real, 0.5 * _atan2(2 * y, gap * (1 + x) - y * y))
    # For a huge z, the result is 1 / z ± iπ/2.
    size = magnitude(z)
    far_real = where(z.is_infinite(), 0, x / size / size)
    result = result.unless((x > _HUGE) | (abs(y) > _HUGE), far_real, where(y.eq(y), copysign(math.pi / 2, y), y))
    return Complex(copysign(where(x.eq(0), x, result.real), z.real), result.imag)


def atan(z: Complex) -> Complex:
    return atanh(z.times_i()).over_i()


def atan2(y: Complex, x: Complex) -> Complex:
    """Return -i log((x + iy) / sqrt(x² + y²)) for complex x and y, which is XLA's definition.

    With u = x + iy and v = x - iy, it equals -i/2 log(u / v) modulo π. That form needs only the angles and magnitudes
    of u and v, so no square can overflow. The rest of the function chooses the right multiple of π.
    """
    largest = elementwise("maximum", x.largest_part(), y.largest_part())
    room = headroom(largest)
    u, v = x.times(room) + y.times(room).times_i(), x.times(room) + y.times(room).over_i()
    u_angle, v_angle = u.argument(), v.argument()
    # The principal root of u v is negated, which adds π to the result, where the two angles add up to more than a half
    # turn. Close to a half turn the sum is too inexact to tell, so the sign of Im(x² + y²) decides.
    total = u_angle + v_angle
    below_cut = is_negative(x.real * (x.imag / largest) + y.real * (y.imag / largest))
    negated = (abs(total) > 3) & (below_cut ^ (total < 0))
    angle = 0.5 * (u_angle - v_angle)
    angle = where(negated, angle - copysign(math.pi, angle), angle)
    # The result is also atan(y / x) modulo π. That form does not cancel when y is much smaller than x, and its sign
    # chooses between π and -π.
    principal = atan(divide(y, x))
    turned, half_turn = abs(angle) > 2, copysign(math.pi, -principal.real)
    height = _log(_sqrt(magnitude(v)) / _sqrt(magnitude(u)))
    result = Complex(where(turned, copysign(angle, half_turn), angle), height)
    result = choose(y.largest_part() < 0.25 * largest, choose(turned, principal.plus(half_turn), principal), result)
    return result.unless(x.imag.eq(0) & y.imag.eq(0), _atan2(y.real, x.real), 0)


# These functions take c64 operands as they are. The others compute c64 in f64.
_IN_OWN_PRECISION: Mapping[str, Callable[..., Complex]] = {
    "clamp": lambda low, z, high: minimum(maximum(z, low), high),
    "divide": divide,
    "exponential": exp,
    "maximum": maximum,
    "minimum": minimum,
    "multiply": Complex.__mul__,
    "power": power,
    "sign": sign,
}

FUNCTIONS: Mapping[str, Callable[..., Complex]] = {
    **_IN_OWN_PRECISION,
    "acos": acos,
    "acosh": acosh,
    "asin": asin,
    "asinh": lambda z: asin(z.times_i()).over_i(),
    "atan": atan,
    "atan2": atan2,
    "atanh": atanh,
    "cbrt": cbrt,
    "cosh": cosh,
    "cosine": lambda z: cosh(z.times_i()),
    "exp10": functools.partial(_exp_in_base, "exp10", LN10),
    "exp2": functools.partial(_exp_in_base, "exp2", LN2),
    "exponential-minus-one": expm1,
    "log": log,
    "log-plus-one": log1p,
    "log10": lambda z: log(z).over(_LN10),
    "log2": lambda z: log(z).over(_LN2),
    "logistic": logistic,
    "rsqrt": rsqrt,
    "sine": lambda z: sinh(z.times_i()).over_i(),
    "sinh": sinh,
    "sqrt": sqrt,
    "tan": lambda z: tanh(z.times_i()).over_i(),
    "tanh": tanh,
}
"""The function for each elementwise opcode whose operands and result are complex, unless `split.py` has a rule."""


def evaluate(opcode: str, operands: Sequence[Complex]) -> Complex:
    """Return the elementwise `opcode` of `operands`, in their type."""
    element = operands[0].real.element
    working = element if opcode in _IN_OWN_PRECISION else F64
    return FUNCTIONS[opcode](*(z.convert(working) for z in operands)).convert(element)
