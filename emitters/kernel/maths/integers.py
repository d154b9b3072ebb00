"""Integer operations that give XLA's result for every operand, even where LLVM's would trap or give poison.

For an element type below 8 bits, the caller wraps the result to that width.
"""

from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import BOOL, F32, F64, I32, SIGNED, UNSIGNED
from emitters.kernel.maths.floats import fabs
from emitters.kernel.maths.slow_path import patch_lanes


def divide(x: Value, y: Value) -> Value:
    """Divide toward zero. Division by zero gives all ones, and the most negative number over -1 gives itself."""
    if _is_left_to_llvm(x, y):
        return x / y
    return x.builder.select(y.eq(0), -1, _quotient(x, _safe_divisor(x, y)))


def remainder(x: Value, y: Value) -> Value:
    """Return the remainder, which has the dividend's sign. Division by zero leaves the dividend."""
    return x % y if _is_left_to_llvm(x, y) else x - _quotient(x, _safe_divisor(x, y)) * y


def _is_left_to_llvm(x: Value, y: Value) -> bool:
    """Return whether `y` is a constant that no dividend can make trap, and that LLVM divides by quickly."""
    if y.op != "constant" or y.data in (0, -1):
        return False
    return not _divides_wide_lanes_as_floats(x, y) or abs(y.data).bit_count() == 1


def _divides_wide_lanes_as_floats(x: Value, y: Value) -> bool:
    """Return whether these are 64-bit vectors, which LLVM divides a lane at a time, and AVX-512 converts at once."""
    return x.type.bits == 64 and max(x.lanes, y.lanes) > 1 and x.builder.machine.has_avx512


def _safe_divisor(x: Value, y: Value) -> Value:
    """Return `y`, with 1 in the lanes where dividing `x` by it would trap."""
    traps = y.eq(0)
    if x.type.is_signed:
        traps |= x.eq(1 << (x.type.bits - 1)) & y.eq(-1)
    return x.builder.select(traps, 1, y)


def _quotient(x: Value, y: Value) -> Value:
    """Return x / y for a divisor that cannot trap."""
    if _divides_wide_lanes_as_floats(x, y):
        dividend = x.to(F64)
        is_large = fabs(dividend) >= 2.0**53
        quotient = (x.builder.select(is_large, 0, dividend) / y.to(F64)).to(x.type)
        return patch_lanes("divide", is_large, lambda x, y: [x / y], [x, y], [quotient])[0]
    if x.type.bits == 64 or max(x.lanes, y.lanes) == 1:
        return x / y
    # No vector unit divides integers, but a float with room for both operands truncates to the exact quotient.
    if x.type.bits == 32:
        return (x.to(F64) / y.to(F64)).to(x.type)
    return (x.to(F32) / y.to(F32)).to(I32).to(x.type)


def power(base: Value, exponent: Value) -> Value:
    """Raise to a power by repeated squaring, wrapping on overflow.

    A negative exponent gives 0, unless the base is 1 or -1, for which only the exponent's parity matters.
    """
    b, type = base.builder, base.type
    if exponent.op == "constant" and exponent.data >= 0:
        result = b.constant(type, 1, exponent.lanes)
        for bit in f"{exponent.data:b}":
            result = result * result * base if bit == "1" else result * result
        return result
    lanes = max(base.lanes, exponent.lanes)
    product, square = b.variable(b.constant(type, 1, lanes)), b.variable(base)
    pending = b.variable((b.select(exponent < 0, exponent & 1, exponent)).bitcast(UNSIGNED[type.bits]))
    with b.forever():
        bits, so_far, factor = pending.get(), product.get(), square.get()
        b.leave_if(~b.any(bits.ne(0)))
        product.set(b.select((bits & 1).ne(0), so_far * factor, so_far))
        square.set(factor * factor)
        pending.set(bits >> 1)
    return b.select((exponent < 0) & base.ne(1) & base.ne(-1), 0, product.get())


def absolute(x: Value) -> Value:
    return x.builder.maximum(x, -x) if x.type.is_signed else x


def sign(x: Value) -> Value:
    b = x.builder
    return b.minimum(b.maximum(x, -1) if x.type.is_signed else x, 1)


# The functions below take the element's `width` in bits, which may be less than the width of its register.


def multiply_high(width: int, x: Value, y: Value) -> Value:
    """Return the upper half of the product at twice the width."""
    double = (SIGNED if x.type.is_signed else UNSIGNED)[2 * x.type.bits]
    return (x.to(double) * y.to(double) >> width).to(x.type)


def count_leading_zeros(width: int, x: Value) -> Value:
    b = x.builder
    zero_is_poison = b.constant(BOOL, 0)
    count = b.pure("call", x.type, _zero_extended(width, x), zero_is_poison, lanes=x.lanes, data="llvm.ctlz")
    return count - (x.type.bits - width)


def count_ones(width: int, x: Value) -> Value:
    return x.builder.intrinsic("ctpop", _zero_extended(width, x))


def shift_left(width: int, x: Value, distance: Value) -> Value:
    return _unless_shifted_out(width, distance, x << _count(width, distance))


def shift_right_logical(width: int, x: Value, distance: Value) -> Value:
    unsigned = UNSIGNED[x.type.bits]
    shifted = _zero_extended(width, x).to(unsigned) >> _count(width, distance).to(unsigned)
    return _unless_shifted_out(width, distance, shifted.to(x.type))


def shift_right_arithmetic(width: int, x: Value, distance: Value) -> Value:
    signed, spare = SIGNED[x.type.bits], x.type.bits - width
    limited = x.builder.minimum(distance.to(UNSIGNED[x.type.bits]), width - 1)
    return (x.to(signed) << spare >> spare >> limited.to(signed)).to(x.type)


def _count(width: int, distance: Value) -> Value:
    """Return the count for a shift whose result is used only where `distance` is in range.

    LLVM 22's NVPTX back end drops a range check that guards a shift, and relies on PTX to clamp the count. But PTX's
    count has 32 bits, so a distance of 2^32 would shift by 0. A count that is limited already does not match the check.
    """
    b = distance.builder
    if not b.machine.is_gpu or distance.op == "constant":
        return distance
    return b.minimum(distance.to(UNSIGNED[distance.type.bits]), width - 1).to(distance.type)


def _unless_shifted_out(width: int, distance: Value, shifted: Value) -> Value:
    """Return `shifted`, or 0 where `distance` is negative or at least `width`."""
    if distance.op == "constant" and 0 <= distance.data < width:
        return shifted
    return shifted.builder.select(distance.to(UNSIGNED[distance.type.bits]) < width, shifted, 0)


def _zero_extended(width: int, x: Value) -> Value:
    return x & ((1 << width) - 1) if width < x.type.bits else x
