"""Numbers of about twice f64's precision, each the unevaluated sum of two f64 (Dekker, 1971).

The error of a sum is small against its terms, not against their total. All values must be finite.
"""

from dataclasses import dataclass
from fractions import Fraction

from emitters.hlo.builder import Array, Operand, constant, elementwise, where
from emitters.hlo.shapes import F64

LN2 = Fraction("0.693147180559945309417232121458176568")
LN10 = Fraction("2.30258509299404568401799145468436421")
PI = Fraction("3.14159265358979323846264338327950288")


@dataclass(frozen=True, slots=True)
class DoubleDouble:
    high: Array
    low: Array

    def __add__(self, other: "DoubleDouble") -> "DoubleDouble":
        total = exact_sum(self.high, other.high)
        return _normalised(total.high, total.low + (self.low + other.low))

    def __neg__(self) -> "DoubleDouble":
        return DoubleDouble(-self.high, -self.low)

    def __sub__(self, other: "DoubleDouble") -> "DoubleDouble":
        return self + -other

    def __mul__(self, other: "DoubleDouble") -> "DoubleDouble":
        product = exact_product(self.high, other.high)
        return DoubleDouble(product.high, product.low + self.high * other.low + self.low * other.high)

    def __truediv__(self, other: "DoubleDouble") -> "DoubleDouble":
        quotient = self.high / other.high
        rest = elementwise("fma", -quotient, other.high, self.high) + self.low - quotient * other.low
        return DoubleDouble(quotient, rest / other.high)

    def unless(self, condition: Array, other: "DoubleDouble") -> "DoubleDouble":
        """This number, or the other where `condition` holds."""
        return DoubleDouble(where(condition, other.high, self.high), where(condition, other.low, self.low))

    def excess_over(self, rounded: Array) -> Array:
        """What `rounded`, which is within a few ULP of this number, lacks."""
        return (self.high - rounded) + self.low


def double_double(value: Array | Fraction) -> DoubleDouble:
    if isinstance(value, Array):
        return DoubleDouble(value, constant(F64, 0))
    high = float(value)
    return DoubleDouble(constant(F64, high), constant(F64, float(value - Fraction(high))))


def exact_sum(a: Array, b: Operand) -> DoubleDouble:
    total = a + b
    share = total - a
    return DoubleDouble(total, (a - (total - share)) + (b - share))


def exact_product(a: Array, b: Array) -> DoubleDouble:
    """The rounded product has two users, so no pass contracts it into an addition."""
    product = a * b
    return DoubleDouble(product, elementwise("fma", a, b, -product))


def _normalised(large: Array, small: Array) -> DoubleDouble:
    total = large + small
    return DoubleDouble(total, small - (total - large))
