"""Emits HLO's elementwise operations on real element types.

`_OPERATIONS`, at the end of the file, has a row for each opcode. Operands and results are in the register form that
`formats.py` describes. Most rows only name a function on floats and a function on integers, and `_Arithmetic` derives
the other types from those: narrow floats are computed in f32, and integers below 8 bits in bytes. Complex numbers never
get here, because a pass has split them into pairs of reals.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from emitters.hlo import shapes
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import Kind
from emitters.kernel.elements import formats
from emitters.kernel.elements.narrow_floats import (
    Origin,
    float_info,
    has_infinities,
    is_narrow,
    narrow,
    round_mantissa,
    standing_for,
    was_narrowed,
    widen,
)
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import F64, UNSIGNED
from emitters.kernel.maths import arcs, exact, exponentials, floats, gamma, integers, logarithms, powers, trigonometry

_Function: TypeAlias = Callable[..., Value]


class _Arithmetic(NamedTuple):
    """An operation whose operands and result share one element type, with a function for each kind of type.

    Without `on_preds`, preds are computed as the integers 0 and 1.
    """

    on_floats: _Function | None = None
    on_integers: _Function | None = None
    on_preds: _Function | None = None
    takes_width: bool = False
    """Whether `on_integers` takes the element's width in bits before its operands."""
    origin: Origin = Origin.FUNCTION
    """What may be assumed about the f32 result when it is rounded back to a narrow float."""

    def emit(self, instruction: Instruction, *operands: Value) -> Value:
        element = instruction.array.element
        if element.is_float:
            assert self.on_floats, instruction
            if not is_narrow(element):
                return self.on_floats(*operands)
            result = self.on_floats(*(widen(x, element) for x in operands))
            return narrow(result, element, self.origin)
        if element.kind is Kind.PRED and self.on_preds:
            return self.on_preds(*operands)
        assert self.on_integers, instruction
        function = partial(self.on_integers, element.bits) if self.takes_width else self.on_integers
        if element.kind is Kind.PRED:
            return formats.from_memory(function(*(formats.to_memory(x, element) for x in operands)), element)
        return formats.wrap(function(*operands), element)


class _General(NamedTuple):
    """An operation that needs the types or attributes of its instruction, which `emit` takes before the operands."""

    emit: _Function


def emit_elementwise(instruction: Instruction, operands: Sequence[Value]) -> Value:
    """Emit `instruction` on the values of its operands. Uniform operands and vectors may be mixed."""
    return _OPERATIONS[instruction.opcode].emit(instruction, *operands)


def _intrinsic(name: str) -> _Function:
    return lambda x: x.builder.intrinsic(name, x)


def _maximum(x: Value, y: Value) -> Value:
    return exact.maximum(x, y) if x.type.is_float else x.builder.maximum(x, y)


def _minimum(x: Value, y: Value) -> Value:
    return exact.minimum(x, y) if x.type.is_float else x.builder.minimum(x, y)


def _clamp(low: Value, x: Value, high: Value) -> Value:
    return _minimum(_maximum(x, low), high)


def _comparable(instruction: Instruction, operand: Value) -> Value:
    """Return `operand` in a type that the machine can compare, which means widening a narrow float."""
    element = instruction.operands[0].array.element
    return widen(operand, element) if is_narrow(element) else operand


def _compare(instruction: Instruction, x: Value, y: Value) -> Value:
    element = instruction.operands[0].array.element
    if element.is_float and instruction.attributes["total_order"]:
        left, right = (formats.order_key(operand, element, total_order=True) for operand in (x, y))
    else:
        left, right = _comparable(instruction, x), _comparable(instruction, y)
    return x.builder.compare(instruction.attributes["direction"].lower(), left, right)


def _is_finite(instruction: Instruction, x: Value) -> Value:
    return floats.fabs(_comparable(instruction, x)) < math.inf


def _select(instruction: Instruction, condition: Value, x: Value, y: Value) -> Value:
    """Select between two values. If either stands for an f32, the result stands for the selected f32."""
    b, element = condition.builder, instruction.array.element
    chosen = b.select(condition, x, y)
    if is_narrow(element) and (was_narrowed(x) or was_narrowed(y)):
        return standing_for(chosen, element, b.select(condition, widen(x, element), widen(y, element)))
    return chosen


def _convert(instruction: Instruction, x: Value) -> Value:
    return formats.convert(x, instruction.operands[0].array.element, instruction.array.element)


def _bitcast_convert(instruction: Instruction, x: Value) -> Value:
    source, target = instruction.operands[0].array.element, instruction.array.element
    return formats.from_memory(formats.to_memory(x, source).bitcast(formats.memory_type(target)), target)


def _fma(instruction: Instruction, *operands: Value) -> Value:
    """Emit x * y + z with one rounding. A narrow product is exact in f64, and the sum is rounded to odd."""
    element = instruction.array.element
    if not element.is_float:
        x, y, z = operands
        return x & y | z if element.kind is Kind.PRED else formats.wrap(x * y + z, element)
    if not is_narrow(element):
        return exact.fma(*operands)
    x, y, z = (widen(operand, element).to(F64) for operand in operands)
    return narrow(formats.to_odd_f32(exact.add_to_odd(x * y, z)), element, Origin.FUNCTION)


def _reduce_precision(instruction: Instruction, x: Value) -> Value:
    """Round the mantissa, then flush to zero below the reduced format's normal range, and overflow above it."""
    b, element = x.builder, instruction.array.element
    exponent_bits, mantissa_bits = instruction.attributes["exponent_bits"], instruction.attributes["mantissa_bits"]
    # The work is done on the bits of a type with IEEE's special values.
    carrier = element if has_infinities(element) else shapes.F32
    info = float_info(carrier)
    bits = original = formats.convert(x, element, carrier).bitcast(UNSIGNED[carrier.bits])
    sign, infinity = 1 << (carrier.bits - 1), ((1 << info.nexp) - 1) << info.nmant
    if mantissa_bits < info.nmant:
        bits = round_mantissa(bits, info.nmant - mantissa_bits)
    if exponent_bits < float_info(element).nexp:
        bias, reach = (1 << (info.nexp - 1)) - 1, (1 << (exponent_bits - 1)) - 1
        exponent, zero = bits & infinity, bits & sign
        bits = b.select(exponent > (bias + reach) << info.nmant, zero | infinity, bits)
        bits = b.select(exponent <= (bias - reach) << info.nmant, zero, bits)
    bits = b.select((original & (sign - 1)) > infinity, original, bits)  # A NaN is left as it was.
    # The bitcast makes a new value even if nothing changed, so that the result does not stand for an unrounded f32.
    return formats.convert(b.pure("bitcast", formats.register_type(carrier), bits), carrier, element)


_OPERATIONS: Mapping[str, _Arithmetic | _General] = {
    "abs": _Arithmetic(floats.fabs, integers.absolute, origin=Origin.EXACT),
    "acos": _Arithmetic(arcs.acos),
    "acosh": _Arithmetic(logarithms.acosh),
    "add": _Arithmetic(operator.add, operator.add, operator.or_, origin=Origin.ARITHMETIC),
    "and": _Arithmetic(None, operator.and_, operator.and_),
    "asin": _Arithmetic(arcs.asin),
    "asinh": _Arithmetic(logarithms.asinh),
    "atan": _Arithmetic(arcs.atan),
    "atan2": _Arithmetic(arcs.atan2),
    "atanh": _Arithmetic(logarithms.atanh),
    "bitcast-convert": _General(_bitcast_convert),
    "cbrt": _Arithmetic(powers.cbrt),
    "ceil": _Arithmetic(_intrinsic("ceil"), origin=Origin.EXACT),
    "clamp": _Arithmetic(_clamp, _clamp, origin=Origin.EXACT),
    "compare": _General(_compare),
    "convert": _General(_convert),
    "cosh": _Arithmetic(exponentials.cosh),
    "cosine": _Arithmetic(trigonometry.cos),
    "count-leading-zeros": _Arithmetic(None, integers.count_leading_zeros, takes_width=True),
    "digamma": _Arithmetic(gamma.digamma),
    "divide": _Arithmetic(operator.truediv, integers.divide, origin=Origin.ARITHMETIC),
    "erf": _Arithmetic(exponentials.erf),
    "exp10": _Arithmetic(exponentials.exp10),
    "exp2": _Arithmetic(exponentials.exp2),
    "exponential": _Arithmetic(exponentials.exp),
    "exponential-minus-one": _Arithmetic(exponentials.expm1),
    "floor": _Arithmetic(_intrinsic("floor"), origin=Origin.EXACT),
    "fma": _General(_fma),
    "imag": _General(lambda instruction, x: formats.constant(x.builder, 0, instruction.array.element)),
    "is-finite": _General(_is_finite),
    "lgamma": _Arithmetic(gamma.lgamma),
    "log": _Arithmetic(logarithms.log),
    "log-plus-one": _Arithmetic(logarithms.log1p),
    "log10": _Arithmetic(logarithms.log10),
    "log2": _Arithmetic(logarithms.log2),
    "logistic": _Arithmetic(exponentials.logistic),
    "maximum": _Arithmetic(_maximum, _maximum, operator.or_, origin=Origin.EXACT),
    "minimum": _Arithmetic(_minimum, _minimum, operator.and_, origin=Origin.EXACT),
    "mulhi": _Arithmetic(None, integers.multiply_high, takes_width=True),
    "multiply": _Arithmetic(operator.mul, operator.mul, operator.and_, origin=Origin.ARITHMETIC),
    "negate": _Arithmetic(operator.neg, operator.neg, origin=Origin.EXACT),
    "not": _Arithmetic(None, operator.invert, operator.invert),
    "or": _Arithmetic(None, operator.or_, operator.or_),
    "popcnt": _Arithmetic(None, integers.count_ones, takes_width=True),
    "power": _Arithmetic(powers.power, integers.power),
    "real": _General(lambda _, x: x),
    "reduce-precision": _General(_reduce_precision),
    "remainder": _Arithmetic(exact.remainder, integers.remainder, origin=Origin.EXACT),
    "round-nearest-afz": _Arithmetic(_intrinsic("round"), origin=Origin.EXACT),
    "round-nearest-even": _Arithmetic(_intrinsic("roundeven"), origin=Origin.EXACT),
    "rsqrt": _Arithmetic(powers.rsqrt),
    "select": _General(_select),
    "shift-left": _Arithmetic(None, integers.shift_left, takes_width=True),
    "shift-right-arithmetic": _Arithmetic(None, integers.shift_right_arithmetic, takes_width=True),
    "shift-right-logical": _Arithmetic(None, integers.shift_right_logical, takes_width=True),
    "sign": _Arithmetic(exact.sign, integers.sign, origin=Origin.EXACT),
    "sine": _Arithmetic(trigonometry.sin),
    "sinh": _Arithmetic(exponentials.sinh),
    "sqrt": _Arithmetic(floats.sqrt),
    "subtract": _Arithmetic(operator.sub, operator.sub, origin=Origin.ARITHMETIC),
    "tan": _Arithmetic(trigonometry.tan),
    "tanh": _Arithmetic(exponentials.tanh),
    "xor": _Arithmetic(None, operator.xor, operator.xor),
}
