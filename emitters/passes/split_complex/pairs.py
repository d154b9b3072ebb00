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
class Pair:
    high: Array
    low: Array

    def __add__(self, other: "Pair") -> "Pair":
        total = exact_sum(self.high, other.high)
        return _normalised(total.high, total.low + (self.low + other.low))

    def __neg__(self) -> "Pair":
        return Pair(-self.high, -self.low)

    def __sub__(self, other: "Pair") -> "Pair":
        return self + -other

    def __mul__(self, other: "Pair") -> "Pair":
        product = exact_product(self.high, other.high)
        return Pair(product.high, product.low + self.high * other.low + self.low * other.high)

    def __truediv__(self, other: "Pair") -> "Pair":
        quotient = self.high / other.high
        rest = elementwise("fma", -quotient, other.high, self.high) + self.low - quotient * other.low
        return Pair(quotient, rest / other.high)

    def unless(self, condition: Array, other: "Pair") -> "Pair":
        """This number, or the other where `condition` holds."""
        return Pair(where(condition, other.high, self.high), where(condition, other.low, self.low))

    def excess_over(self, rounded: Array) -> Array:
        """What `rounded`, which is within a few ULP of this number, lacks."""
        return (self.high - rounded) + self.low


def pair(value: Array | Fraction) -> Pair:
    if isinstance(value, Array):
        return Pair(value, constant(F64, 0))
    high = float(value)
    return Pair(constant(F64, high), constant(F64, float(value - Fraction(high))))


def exact_sum(a: Array, b: Operand) -> Pair:
    total = a + b
    share = total - a
    return Pair(total, (a - (total - share)) + (b - share))


def exact_product(a: Array, b: Array) -> Pair:
    """The rounded product has two users, so no pass contracts it into an addition."""
    product = a * b
    return Pair(product, elementwise("fma", a, b, -product))


def _normalised(large: Array, small: Array) -> Pair:
    total = large + small
    return Pair(total, small - (total - large))
