"""Computes the rounding error of a c128 logarithm, which `power` would otherwise magnify by its exponent.

The logarithm is computed again in double-double arithmetic. Range reduction turns its real part into atanh(s) and its
imaginary part into atan(s), each for some |s| < 0.172, and one Taylor series serves both. The error is about 2^-85
times |log z|.
"""

from fractions import Fraction

from emitters.hlo.builder import HloArray, constant, elementwise, where
from emitters.hlo.shapes import F64, S64
from emitters.passes.split_complex.arithmetic import Complex, is_negative
from emitters.passes.split_complex.double_double import LN2, PI, DoubleDouble, double_double, exact_product, exact_sum

# The length of the series, and how many of its first terms need double-double arithmetic. Each term is at least 32
# times smaller than the one before, so f64 is enough for the rest.
_TERMS, _PRECISE_TERMS = 16, 6
# The directions by which an angle is reduced. Each row has the slope above which the direction is the nearest, its own
# slope, and its angle. Their own slopes are powers of two, so multiplying by one is exact.
_DIRECTIONS = (
    (0.125, 0.25, Fraction("0.244978663126864154172082481211275811")),
    (0.37, 0.5, Fraction("0.463647609000806116214256231461214402")),
    (0.72, 1.0, PI / 4),
)


def log_remainder(z: Complex, rounded: Complex) -> Complex:
    """Return log z minus `rounded`, its value in f64. The result is zero where the logarithm is not finite."""
    # The power of two nearest to |z|² is 2^octaves. It is split into 4^scale * leftover, where leftover is 1 or 2.
    octaves = elementwise("round-nearest-even", rounded.real * float(2 / LN2))
    scale = elementwise("floor", octaves * 0.5)
    leftover = 1 + (octaves - 2 * scale)
    # z is scaled by 2^-scale in two steps, because that factor may itself be out of range.
    half = elementwise("floor", scale * 0.5)
    scaled = z.times(_power_of_two(-half)).times(_power_of_two(half - scale))
    x, y = abs(scaled.real), abs(scaled.imag)
    is_steep = y > x
    larger, smaller = where(is_steep, y, x), where(is_steep, x, y)

    size = double_double(octaves) * double_double(LN2 / 2) + _half_log_of_ratio(larger, smaller, leftover)
    angle = _arctangent(smaller, larger)
    angle = angle.unless(is_steep, double_double(PI / 2) - angle)
    angle = angle.unless(is_negative(z.real), double_double(PI) - angle)
    angle = angle.unless(is_negative(z.imag), -angle)
    return Complex(size.excess_over(rounded.real), angle.excess_over(rounded.imag)).unless(~rounded.is_finite(), 0, 0)


def _power_of_two(exponent: HloArray) -> HloArray:
    """Return 2^exponent for a whole `exponent`, by building the bits of the f64."""
    return ((exponent.convert(S64) + 1023) << 52).bitcast(F64)


def _half_log_of_ratio(larger: HloArray, smaller: HloArray, near: HloArray) -> DoubleDouble:
    """Return log(m / near) / 2 for m = larger² + smaller², as atanh((m - near) / (m + near))."""
    # Subtracting `near` before adding the smaller square keeps every digit of a z that is close to 1.
    difference = (exact_product(larger, larger) - double_double(near)) + exact_product(smaller, smaller)
    s = difference / (difference + double_double(2 * near))
    return s * _series(s * s)


def _arctangent(y: HloArray, x: HloArray) -> DoubleDouble:
    """Return atan(y / x) for 0 ≤ y ≤ x.

    It is the angle of the nearest of `_DIRECTIONS`, whose slope is c, plus the small angle atan((y - cx) / (x + cy)).
    """
    slope, angle = constant(F64, 0), double_double(Fraction(0))
    for least_slope, its_slope, its_angle in _DIRECTIONS:
        is_nearer = y > x * least_slope
        slope, angle = where(is_nearer, its_slope, slope), angle.unless(is_nearer, double_double(its_angle))
    s = exact_sum(y, -slope * x) / exact_sum(x, slope * y)
    return angle + s * _series(-(s * s))


def _series(t: DoubleDouble) -> DoubleDouble:
    """Return the sum of t^k / (2k + 1). It is atanh(s) / s for t = s², and atan(s) / s for t = -s²."""
    tail = constant(F64, 1 / (2 * _TERMS + 1))
    for k in reversed(range(_PRECISE_TERMS, _TERMS)):
        tail = tail * t.high + 1 / (2 * k + 1)
    total = double_double(tail)
    for k in reversed(range(_PRECISE_TERMS)):
        total = total * t + double_double(Fraction(1, 2 * k + 1))
    return total
