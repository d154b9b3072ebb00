"""The building blocks of the elementary functions: a float's fields, polynomials, and error-free sums and products."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from emitters.kernel.ir.builder import Operand, Value
from emitters.kernel.ir.types import F32, F64, I32, I64, Type
from emitters.kernel.maths import avx512


class FloatLayout(NamedTuple):
    """How f32 or f64 is encoded. `integer` is the signed type of the same width."""

    integer: Type
    mantissa_bits: int
    bias: int

    @property
    def sign(self) -> int:
        """The mask of the sign bit."""
        return -1 << (self.integer.bits - 1)

    @property
    def smallest_normal(self) -> float:
        return math.ldexp(1, 1 - self.bias)

    @property
    def largest(self) -> float:
        return math.ldexp(2 - 2.0**-self.mantissa_bits, self.bias)


_LAYOUTS = {F32: FloatLayout(I32, 23, 127), F64: FloatLayout(I64, 52, 1023)}
_LOWEST_TERMS, _LONGEST_CHAIN = 2, 5
"""A polynomial's terms above the lowest few are paired, if there are more of them than the longest chain."""


def layout_of(type: Type) -> FloatLayout:
    return _LAYOUTS[type]


def bits_of(x: Value) -> Value:
    """Return the bits of a float as a signed integer."""
    return x.bitcast(_LAYOUTS[x.type].integer)


def fabs(x: Value) -> Value:
    return x.builder.intrinsic("fabs", x)


def sqrt(x: Value) -> Value:
    return x.builder.intrinsic("sqrt", x)


def copysign(size: Operand, sign: Value) -> Value:
    return sign.builder.intrinsic("copysign", size, sign)


def flip_sign(x: Value, flip: Value) -> Value:
    """Return `x`, negated where the integer `flip` has its top bit set."""
    return (bits_of(x) ^ (flip & _LAYOUTS[x.type].sign)).bitcast(x.type)


def is_nan(x: Value) -> Value:
    return x.ne(x)


def clamp(x: Value, low: float, high: float) -> Value:
    """Return `x` limited to [low, high]. A NaN stays a NaN."""
    return x.builder.minimum(high, x.builder.maximum(low, x))


def polynomial(x: Value, coefficients: Mapping[Type, Sequence[float]]) -> Value:
    """Evaluate the coefficients for the type of `x`, which are listed lowest power first.

    Horner's rule rounds least, but each of its steps waits for the one before. So the higher terms of a long
    polynomial, whose errors hardly count, are first paired into a polynomial in x^2 (Estrin's scheme).
    """
    b = x.builder

    def evaluate(x: Value, terms: Sequence[Operand], in_order: int) -> Value:
        if len(terms) - in_order > _LONGEST_CHAIN:
            higher = terms[in_order:]
            pairs = [b.muladd(x, odd, even) for even, odd in zip(higher[::2], higher[1::2])]
            terms = [*terms[:in_order], evaluate(x * x, [*pairs, *higher[2 * len(pairs) :]], 0)]
        *lower, highest = terms
        return functools.reduce(lambda total, term: b.muladd(total, x, term), lower[::-1], b.as_value(highest, x.type))

    terms = coefficients[x.type]
    # In f32, the higher powers of a small x would often be subnormal, which is slow.
    return evaluate(x, terms, _LOWEST_TERMS if x.type is F64 else len(terms))


def nearest_integer(x: Value, factor: float, offset: int = 0) -> tuple[Value, Value]:
    """Return n = round(x * factor) as a float, and an integer whose low bits are those of n + offset.

    Adding a number so large that its last place is 1 makes the hardware round to an integer, and leaves that integer in
    the low bits of the sum. No conversion instruction is needed.
    """
    shifter = 1.5 * 2.0 ** _LAYOUTS[x.type].mantissa_bits + offset
    shifted = x + shifter if factor == 1 else x.builder.muladd(x, factor, shifter)
    return shifted - shifter, bits_of(shifted)


def from_exponent_field(field: Value, type: Type) -> Value:
    """Return 2^(field - bias) as a float of `type`. The high bits of `field` are shifted out."""
    return (field << _LAYOUTS[type].mantissa_bits).bitcast(type)


def split_exponent(x: Value, *, may_be_subnormal: bool = True) -> tuple[Value, Value]:
    """Return the floats m in [0.75, 1.5) and k such that x = m * 2^k.

    Where log(x) is infinite or NaN, k is that same value, so a logarithm needs no special cases of its own.
    """
    b, layout = x.builder, _LAYOUTS[x.type]
    if b.machine.has_avx512:
        m = avx512.mantissa(x)
        return m, avx512.exponent(x) - avx512.exponent(m)
    normal, offset = x, b.constant(x.type, 0)
    if may_be_subnormal:
        is_tiny = x < layout.smallest_normal
        normal = b.select(is_tiny, x * 2.0**layout.mantissa_bits, x)
        offset = b.select(is_tiny, -layout.mantissa_bits, offset)
    # Subtracting the bits of 0.75 leaves k in the exponent field, and the distance from 0.75 to m in the mantissa.
    three_quarters = (2 * layout.bias - 1) << (layout.mantissa_bits - 1)
    distance = bits_of(normal) - three_quarters
    m = ((distance & ((1 << layout.mantissa_bits) - 1)) + three_quarters).bitcast(x.type)
    # k is taken from the top 32 bits, because x86 before AVX-512 can neither shift nor convert signed 64-bit lanes.
    below = x.type.bits - 32
    k = ((distance >> below).to(I32) >> (layout.mantissa_bits - below)).to(x.type)
    # x - largest is below every exponent unless x is infinite or NaN.
    k = b.maximum(k + offset if may_be_subnormal else k, x - layout.largest)
    k = b.select(x.eq(0), -math.inf, k)
    return m, (bits_of(k) | -(x < 0).to(layout.integer)).bitcast(x.type)  # A negative x sets every bit, which is a NaN.


def fast_two_sum(large: Value, small: Value) -> tuple[Value, Value]:
    """Return the rounded sum and its exact error (Dekker's method).

    `large` must be the larger in magnitude, or a multiple of the last place of `small`.
    """
    total = large + small
    return total, (large - total) + small


def two_product(x: Value, y: Value) -> tuple[Value, Value]:
    """Return the rounded product and its error, which is exact unless something overflows or underflows."""
    product = x * y
    if x.builder.machine.has_fma:
        return product, x.builder.muladd(x, y, -product)
    (x_high, x_low), (y_high, y_low) = _halves(x), _halves(y)
    return product, (x_high * y_high - product) + x_high * y_low + x_low * y_high + x_low * y_low


def _halves(x: Value) -> tuple[Value, Value]:
    """Split `x` into a high and a low half, so short that their products are exact (Veltkamp's method)."""
    spread = x * (2.0 ** (_LAYOUTS[x.type].mantissa_bits // 2 + 1) + 1)
    high = spread - (spread - x)
    return high, x - high
