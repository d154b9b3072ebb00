"""The inverse trigonometric functions."""

import math

from emitters.kernel.ir.builder import Value
from emitters.kernel.maths import coefficients
from emitters.kernel.maths.floats import bits_of, copysign, fabs, polynomial, sqrt


def atan(x: Value) -> Value:
    b, size = x.builder, fabs(x)
    is_steep = size > 1
    return copysign(_first_quadrant(b.select(is_steep, 1 / size, size), is_steep), x)


def atan2(y: Value, x: Value) -> Value:
    b, rise, run = x.builder, fabs(y), fabs(x)
    # In these orders, a NaN on either side reaches the quotient. Two zeros or two infinities must not.
    slope = b.minimum(run, rise) / b.maximum(rise, run)
    slope = b.select(rise.eq(run), b.select(run.eq(0), run, 1), slope)
    angle = _first_quadrant(slope, rise > run)
    return copysign(b.select(bits_of(x) < 0, math.pi - angle, angle), y)


def _first_quadrant(slope: Value, is_steep: Value) -> Value:
    """The angle of a slope of at most 1, or where `is_steep` of its reciprocal."""
    b, square = slope.builder, slope * slope
    angle = b.muladd(slope * square, polynomial(square, coefficients.ATAN), slope)
    return b.select(is_steep, math.pi / 2 - angle, angle)


def asin(x: Value) -> Value:
    b = x.builder
    is_small, s, rest = _arcsine_terms(x)
    half_pi, half_pi_error, _ = coefficients.HALF_PI[x.type]
    return copysign(b.select(is_small, s + rest, b.muladd(s, -2, half_pi) + b.muladd(rest, -2, half_pi_error)), x)


def acos(x: Value) -> Value:
    b = x.builder
    is_small, s, rest = _arcsine_terms(x)
    angle = s + rest
    twice = angle + angle
    return b.select(is_small, math.pi / 2 - copysign(angle, x), b.select(x < 0, math.pi - twice, twice))


def _arcsine_terms(x: Value) -> tuple[Value, Value, Value]:
    """Whether |x| < 1/2, s, and asin(s) - s. If so s is |x|, and if not asin |x| = pi / 2 - 2 asin(s)."""
    b, size = x.builder, fabs(x)
    is_small = size < 0.5
    square = b.select(is_small, x * x, b.muladd(size, -0.5, 0.5))
    s = b.select(is_small, size, sqrt(square))
    return is_small, s, s * square * polynomial(square, coefficients.ASIN)
