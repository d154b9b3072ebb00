"""Complex arithmetic, built as HLO on pairs of f32 or f64 arrays.

The textbook formulas for the magnitude and the quotient square their inputs, and so overflow or underflow long before
the result does. The versions here first scale by a power of two, which is exact. Infinities, NaNs and signed zeros
follow Annex G of C99, except in a product.
"""

import math
from dataclasses import dataclass

import numpy as np

from emitters.hlo.builder import HloArray, Operand, compare, constant, elementwise, unsigned_type, where
from emitters.hlo.shapes import F32, F64, ElementType

# A number between 2^-limit and 2^limit can be squared safely, and a factor of 2^-shift or 2^shift brings any other into
# that range. Each shift is a multiple of 6, so that the factor has exact square and cube roots.
_SQUARING_LIMIT_AND_SHIFT = {F32: (60, 90), F64: (500, 600)}


@dataclass(frozen=True, slots=True)
class Complex:
    """An array of complex numbers, as its two parts. `plus`, `times` and `over` take a real operand."""

    real: HloArray
    imag: HloArray

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imag + other.imag)

    def __neg__(self) -> "Complex":
        return Complex(-self.real, -self.imag)

    def __mul__(self, other: "Complex") -> "Complex":
        """Return the textbook product. As in XLA and NumPy, an infinite operand may give NaN in both parts."""
        a, b, c, d = self.real, self.imag, other.real, other.imag
        return Complex(a * c - b * d, a * d + b * c)

    def plus(self, real: Operand) -> "Complex":
        return Complex(self.real + real, self.imag)

    def times(self, real: Operand) -> "Complex":
        return Complex(self.real * real, self.imag * real)

    def over(self, real: Operand) -> "Complex":
        return Complex(self.real / real, self.imag / real)

    def times_i(self) -> "Complex":
        return Complex(-self.imag, self.real)

    def over_i(self) -> "Complex":
        return Complex(self.imag, -self.real)

    def conj(self) -> "Complex":
        return Complex(self.real, -self.imag)

    def convert(self, element: ElementType) -> "Complex":
        return Complex(self.real.convert(element), self.imag.convert(element))

    def unless(self, condition: HloArray, real: Operand, imag: Operand) -> "Complex":
        """Return this number, replaced by the given parts wherever `condition` holds."""
        return Complex(where(condition, real, self.real), where(condition, imag, self.imag))

    def is_zero(self) -> HloArray:
        return self.real.eq(0) & self.imag.eq(0)

    def is_finite(self) -> HloArray:
        return is_finite(self.real) & is_finite(self.imag)

    def is_infinite(self) -> HloArray:
        """Return whether either part is infinite. Annex G counts that as an infinity even if the other is NaN."""
        return is_infinite(self.real) | is_infinite(self.imag)

    def largest_part(self) -> HloArray:
        """Return the larger of the absolute values of the two parts."""
        return elementwise("maximum", abs(self.real), abs(self.imag))

    def argument(self) -> HloArray:
        return elementwise("atan2", self.imag, self.real)


def choose(condition: HloArray, on_true: Complex, on_false: Complex) -> Complex:
    return on_false.unless(condition, on_true.real, on_true.imag)


def is_finite(x: HloArray) -> HloArray:
    return abs(x) < math.inf


def is_infinite(x: HloArray) -> HloArray:
    return abs(x).eq(math.inf)


def is_negative(x: HloArray) -> HloArray:
    """Return whether the sign bit is set, as it is for -0.0."""
    return x.bitcast(unsigned_type(x.element.bits)) >= 1 << (x.element.bits - 1)


def copysign(size: HloArray | float, sign: HloArray) -> HloArray:
    size = abs(size) if isinstance(size, HloArray) else constant(sign.element, size)
    return where(is_negative(sign), -size, size)


class ScaledComplex:
    """A complex number scaled by a power of two, so that squaring its parts neither overflows nor underflows.

    `value` is the scaled number and `magnitude` its absolute value. The scale is 1 unless the number is huge or tiny.
    """

    def __init__(self, z: Complex) -> None:
        limit, self._shift = _SQUARING_LIMIT_AND_SHIFT[z.real.element]
        self._element = z.real.element
        largest = z.largest_part()
        self._huge, self._tiny = largest > 2.0**limit, largest < 2.0**-limit
        self.value = z.times(self.factor(1))
        x, y = self.value.real, self.value.imag
        self.magnitude = where(z.is_infinite(), math.inf, elementwise("sqrt", x * x + y * y))

    def factor(self, exponent: float) -> HloArray:
        """Return the scale raised to `exponent`. For example, `factor(-1 / 2)` undoes the scaling of a square root."""
        shift = round(self._shift * exponent)
        return self._by_range(2.0**-shift, 1, 2.0**shift)

    def log_factor(self) -> HloArray:
        """Return the natural logarithm of the scale."""
        return self._by_range(-self._shift * math.log(2), 0, self._shift * math.log(2))

    def _by_range(self, huge: float, ordinary: float, tiny: float) -> HloArray:
        return where(self._huge, huge, where(self._tiny, tiny, constant(self._element, ordinary)))


def magnitude(z: Complex) -> HloArray:
    scaled = ScaledComplex(z)
    return scaled.magnitude * scaled.factor(-1)


def sign(z: Complex) -> Complex:
    """Return z / |z|, or z itself if it is zero."""
    scaled = ScaledComplex(z)
    return choose(z.is_zero(), z, scaled.value.over(scaled.magnitude))


def headroom(largest: HloArray) -> HloArray:
    """Return a power of two that scales `largest` away from overflow and from the subnormals. It is usually 1."""
    info = np.finfo(largest.element.dtype)
    lift = 2.0 ** (2 * info.nmant)
    raised = where(largest < float(info.tiny) * lift, lift, constant(largest.element, 1))
    return where(largest > float(info.max) / 4, 0.25, raised)


def divide(dividend: Complex, divisor: Complex) -> Complex:
    """Return the quotient by Smith's method, which divides through by the divisor's larger part and squares nothing."""
    dividend_factor, divisor_factor = headroom(dividend.largest_part()), headroom(divisor.largest_part())
    top, bottom = dividend.times(dividend_factor), divisor.times(divisor_factor)
    # Dividing both numbers by i where needed makes the real part the divisor's larger one.
    turn = abs(bottom.real) < abs(bottom.imag)
    top, bottom = choose(turn, top.over_i(), top), choose(turn, bottom.over_i(), bottom)
    ratio = bottom.imag / bottom.real
    numerator = Complex(top.real + top.imag * ratio, top.imag - top.real * ratio)
    quotient = numerator.over(bottom.real + bottom.imag * ratio).times(divisor_factor / dividend_factor)

    # Where that gave NaN in both parts, Annex G asks for a zero or an infinity in these cases.
    vanishes = divisor.is_infinite() & dividend.is_finite()
    explodes = dividend.is_infinite() & divisor.is_finite()
    direction = _direction(dividend) * _direction(divisor).conj()
    limit = direction.times(where(explodes, math.inf, constant(ratio.element, 0)))
    limit = choose(divisor.is_zero(), dividend.times(copysign(math.inf, divisor.real)), limit)
    lost = quotient.real.ne(quotient.real) & quotient.imag.ne(quotient.imag)
    return choose(lost & (vanishes | explodes | divisor.is_zero()), limit, quotient)


def _direction(z: Complex) -> Complex:
    """Return a finite number that points the way `z` does, and is small enough that its parts can be added."""
    unit = Complex(*(copysign(is_infinite(x).convert(x.element), x) for x in (z.real, z.imag)))
    return choose(z.is_infinite(), unit, z.times(headroom(z.largest_part())))


def compare_lexically(lhs: Complex, rhs: Complex, direction: str) -> HloArray:
    """Compare the real parts, or the imaginary parts where the real ones are equal."""
    return where(lhs.real.eq(rhs.real), compare(lhs.imag, rhs.imag, direction), compare(lhs.real, rhs.real, direction))


def maximum(lhs: Complex, rhs: Complex) -> Complex:
    return choose(compare_lexically(lhs, rhs, "GE"), lhs, rhs)


def minimum(lhs: Complex, rhs: Complex) -> Complex:
    return choose(compare_lexically(lhs, rhs, "LE"), lhs, rhs)
