"""How each element type lives in registers and in memory, and the conversions between element types.

In registers, pred is a BOOL, integers below 8 bits are bytes kept properly extended, and floats below 32 bits are
their bits, so that moving one never touches a NaN's payload.
"""

import numpy as np
from numpy.typing import ArrayLike

from emitters.hlo.shapes import ElementType, Kind
from emitters.kernel.elements.narrow_floats import has_negative_zero, is_narrow, narrow, widen
from emitters.kernel.ir.builder import Builder, Value
from emitters.kernel.ir.types import BOOL, F32, F64, I32, SIGNED, U8, U32, UNSIGNED, Type
from emitters.kernel.maths.floats import fabs, is_nan, layout_of


def memory_type(element: ElementType) -> Type:
    if element.is_float and element.bits >= 32:
        return F32 if element.bits == 32 else F64
    return (SIGNED if element.kind is Kind.SIGNED else UNSIGNED)[8 * element.size]


def register_type(element: ElementType) -> Type:
    return BOOL if element.kind is Kind.PRED else memory_type(element)


def from_memory(value: Value, element: ElementType) -> Value:
    return value.ne(0) if element.kind is Kind.PRED else wrap(value, element)


def to_memory(value: Value, element: ElementType) -> Value:
    if element.kind is Kind.PRED:
        return value.to(U8)
    return value & ((1 << element.bits) - 1) if element.bits < 8 and value.type.is_signed else value


def wrap(value: Value, element: ElementType) -> Value:
    """The element that the low bits of `value`, which has its register type, spell."""
    if element.bits >= 8:
        return value
    spare = 8 - element.bits
    return value << spare >> spare if value.type.is_signed else value & (0xFF >> spare)


def constant(builder: Builder, literal: ArrayLike, element: ElementType) -> Value:
    array, type = np.asarray(literal, element.dtype), register_type(element)
    if not element.is_float:
        return builder.constant(type, int(array.item()))
    if type.is_float and not np.isnan(array):
        return builder.constant(type, array.item())
    return builder.constant(UNSIGNED[type.bits], array.view(f"u{element.size}").item()).bitcast(type)


def order_key(value: Value, element: ElementType, total_order: bool) -> Value:
    """An unsigned integer that sorts as the element does. Without `total_order`, -0 and +0 get one key."""
    unsigned, sign = UNSIGNED[8 * element.size], 1 << (8 * element.size - 1)
    if not element.is_float:
        return value.bitcast(unsigned) ^ sign if value.type.is_signed else value.to(unsigned)
    if element.name == "f8e8m0fnu":
        return value
    bits = value.bitcast(SIGNED[unsigned.bits]) << (unsigned.bits - element.bits)
    negative = bits >> (unsigned.bits - 1)
    key = bits ^ (negative | sign)
    return (key if total_order or not has_negative_zero(element) else key - negative).bitcast(unsigned)


def convert(value: Value, source: ElementType, target: ElementType) -> Value:
    """HLO's `convert`: floats round once, integers wrap, and a float saturates an integer, which takes NaN as 0."""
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
    """A number as an f32 whose last bit is set if it is inexact, so that rounding it further is rounding once."""
    if not value.type.is_float and value.type.bits >= 32:
        value = _integer_to_odd(value)
    if value.type is not F64:
        return value.to(F32)
    nearest = value.to(F32)
    rounded, exact = fabs(nearest.to(F64)), fabs(value)
    truncated = nearest.bitcast(U32) - (rounded > exact).to(U32)
    return (truncated | rounded.ne(exact).to(U32)).bitcast(F32)


def _integer_to_odd(value: Value) -> Value:
    """As a float of the same width. Where that cannot hold every bit, the lowest ones merge into a sticky bit."""
    type = F32 if value.type.bits == 32 else F64
    precision = layout_of(type).mantissa_bits + 1
    low = (1 << (type.bits - precision)) - 1
    odd = (value | ((value & low) + low)) & ~low
    plain = value.to(type)
    return value.builder.select(fabs(plain) < 2.0**precision, plain, odd.to(type))


def _saturate(x: Value, target: ElementType) -> Value:
    """By hand, since LLVM's `fptosi.sat` takes x86 vectors apart."""
    b, type = x.builder, register_type(target)
    magnitude_bits = target.bits - type.is_signed
    low, high = -(1 << magnitude_bits) * type.is_signed, (1 << magnitude_bits) - 1
    through = type if type.bits >= 32 else I32
    raised = b.maximum(x, low)
    if magnitude_bits <= layout_of(x.type).mantissa_bits + 1:
        result = b.minimum(raised, high).to(through)
    else:
        result = b.select(x >= high + 1, high, raised.to(through))
    return (b.select(is_nan(x), 0, result) if type.is_signed else result).to(type)
