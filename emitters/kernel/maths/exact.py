"""The float operations that have exactly one right answer: maximum, minimum, sign, remainder and fma.

Some target lacks an instruction for each of them, and compiled code may not call libm.
"""

import math

from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import BOOL, F32, F64, I64, U64, U128
from emitters.kernel.maths.floats import bits_of, copysign, fabs, from_exponent_field, layout_of
from emitters.kernel.maths.integers import count_leading_zeros
from emitters.kernel.maths.slow_path import patch_lanes


def maximum(x: Value, y: Value) -> Value:
    """Return HLO's maximum, which is NaN if either operand is, and takes +0 to be above -0."""
    b = x.builder
    if not b.machine.is_x86:
        return b.intrinsic("maximum", x, y)
    # x86's instruction returns its second operand for a NaN or two zeros. Against a constant, one order is enough.
    x, y = (y, x) if x.op == "constant" else (x, y)
    if y.op == "constant" and not math.isnan(y.data):
        is_positive_zero = y.data == 0 and math.copysign(1, y.data) > 0
        return b.select(x <= y, y, x) if is_positive_zero else b.maximum(y, x)
    # The two orders differ only in those cases. Or-ing their bits keeps a NaN, and and-ing their signs prefers +0.
    first, second = bits_of(b.maximum(x, y)), bits_of(b.maximum(y, x))
    return ((first & second) | ((first | second) & ~layout_of(x.type).sign)).bitcast(x.type)


def minimum(x: Value, y: Value) -> Value:
    """Return HLO's minimum, by the method of `maximum`. Here or-ing the bits both keeps a NaN and prefers -0."""
    b = x.builder
    if not b.machine.is_x86:
        return b.intrinsic("minimum", x, y)
    x, y = (y, x) if x.op == "constant" else (x, y)
    if y.op == "constant" and not math.isnan(y.data):
        is_negative_zero = y.data == 0 and math.copysign(1, y.data) < 0
        return b.select(x >= y, y, x) if is_negative_zero else b.minimum(y, x)
    return (bits_of(b.minimum(x, y)) | bits_of(b.minimum(y, x))).bitcast(x.type)


def sign(x: Value) -> Value:
    """Return 1 or -1 by the sign of x, or x itself if it is a zero or NaN."""
    return x.builder.select(fabs(x) > 0, copysign(1, x), x)


def remainder(x: Value, y: Value) -> Value:
    """Return C's fmod(x, y), which is exact and has the sign of x.

    A wrapped angle or position is usually in range already, and then scalar code on a CPU skips the slow division.
    """
    b = x.builder
    if max(x.lanes, y.lanes) > 1 or b.machine.is_gpu:
        return _remainder(x, y)
    result = b.variable(x)
    with b.when(~(fabs(x) < fabs(y))):
        result.set(_remainder(x, y))
    return result.get()


def _remainder(x: Value, y: Value) -> Value:
    """Compute |x| - trunc(|x| / |y|) * |y| without rounding, by an fma or else with the divisor in two halves.

    The lanes whose quotient is too large for that take a scalar long division.
    """
    b, layout = x.builder, layout_of(x.type)
    dividend, divisor = fabs(x), fabs(y)
    # The division may round up to an integer. The quotient is then one too large, and `rest` comes out negative.
    quotient = b.intrinsic("trunc", dividend / divisor)
    if b.machine.has_fma:
        rest = b.muladd(-quotient, divisor, dividend)
        is_hard = quotient >= 2.0**layout.mantissa_bits
    else:
        half = (layout.mantissa_bits + 1) // 2
        high = (bits_of(divisor) & -(1 << half)).bitcast(x.type)
        rest = (dividend - quotient * high) - quotient * (divisor - high)
        is_hard = (quotient >= 2.0**half) | (quotient * divisor).eq(math.inf)
    rest = b.select(dividend < divisor, dividend, b.select(rest < 0, rest + divisor, rest))
    is_hard &= (dividend < math.inf) & (divisor > 0)
    (rest,) = patch_lanes("remainder", is_hard, _long_remainder, [dividend, divisor], [rest])
    return copysign(rest, x)


def _long_remainder(dividend: Value, divisor: Value) -> list[Value]:
    """Return the remainder by long division of the significands, shifting in as many bits a step as fit in 64."""
    b, type, layout = dividend.builder, dividend.type, layout_of(dividend.type)
    (numerator, high_field), (modulus, low_field) = _unpack(dividend), _unpack(divisor)
    rest, distance = b.variable(numerator), b.variable(high_field - low_field)
    with b.forever():
        left = distance.get()
        step = b.minimum(left, 63 - layout.mantissa_bits)
        rest.set((rest.get() << b.maximum(step, 0).to(U64)) % modulus)
        b.leave_if(left.eq(step))
        distance.set(left - step)
    fraction = rest.get().to(I64).to(type) * 2.0**-layout.mantissa_bits
    return [b.select(dividend < divisor, dividend, fraction * from_exponent_field(low_field.to(layout.integer), type))]


def _unpack(x: Value) -> tuple[Value, Value]:
    """Return the integer significand of a finite |x|, and its exponent field, which counts as 1 for a subnormal."""
    bits, mantissa_bits = bits_of(fabs(x)).to(I64), layout_of(x.type).mantissa_bits
    field = x.builder.maximum(bits >> mantissa_bits, 1)
    return (bits - ((field - 1) << mantissa_bits)).to(U64), field


def fma(x: Value, y: Value, z: Value) -> Value:
    """Return x * y + z with one rounding, on any machine.

    Without the instruction, an f32 product is exact in f64, and its sum with z is rounded to odd. An f64 is computed in
    128-bit integers, one lane at a time, unless an operand is zero, infinite or NaN.
    """
    b = x.builder
    if b.machine.has_fma:
        return b.muladd(x, y, z)
    if x.type is F32:
        return add_to_odd(x.to(F64) * y.to(F64), z.to(F64)).to(F32)
    x_is_ordinary, y_is_ordinary, z_is_ordinary = ((fabs(v) > 0) & (fabs(v) < math.inf) for v in (x, y, z))
    has_product = x_is_ordinary & y_is_ordinary
    # Where x and y are ordinary but z is not, plain arithmetic would be wrong in two ways: an overflowed product could
    # cancel an infinite z, and z = +0 could take the sign off a product that underflowed to -0.
    plain = b.select(has_product, b.select(z.eq(0), x * y, z), x * y + z)
    return patch_lanes("fma", has_product & z_is_ordinary, _integer_fma, [x, y, z], [plain])[0]


def add_to_odd(x: Value, y: Value) -> Value:
    """Return the f64 sum rounded to odd, so that rounding it to a narrower type is the same as rounding once.

    Knuth's two-sum finds the error of the ordinary sum. If there is any, the sum is truncated and its last bit is set.
    """
    total = x + y
    y_part = total - x
    error = (x - (total - y_part)) + (y - y_part)
    truncated = bits_of(total) + ((bits_of(total) ^ bits_of(error)) >> 63)
    return x.builder.select(fabs(error) > 0, (truncated | 1).bitcast(F64), total)


def _integer_fma(x: Value, y: Value, z: Value) -> list[Value]:
    """Return x * y + z for finite, nonzero f64 operands, computed in integers.

    Each term is a 128-bit integer times 2^(exponent - 1075). The terms are aligned, added, and rounded to nearest even.
    """
    b = x.builder
    (x_digits, x_field), (y_digits, y_field), (z_digits, z_field) = _unpack(x), _unpack(y), _unpack(z)
    product, product_exponent = _normalize(x_digits.to(U128) * y_digits.to(U128), x_field + y_field - 1075, 125)
    addend, addend_exponent = _normalize(z_digits.to(U128), z_field, 125)
    exponent = b.maximum(product_exponent, addend_exponent)
    product = _shift_sticky(product, exponent - product_exponent)
    addend = _shift_sticky(addend, exponent - addend_exponent)
    product_sign, addend_sign = bits_of(x) ^ bits_of(y), bits_of(z)
    difference = b.select(product > addend, product - addend, addend - product)
    total = b.select((product_sign ^ addend_sign) < 0, difference, product + addend)

    # Keep 53 bits, or fewer for a subnormal, and two more that decide the rounding.
    digits, exponent = _normalize(total, exponent, 126)
    field = b.maximum(exponent + 74, 1)
    kept = _shift_sticky(digits, field - exponent - 2).to(I64)
    rounded = (kept + 1 + ((kept >> 2) & 1)) >> 2
    size = b.select(field > 2046, math.inf, (((field - 1) << 52) + rounded).bitcast(F64))
    signed = copysign(size, b.select(product > addend, product_sign, addend_sign).bitcast(F64))
    return [b.select(total.to(BOOL), signed, 0.0)]


def _normalize(digits: Value, exponent: Value, top_bit: int) -> tuple[Value, Value]:
    """Shift `digits` left until its highest set bit is `top_bit`, and lower `exponent` to keep the value."""
    shift = count_leading_zeros(128, digits) - (127 - top_bit)
    return digits << shift, exponent - shift.to(I64)


def _shift_sticky(digits: Value, distance: Value) -> Value:
    """Shift right, and set the last bit if any of the bits that were shifted out was set."""
    shift = digits.builder.minimum(distance, 127).to(U128)
    kept = digits >> shift
    return kept | (kept << shift).ne(digits).to(U128)
