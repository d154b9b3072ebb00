"""What the functions are made of: a float's fields, polynomials, and sums and products without rounding error."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from emitters.kernel.ir.builder import Operand, Value
from emitters.kernel.ir.types import F32, F64, I32, I64, Type
from emitters.kernel.maths import avx512


class Layout(NamedTuple):
    integer: Type
    mantissa_bits: int
    bias: int

    @property
    def sign(self) -> int:
        return -1 << (self.integer.bits - 1)

    @property
    def smallest_normal(self) -> float:
        return math.ldexp(1, 1 - self.bias)

    @property
    def largest(self) -> float:
        return math.ldexp(2 - 2.0**-self.mantissa_bits, self.bias)


_LAYOUTS = {F32: Layout(I32, 23, 127), F64: Layout(I64, 52, 1023)}


def layout_of(type: Type) -> Layout:
    return _LAYOUTS[type]


def bits_of(x: Value) -> Value:
    return x.bitcast(_LAYOUTS[x.type].integer)


def fabs(x: Value) -> Value:
    return x.builder.intrinsic("fabs", x)


def sqrt(x: Value) -> Value:
    return x.builder.intrinsic("sqrt", x)


def copysign(size: Operand, sign: Value) -> Value:
    return sign.builder.intrinsic("copysign", size, sign)


def flip_sign(x: Value, flip: Value) -> Value:
    """`x`, negated where the integer `flip` has its top bit set."""
    return (bits_of(x) ^ (flip & _LAYOUTS[x.type].sign)).bitcast(x.type)


def is_nan(x: Value) -> Value:
    return x.ne(x)


def clamp(x: Value, low: float, high: float) -> Value:
    """A NaN stays one."""
    return x.builder.minimum(high, x.builder.maximum(low, x))


def polynomial(x: Value, coefficients: Mapping[Type, Sequence[float]]) -> Value:
    """Horner's rule on the coefficients for the type of `x`, lowest power first."""
    *lower, highest = coefficients[x.type]
    result = x.builder.constant(x.type, highest)
    for coefficient in reversed(lower):
        result = x.builder.muladd(result, x, coefficient)
    return result


def nearest_integer(x: Value, factor: float, offset: int = 0) -> tuple[Value, Value]:
    """n = round(x * factor) as a float, and an integer whose low bits are those of n + offset."""
    shifter = 1.5 * 2.0 ** _LAYOUTS[x.type].mantissa_bits + offset  # Its last place is the units.
    shifted = x + shifter if factor == 1 else x.builder.muladd(x, factor, shifter)
    return shifted - shifter, bits_of(shifted)


def from_exponent_field(field: Value, type: Type) -> Value:
    """2^(field - bias). Only the low bits of `field` count."""
    return (field << _LAYOUTS[type].mantissa_bits).bitcast(type)


def split_exponent(x: Value, *, may_be_subnormal: bool = True) -> tuple[Value, Value]:
    """m in [0.75, 1.5) and k, both floats, with x = m * 2^k. Where log(x) is infinite or NaN, so is k."""
    b, layout = x.builder, _LAYOUTS[x.type]
    if b.machine.has_avx512:
        m = avx512.mantissa(x)
        return m, avx512.exponent(x) - avx512.exponent(m)
    normal, offset = x, b.constant(x.type, 0)
    if may_be_subnormal:
        is_tiny = x < layout.smallest_normal
        normal = b.select(is_tiny, x * 2.0**layout.mantissa_bits, x)
        offset = b.select(is_tiny, -layout.mantissa_bits, offset)
    three_quarters = (2 * layout.bias - 1) << (layout.mantissa_bits - 1)
    distance = bits_of(normal) - three_quarters
    m = ((distance & ((1 << layout.mantissa_bits) - 1)) + three_quarters).bitcast(x.type)
    # From the top 32 bits: before AVX-512, x86 neither shifts nor converts signed 64-bit lanes.
    below = x.type.bits - 32
    k = ((distance >> below).to(I32) >> (layout.mantissa_bits - below)).to(x.type)
    # x - largest is below every exponent unless x is infinite or NaN.
    k = b.maximum(k + offset if may_be_subnormal else k, x - layout.largest)
    k = b.select(x.eq(0), -math.inf, k)
    return m, (bits_of(k) | -(x < 0).to(layout.integer)).bitcast(x.type)


def fast_two_sum(large: Value, small: Value) -> tuple[Value, Value]:
    """The rounded sum and its error. `large` is the larger, or a multiple of the other's last place."""
    total = large + small
    return total, (large - total) + small


def two_product(x: Value, y: Value) -> tuple[Value, Value]:
    """The rounded product and its error, far from overflow and underflow."""
    product = x * y
    if x.builder.machine.has_fma:
        return product, x.builder.muladd(x, y, -product)
    (x_high, x_low), (y_high, y_low) = _halves(x), _halves(y)
    return product, (x_high * y_high - product) + x_high * y_low + x_low * y_high + x_low * y_low


def _halves(x: Value) -> tuple[Value, Value]:
    """Veltkamp's split, into parts whose products are exact."""
    spread = x * (2.0 ** (_LAYOUTS[x.type].mantissa_bits // 2 + 1) + 1)
    high = spread - (spread - x)
    return high, x - high
