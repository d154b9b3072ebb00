"""Floats below 32 bits, which are held as their bits and computed on as f32.

Narrowing notes on the bits which f32 they stand for, and widening takes that value back. So a chain of operations
rounds in f32 registers, and the bits in between, which nothing uses, are never printed.
"""

import enum
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from emitters.hlo import shapes
from emitters.hlo.shapes import ElementType
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import F16, F32, I32, U8, U16, U32, UNSIGNED
from emitters.kernel.maths.floats import copysign, fabs, is_nan
from hlokiln.format import dtypes

_E8M0 = shapes.ELEMENT_TYPES["f8e8m0fnu"]
_EXPONENT_FIELD = 0x7F800000


class Origin(enum.Enum):
    """What made the f32 that is being narrowed. All but a conversion start from operands of the narrow type."""

    CONVERSION = enum.auto()
    FUNCTION = enum.auto()
    ARITHMETIC = enum.auto()
    """One addition, subtraction, multiplication or division."""
    EXACT = enum.auto()
    """An operation whose result fits whatever type its operands fit."""


class _Specials(enum.Enum):
    IEEE = enum.auto()
    NAN_IS_ALL_ONES = enum.auto()
    NAN_IS_NEGATIVE_ZERO = enum.auto()
    NONE = enum.auto()


class _Format(NamedTuple):
    mantissa_bits: int
    min_exponent: int
    largest: float
    largest_code: int
    sign: int
    specials: _Specials

    @property
    def rebias(self) -> int:
        """What f32's exponent field exceeds this format's by."""
        return 126 + self.min_exponent


class _StandsFor(NamedTuple):
    element: ElementType
    wide: Value


def float_info(element: ElementType) -> Any:
    return dtypes.finfo(element.name)


def is_narrow(element: ElementType) -> bool:
    return element.is_float and element.bits < 32


def has_infinities(element: ElementType) -> bool:
    return "fn" not in element.name


def has_negative_zero(element: ElementType) -> bool:
    return not element.name.endswith("fnuz")


def widen(bits: Value, element: ElementType) -> Value:
    b = bits.builder
    if isinstance(bits.data, _StandsFor) and bits.data.element is element:
        return bits.data.wide
    if bits.op == "splat":
        return b.splat(widen(bits.args[0], element), bits.lanes)
    if bits.op == "constant":
        number = np.array(bits.data, f"u{element.size}").view(element.dtype).item()
        if not math.isnan(number):
            return b.constant(F32, number, bits.lanes)
    if element is shapes.BF16:
        return (bits.to(U32) << 16).bitcast(F32)
    if element is shapes.F16 and b.machine.has_half_conversions:
        return bits.bitcast(F16).to(F32)
    if element is _E8M0:
        return b.select(bits.eq(0xFF), math.nan, b.maximum(bits.to(U32) << 23, 1 << 22).bitcast(F32))
    return _decode(bits.to(I32), element)


def narrow(x: Value, element: ElementType, origin: Origin = Origin.CONVERSION) -> Value:
    """Round an f32 to `element`."""
    b = x.builder
    stays_wide = b.unit.allow_excess_precision and element.bits == 16 and origin is not Origin.CONVERSION
    if stays_wide or element.bits < 16:
        origin = Origin.FUNCTION  # The operands may be wide too, or the type lacks some signs and special values.
    is_exact = origin is Origin.EXACT
    if element is shapes.F16 and b.machine.has_half_conversions:
        half = x.to(F16)
        bits, rounded = half.bitcast(U16), x if is_exact else half.to(F32)
    elif element is shapes.BF16:
        rounded = x if is_exact else _round_to_bf16(x, origin)
        bits = (rounded.bitcast(U32) >> 16).to(U16)
    elif element is _E8M0:
        return _encode_e8m0(x)
    else:
        rounded = x if is_exact else _round(x, _format(element))
        bits = _encode(rounded, element)
    return standing_for(bits, element, x if stays_wide else rounded)


def standing_for(bits: Value, element: ElementType, wide: Value) -> Value:
    """`bits` again, with the note that `widen` is to give `wide`."""
    return bits.builder.pure("bitcast", bits.type, bits, data=_StandsFor(element, wide), within=wide.region)


def was_narrowed(bits: Value) -> bool:
    return isinstance(bits.data, _StandsFor)


def round_mantissa(bits: Value, dropped: int) -> Value:
    """A float's bits with the lowest `dropped` rounded away, ties to even. A NaN may not survive it."""
    return (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) & -(1 << dropped)


@functools.cache
def _format(element: ElementType) -> _Format:
    info = float_info(element)
    if element.bits < 8:
        specials = _Specials.NONE
    elif not has_negative_zero(element):
        specials = _Specials.NAN_IS_NEGATIVE_ZERO
    else:
        specials = _Specials.IEEE if has_infinities(element) else _Specials.NAN_IS_ALL_ONES
    largest_code = np.array(info.max, element.dtype).view(f"u{element.size}").item()
    return _Format(info.nmant, info.minexp, float(info.max), largest_code, 1 << (element.bits - 1), specials)


def _round_to_bf16(x: Value, origin: Origin) -> Value:
    bits = x.bitcast(U32)
    if origin is Origin.ARITHMETIC and x.builder.machine.is_x86:
        # A NaN here is an operand's or the default one, so its low half is zero and rounding leaves it alone.
        return round_mantissa(bits, 16).bitcast(F32)
    # A NaN whose payload is all in the low half must not become an infinity, nor carry into the sign.
    quiet = (bits | (1 << 22)) & -(1 << 16)
    return x.builder.select(is_nan(x), quiet, round_mantissa(bits, 16)).bitcast(F32)


def _round(x: Value, format: _Format) -> Value:
    """Adding a power of two whose last place is the format's quantum leaves the rounding to the hardware."""
    b = x.builder
    size = b.minimum(2 * format.largest, fabs(x))
    binade = b.maximum((size.bitcast(I32) & _EXPONENT_FIELD).bitcast(F32), 2.0**format.min_exponent)
    shifter = binade * 2.0 ** (23 - format.mantissa_bits)
    size = (size + shifter) - shifter
    if format.specials is _Specials.NONE:
        return b.select(is_nan(x), -0.0, copysign(b.minimum(size, format.largest), x))
    overflow = math.inf if format.specials is _Specials.IEEE else math.nan
    rounded = copysign(b.select(size > format.largest, overflow, size), x)
    return rounded + 0.0 if format.specials is _Specials.NAN_IS_NEGATIVE_ZERO else rounded


def _encode(x: Value, element: ElementType) -> Value:
    """The bits of an f32 that the format holds exactly."""
    b, format, size = x.builder, _format(element), fabs(x)
    dropped = 23 - format.mantissa_bits
    normal = (size.bitcast(I32) >> dropped) - (format.rebias << format.mantissa_bits)
    subnormal = (size + 2.0 ** (format.min_exponent + dropped)).bitcast(I32) & (format.sign - 1)
    code = b.select(size < 2.0**format.min_exponent, subnormal, normal)
    if format.specials is not _Specials.NONE:
        # The code after the largest number's is the infinity, or the NaN where there is none.
        code = b.minimum(code, format.largest_code + 1)
    if format.specials is _Specials.IEEE:
        code = b.select(is_nan(x), code | (1 << (format.mantissa_bits - 1)), code)
    sign = (x.bitcast(I32) >> (32 - element.bits)) & format.sign
    return (code | sign).to(UNSIGNED[8 * element.size])


def _decode(bits: Value, element: ElementType) -> Value:
    b, format = bits.builder, _format(element)
    code = bits & (format.sign - 1)
    aligned = code << (23 - format.mantissa_bits)
    # Converted as an integer: a subnormal f32 as an operand would be slow.
    subnormal = code.to(F32) * 2.0 ** (format.min_exponent - format.mantissa_bits)
    size = b.select(code < (1 << format.mantissa_bits), subnormal, (aligned + (format.rebias << 23)).bitcast(F32))
    if format.specials is _Specials.IEEE:
        size = b.select(code > format.largest_code, (aligned | _EXPONENT_FIELD).bitcast(F32), size)
    elif format.specials is _Specials.NAN_IS_ALL_ONES:
        size = b.select(code > format.largest_code, math.nan, size)
    elif format.specials is _Specials.NAN_IS_NEGATIVE_ZERO:
        size = b.select(bits.eq(format.sign), math.nan, size)
    return copysign(size, (bits << (32 - element.bits)).bitcast(F32))


def _encode_e8m0(x: Value) -> Value:
    """The nearest power of two, ties upward. The smallest, 2^-127, is subnormal in f32; there is no zero or sign."""
    b = x.builder
    code = b.select(x < 1.5 * 2.0**-127, 0, (x.bitcast(U32) + (1 << 22)) >> 23)
    return b.select(x > 0, code, 0xFF).to(U8)
