"""The digits of a c128 logarithm that f64 has no room for. `power` multiplies their absence by its exponent.

Both parts are reduced to one odd series, in an s with |s| < 0.172, and come out within about 2^-85 of |log z|.
"""

from fractions import Fraction

from emitters.hlo.builder import Array, constant, elementwise, where
from emitters.hlo.shapes import F64, S64
from emitters.passes.split_complex.arithmetic import Complex, is_negative
from emitters.passes.split_complex.double_double import LN2, PI, DoubleDouble, double_double, exact_product, exact_sum

# Each term is at least 32 times smaller than the last, so the later ones need no more than f64.
_TERMS, _PRECISE_TERMS = 16, 6
# The slope from which each direction is the nearest, its own slope, and its angle. Multiplying by them is exact.
_DIRECTIONS = (
    (0.125, 0.25, Fraction("0.244978663126864154172082481211275811")),
    (0.37, 0.5, Fraction("0.463647609000806116214256231461214402")),
    (0.72, 1.0, PI / 4),
)


def log_remainder(z: Complex, rounded: Complex) -> Complex:
    """log z less `rounded`, its value in f64. It is zero where the logarithm is not finite."""
    # |z|² is near 2^octaves = 4^scale * leftover.
    octaves = elementwise("round-nearest-even", rounded.real * float(2 / LN2))
    scale = elementwise("floor", octaves * 0.5)
    leftover = 1 + (octaves - 2 * scale)
    # In two steps, since 2^-scale may itself be out of range.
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


def _power_of_two(exponent: Array) -> Array:
    return ((exponent.convert(S64) + 1023) << 52).bitcast(F64)


def _half_log_of_ratio(larger: Array, smaller: Array, near: Array) -> DoubleDouble:
    """With m = larger² + smaller², log(m / near) / 2 = atanh((m - near) / (m + near))."""
    # Subtracting first keeps every digit of a z that is close to 1.
    difference = (exact_product(larger, larger) - double_double(near)) + exact_product(smaller, smaller)
    s = difference / (difference + double_double(2 * near))
    return s * _series(s * s)


def _arctangent(y: Array, x: Array) -> DoubleDouble:
    """For 0 ≤ y ≤ x: the angle of the nearest direction, of slope c, plus atan((y - cx) / (x + cy))."""
    slope, angle = constant(F64, 0), double_double(Fraction(0))
    for least_slope, its_slope, its_angle in _DIRECTIONS:
        is_nearer = y > x * least_slope
        slope, angle = where(is_nearer, its_slope, slope), angle.unless(is_nearer, double_double(its_angle))
    s = exact_sum(y, -slope * x) / exact_sum(x, slope * y)
    return angle + s * _series(-(s * s))


def _series(t: DoubleDouble) -> DoubleDouble:
    """The sum of t^k / (2k + 1). It is atanh(s) / s for t = s², and atan(s) / s for t = -s²."""
    tail = constant(F64, 1 / (2 * _TERMS + 1))
    for k in reversed(range(_PRECISE_TERMS, _TERMS)):
        tail = tail * t.high + 1 / (2 * k + 1)
    total = double_double(tail)
    for k in reversed(range(_PRECISE_TERMS)):
        total = total * t + double_double(Fraction(1, 2 * k + 1))
    return total
