"""The inverse trigonometric functions.

The arctangents use atan(t) = t + t^3 P(t^2) on [0, 1], and atan(t) = pi/2 - atan(1/t) above 1. The arcsine and
arccosine use asin(s) = s + s^3 P(s^2) on [0, 1/2], and asin(x) = pi/2 - 2 asin(sqrt((1 - x) / 2)) above 1/2. Each works
on the magnitude of its argument, and restores the sign or the quadrant by symmetry.
"""

import math

from emitters.kernel.ir.builder import Value
from emitters.kernel.maths import coefficients
from emitters.kernel.maths.floats import bits_of, copysign, fabs, polynomial, sqrt


def atan(x: Value) -> Value:
    b, size = x.builder, fabs(x)
    is_steep = size > 1
    return copysign(_first_quadrant(b.select(is_steep, 1 / size, size), is_steep), x)


def atan2(y: Value, x: Value) -> Value:
    """Return the angle of the point (x, y), from the slope of the smaller coordinate over the larger.

    The sign bit of x, even of -0, reflects the angle to pi - angle, and the result takes the sign of y.
    """
    b, rise, run = x.builder, fabs(y), fabs(x)
    # `minimum` and `maximum` return their second operand for a NaN, so these two orders pass on a NaN from either side.
    slope = b.minimum(run, rise) / b.maximum(rise, run)
    # Two zeros have the slope 0 and two infinities the slope 1, where the division gave NaN.
    slope = b.select(rise.eq(run), b.select(run.eq(0), run, 1), slope)
    angle = _first_quadrant(slope, rise > run)
    return copysign(b.select(bits_of(x) < 0, math.pi - angle, angle), y)


def _first_quadrant(slope: Value, is_steep: Value) -> Value:
    """Return atan(slope) for a slope in [0, 1], or atan(1 / slope) in the lanes where `is_steep`."""
    b, square = slope.builder, slope * slope
    angle = b.muladd(slope * square, polynomial(square, coefficients.ATAN), slope)
    return b.select(is_steep, math.pi / 2 - angle, angle)


def asin(x: Value) -> Value:
    """Return the arcsine. Above 1/2 the subtraction from pi/2 cancels, so pi/2 is taken in two pieces."""
    b = x.builder
    is_small, s, rest = _arcsine_terms(x)
    half_pi, half_pi_error, _ = coefficients.HALF_PI[x.type]
    near_zero = s + rest
    near_one = b.muladd(s, -2, half_pi) + b.muladd(rest, -2, half_pi_error)
    return copysign(b.select(is_small, near_zero, near_one), x)


def acos(x: Value) -> Value:
    """Return the arccosine: pi/2 - asin(x) where |x| < 1/2, and otherwise 2 asin(s), or pi minus that if x < 0."""
    b = x.builder
    is_small, s, rest = _arcsine_terms(x)
    angle = s + rest
    twice = angle + angle
    return b.select(is_small, math.pi / 2 - copysign(angle, x), b.select(x < 0, math.pi - twice, twice))


def _arcsine_terms(x: Value) -> tuple[Value, Value, Value]:
    """Return whether |x| < 1/2, the reduced argument s, and asin(s) - s.

    If |x| < 1/2, s is |x|. Otherwise it is sqrt((1 - |x|) / 2), which is NaN for |x| > 1.
    """
    b, size = x.builder, fabs(x)
    is_small = size < 0.5
    square = b.select(is_small, x * x, b.muladd(size, -0.5, 0.5))
    s = b.select(is_small, size, sqrt(square))
    return is_small, s, s * square * polynomial(square, coefficients.ASIN)
