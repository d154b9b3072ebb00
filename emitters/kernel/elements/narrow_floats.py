"""Floats below 32 bits, which are held as their bits and computed on as f32.

Each operation widens its operands to f32 and narrows its result. Encoding and decoding the bits between every two
operations would be slow. So `narrow` rounds within f32, and notes on the bits that it returns which f32 they *stand
for*, and `widen` takes that f32 back instead of decoding. In a chain of operations, the bits in between are then dead
code and are never printed.

With `allow_excess_precision`, a 16-bit result stands for the f32 from before rounding, unless it comes from a
`convert`.
"""

import enum
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from emitters.hlo import shapes
from emitters.hlo.shapes import ElementType
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import F16, F32, I32, U8, U16, U32, UNSIGNED, Type
from emitters.kernel.maths.floats import copysign, fabs, is_nan
from hlokiln.format import dtypes

_E8M0 = shapes.ELEMENT_TYPES["f8e8m0fnu"]
_BF16_PAIR = Type("bf16x2", "<2 x bfloat>", 32)
_EXPONENT_FIELD = 0x7F800000  # The mask of an f32's exponent.


class Origin(enum.Enum):
    """What computed the f32 that is being narrowed, which decides how much of the rounding can be skipped.

    Every origin but a conversion starts from operands of the narrow type.
    """

    CONVERSION = enum.auto()
    """A `convert`, which must always round."""
    FUNCTION = enum.auto()
    """Any operation about whose result nothing more is known."""
    ARITHMETIC = enum.auto()
    """One addition, subtraction, multiplication or division."""
    EXACT = enum.auto()
    """An operation whose result fits whatever type its operands fit."""


class _Specials(enum.Enum):
    """How a format encodes infinities and NaNs. Only the IEEE formats have infinities, and NONE has neither."""

    IEEE = enum.auto()
    NAN_IS_ALL_ONES = enum.auto()
    NAN_IS_NEGATIVE_ZERO = enum.auto()
    NONE = enum.auto()


class _Format(NamedTuple):
    """The parameters of a narrow float's encoding."""

    mantissa_bits: int
    min_exponent: int
    """The exponent of the smallest normal number."""
    largest: float
    largest_code: int
    """The bits of `largest`, the largest finite number."""
    sign: int
    """The mask of the sign bit."""
    specials: _Specials

    @property
    def rebias(self) -> int:
        """How much larger a number's exponent field is in f32 than in this format."""
        return 126 + self.min_exponent


class _StandsFor(NamedTuple):
    """The `data` of a value that holds the bits of an `element`, and whose widened form is known to be `wide`."""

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
    """Return the f32 value of the bits of a narrow `element`."""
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
    """Round an f32 to `element`, and return its bits."""
    b = x.builder
    stays_wide = b.unit.allow_excess_precision and element.bits == 16 and origin is not Origin.CONVERSION
    if stays_wide or element.bits < 16:
        # No shortcut is safe here: the operands may be unrounded too, or the type may lack a sign or a special value.
        origin = Origin.FUNCTION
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
    """Return `bits` as a new value, for which `widen` will return `wide`."""
    return bits.builder.pure("bitcast", bits.type, bits, data=_StandsFor(element, wide), within=wide.region)


def was_narrowed(bits: Value) -> bool:
    """Return whether `bits` stands for an f32, so that widening it costs nothing."""
    return isinstance(bits.data, _StandsFor)


def round_mantissa(bits: Value, dropped: int) -> Value:
    """Round away the lowest `dropped` of a float's bits, with ties to even. A NaN may turn into a number."""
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
    """Return the f32 that is `x` rounded to bf16, whose low 16 bits are therefore zero."""
    b, bits = x.builder, x.bitcast(U32)
    if b.machine.is_gpu:
        # One instruction rounds two numbers into the halves of a word. The one for the low half is zero.
        for lane in range(x.lanes):
            pair = b.pure("call", _BF16_PAIR, b.extract(x, lane), b.constant(F32, 0), data="llvm.nvvm.ff2bf16x2.rn")
            bits = b.insert(bits, lane, pair.bitcast(U32))
        return bits.bitcast(F32)
    if origin is Origin.ARITHMETIC and b.machine.is_x86:
        # On x86 a NaN result is an operand or the default NaN. Either has a low half of zero, which rounding keeps.
        return round_mantissa(bits, 16).bitcast(F32)
    # A NaN whose payload is all in the low half must not become an infinity, nor carry into the sign.
    quiet = (bits | (1 << 22)) & -(1 << 16)
    return b.select(is_nan(x), quiet, round_mantissa(bits, 16)).bitcast(F32)


def _round(x: Value, format: _Format) -> Value:
    """Return the f32 that is `x` rounded to `format`, with that format's treatment of overflow and NaN.

    `shifter` is a power of two whose last place in f32 equals the format's last place at `x`. Adding it makes the
    hardware round there, and subtracting it again is exact.
    """
    b = x.builder
    size = b.minimum(2 * format.largest, fabs(x))
    binade = b.maximum((size.bitcast(I32) & _EXPONENT_FIELD).bitcast(F32), 2.0**format.min_exponent)
    shifter = binade * 2.0 ** (23 - format.mantissa_bits)
    size = (size + shifter) - shifter
    if format.specials is _Specials.NONE:
        return b.select(is_nan(x), -0.0, copysign(b.minimum(size, format.largest), x))
    overflow = math.inf if format.specials is _Specials.IEEE else math.nan
    rounded = copysign(b.select(size > format.largest, overflow, size), x)
    # Adding zero turns -0 into +0, for the formats that use its code as their NaN.
    return rounded + 0.0 if format.specials is _Specials.NAN_IS_NEGATIVE_ZERO else rounded


def _encode(x: Value, element: ElementType) -> Value:
    """Return the bits in `element` of an f32 that the format holds exactly."""
    b, format, size = x.builder, _format(element), fabs(x)
    dropped = 23 - format.mantissa_bits
    normal = (size.bitcast(I32) >> dropped) - (format.rebias << format.mantissa_bits)
    subnormal = (size + 2.0 ** (format.min_exponent + dropped)).bitcast(I32) & (format.sign - 1)
    code = b.select(size < 2.0**format.min_exponent, subnormal, normal)
    if format.specials is not _Specials.NONE:
        # The code that follows the largest number is the infinity, or the NaN in a format without infinities.
        code = b.minimum(code, format.largest_code + 1)
    if format.specials is _Specials.IEEE:
        code = b.select(is_nan(x), code | (1 << (format.mantissa_bits - 1)), code)
    sign = (x.bitcast(I32) >> (32 - element.bits)) & format.sign
    return (code | sign).to(UNSIGNED[8 * element.size])


def _decode(bits: Value, element: ElementType) -> Value:
    """Return the f32 value of the `bits` of any narrow format, using integer operations."""
    b, format = bits.builder, _format(element)
    code = bits & (format.sign - 1)
    aligned = code << (23 - format.mantissa_bits)
    # A subnormal is converted as an integer and scaled. Rescaling its bits would use a subnormal f32, which is slow.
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
    """Return the bits of the nearest power of two, with ties upward. Zero and negative numbers give NaN."""
    b = x.builder
    # The smallest power, 2^-127, is subnormal in f32, so its code cannot be read from the exponent field.
    code = b.select(x < 1.5 * 2.0**-127, 0, (x.bitcast(U32) + (1 << 22)) >> 23)
    return b.select(x > 0, code, 0xFF).to(U8)
