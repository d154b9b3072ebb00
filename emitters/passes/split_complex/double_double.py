"""Double-double arithmetic: numbers of about twice f64's precision, each the unevaluated sum of two f64.

The rounding error of a sum or a product of two floats is itself a float, and a few more operations find it exactly
(Dekker, 1971). The error of a double-double sum here is small relative to its terms, but not to a total in which they
cancel. All values must be finite.
"""

from dataclasses import dataclass
from fractions import Fraction

from emitters.hlo.builder import HloArray, Operand, constant, elementwise, where
from emitters.hlo.shapes import F64

LN2 = Fraction("0.693147180559945309417232121458176568")
LN10 = Fraction("2.30258509299404568401799145468436421")
PI = Fraction("3.14159265358979323846264338327950288")


@dataclass(frozen=True, slots=True)
class DoubleDouble:
    """An array of the numbers `high + low`, where `low` holds the digits that `high` has no room for."""

    high: HloArray
    low: HloArray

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

    def unless(self, condition: HloArray, other: "DoubleDouble") -> "DoubleDouble":
        """Return this number, replaced by `other` wherever `condition` holds."""
        return DoubleDouble(where(condition, other.high, self.high), where(condition, other.low, self.low))

    def excess_over(self, rounded: HloArray) -> HloArray:
        """Return this number minus `rounded`, which must be within a few ULP of it."""
        return (self.high - rounded) + self.low


def double_double(value: HloArray | Fraction) -> DoubleDouble:
    """Return an f64 array as a double-double, or an exact constant rounded to one."""
    if isinstance(value, HloArray):
        return DoubleDouble(value, constant(F64, 0))
    high = float(value)
    return DoubleDouble(constant(F64, high), constant(F64, float(value - Fraction(high))))


def exact_sum(a: HloArray, b: Operand) -> DoubleDouble:
    """Return the rounded sum and its rounding error, by Knuth's TwoSum."""
    total = a + b
    share = total - a
    return DoubleDouble(total, (a - (total - share)) + (b - share))


def exact_product(a: HloArray, b: HloArray) -> DoubleDouble:
    """Return the rounded product and its rounding error.

    The rounded product has two users, which keeps the passes from contracting it into a later addition.
    """
    product = a * b
    return DoubleDouble(product, elementwise("fma", a, b, -product))


def _normalised(large: HloArray, small: HloArray) -> DoubleDouble:
    """Return the sum and its rounding error by Dekker's FastTwoSum, which assumes that `large` is the larger."""
    total = large + small
    return DoubleDouble(total, small - (total - large))
