"""How each element type is held in registers and in memory, and the conversions between element types.

In memory every element takes whole bytes, and a pred is a byte. The *register form* of most types is the same as in
memory. The exceptions are that a pred is a BOOL, and that an integer below 8 bits is kept sign- or zero-extended to its
byte. A float below 32 bits is held as an integer of its bits, so that moving it never changes a NaN's payload.
"""

import numpy as np
from numpy.typing import ArrayLike

from emitters.hlo.shapes import ElementType, Kind
from emitters.kernel.elements.narrow_floats import has_negative_zero, is_narrow, narrow, widen
from emitters.kernel.ir.builder import Builder, Value
from emitters.kernel.ir.types import BOOL, F32, F64, I32, SIGNED, U8, U32, UNSIGNED, Type
from emitters.kernel.maths.floats import fabs, is_nan, layout_of


def memory_type(element: ElementType) -> Type:
    """Return the IR type that an element is loaded and stored as."""
    if element.is_float and element.bits >= 32:
        return F32 if element.bits == 32 else F64
    return (SIGNED if element.kind is Kind.SIGNED else UNSIGNED)[8 * element.size]


def register_type(element: ElementType) -> Type:
    """Return the IR type of an element's register form."""
    return BOOL if element.kind is Kind.PRED else memory_type(element)


def from_memory(value: Value, element: ElementType) -> Value:
    """Return a loaded value in register form. Any nonzero byte is true, and a small type's spare bits are ignored."""
    return value.ne(0) if element.kind is Kind.PRED else wrap(value, element)


def to_memory(value: Value, element: ElementType) -> Value:
    """Return a value in register form as it is to be stored, with a small type's spare bits cleared."""
    if element.kind is Kind.PRED:
        return value.to(U8)
    return value & ((1 << element.bits) - 1) if element.bits < 8 and value.type.is_signed else value


def wrap(value: Value, element: ElementType) -> Value:
    """Truncate `value`, which has the register type of `element`, to the element's width, and extend it again."""
    if element.bits >= 8:
        return value
    spare = 8 - element.bits
    return value << spare >> spare if value.type.is_signed else value & (0xFF >> spare)


def constant(builder: Builder, literal: ArrayLike, element: ElementType) -> Value:
    """Return a scalar literal in register form. A NaN is built from its bits, so that it keeps its payload."""
    array, type = np.asarray(literal, element.dtype), register_type(element)
    if not element.is_float:
        return builder.constant(type, int(array.item()))
    if type.is_float and not np.isnan(array):
        return builder.constant(type, array.item())
    return builder.constant(UNSIGNED[type.bits], array.view(f"u{element.size}").item()).bitcast(type)


def order_key(value: Value, element: ElementType, total_order: bool) -> Value:
    """Return an unsigned integer that sorts as the element does. Without `total_order`, -0 and +0 share a key."""
    unsigned, sign = UNSIGNED[8 * element.size], 1 << (8 * element.size - 1)
    if not element.is_float:
        return value.bitcast(unsigned) ^ sign if value.type.is_signed else value.to(unsigned)
    if element.name == "f8e8m0fnu":  # This type has no sign, so its bits are already in order.
        return value
    bits = value.bitcast(SIGNED[unsigned.bits]) << (unsigned.bits - element.bits)
    # A negative float has all its bits flipped, and any other only its sign. Adding 1 to the negatives joins the zeros.
    negative = bits >> (unsigned.bits - 1)
    key = bits ^ (negative | sign)
    return (key if total_order or not has_negative_zero(element) else key - negative).bitcast(unsigned)


def from_order_key(key: Value, element: ElementType, total_order: bool) -> Value:
    """Return the element that has the `order_key`, for a type of 16 bits or more."""
    type, sign = register_type(element), 1 << (key.type.bits - 1)
    if not element.is_float:
        return (key ^ sign if type.is_signed else key).bitcast(type)
    bits = key.bitcast(SIGNED[key.type.bits])
    negative = ~bits >> (key.type.bits - 1)
    return ((bits if total_order else bits + negative) ^ (negative | sign)).bitcast(type)


def convert(value: Value, source: ElementType, target: ElementType) -> Value:
    """Emit HLO's `convert`. Floats round once, and integers wrap. From float to integer saturates, with NaN as 0."""
    if source is target:
        return value
    if is_narrow(source):
        value = widen(value, source)
    if is_narrow(target):
        return narrow(to_odd_f32(value), target)
    if value.type.is_float and target.is_integer:
        return _saturate(value, target)
    return wrap(value.to(register_type(target)), target)


def to_odd_f32(value: Value) -> Value:
    """Convert a number to f32, rounding to odd: truncate it, and set the last bit if that lost anything.

    Rounding this f32 to a narrower float gives the same result as rounding the original number directly. Rounding to
    nearest twice would not, because the first rounding can create a tie.
    """
    if not value.type.is_float and value.type.bits >= 32:
        value = _integer_to_odd(value)
    if value.type is not F64:
        return value.to(F32)
    nearest = value.to(F32)
    rounded, exact = fabs(nearest.to(F64)), fabs(value)
    truncated = nearest.bitcast(U32) - (rounded > exact).to(U32)
    return (truncated | rounded.ne(exact).to(U32)).bitcast(F32)


def _integer_to_odd(value: Value) -> Value:
    """Convert an integer to the float of its width. If it has too many bits, the lowest merge into a sticky bit."""
    type = F32 if value.type.bits == 32 else F64
    precision = layout_of(type).mantissa_bits + 1
    low = (1 << (type.bits - precision)) - 1
    odd = (value | ((value & low) + low)) & ~low
    plain = value.to(type)
    return value.builder.select(fabs(plain) < 2.0**precision, plain, odd.to(type))


def _saturate(x: Value, target: ElementType) -> Value:
    """Convert a float to an integer, saturating. LLVM's `fptosi.sat` would do this one lane at a time on x86."""
    b, type = x.builder, register_type(target)
    magnitude_bits = target.bits - type.is_signed
    low = -(1 << magnitude_bits) if type.is_signed else 0
    high = (1 << magnitude_bits) - 1
    through = type if type.bits >= 32 else I32
    raised = b.maximum(x, low)  # A NaN becomes `low`, which is already right for an unsigned type.
    if magnitude_bits <= layout_of(x.type).mantissa_bits + 1:  # The float type holds `high` exactly.
        result = b.minimum(raised, high).to(through)
    else:
        result = b.select(x >= high + 1, high, raised.to(through))
    return (b.select(is_nan(x), 0, result) if type.is_signed else result).to(type)
