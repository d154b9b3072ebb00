"""Arithmetic and elementary functions, element by element."""

import functools
import math
from collections.abc import Callable
from typing import Any

from torch._inductor import inductor_prims

from emitters.aten.elements import Value, cast
from emitters.aten.table import Call, Function, aten, lowers, prims
from emitters.hlo.builder import HloArray, elementwise, make_complex, unsigned_type, where
from emitters.hlo.shapes import PRED, ElementType, Kind


def pointwise(*operators: Any) -> Callable[[Function], Function]:
    """Enter a rule that takes no `Call`, and whose tensors are first converted to the type of the computation."""

    def enter(function: Function) -> Function:
        def lower(call: Call, *args: Any, **kwargs: Any) -> Any:
            return function(*(promoted(call, x) if isinstance(x, HloArray) else x for x in args), **kwargs)

        lowers(*operators)(lower)
        return function

    return enter


def promoted(call: Call, x: Value) -> HloArray:
    """Convert an operand to the type of the computation. Only a scalar is spared rounding to the result's type."""
    return cast(cast(x, call.element) if isinstance(x, HloArray) and x.rank else x, call.opmath)


def direct(opcode: str) -> Callable[..., HloArray]:
    """Return the rule for an operator that is one HLO operation."""
    return lambda call, *operands: elementwise(opcode, *(promoted(call, x) for x in operands))


_NAMED_AS_IN_HLO = "acos acosh asin asinh atan atan2 atanh cosh erf exp2 log log10 log2 maximum minimum rsqrt sinh sqrt"
_OPCODES = {
    **{name: name for name in [*_NAMED_AS_IN_HLO.split(), "tan", "tanh"]},
    "cos": "cosine",
    "sin": "sine",
    "exp": "exponential",
    "expm1": "exponential-minus-one",
    "log1p": "log-plus-one",
    "mul": "multiply",
    "neg": "negate",
    "_neg_view": "negate",
    "sigmoid": "logistic",
    "clamp_min": "maximum",
    "clamp_max": "minimum",
    "bitwise_left_shift": "shift-left",
    "__lshift__": "shift-left",
    **{f"bitwise_{name}": name for name in ("and", "not", "or", "xor")},
}
for _name, _opcode in _OPCODES.items():
    lowers(getattr(aten, _name))(direct(_opcode))


def _rounding(opcode: str) -> Callable[[HloArray], HloArray]:
    return lambda x: elementwise(opcode, x) if x.element.is_float else x


floor, ceil = pointwise(aten.floor)(_rounding("floor")), pointwise(aten.ceil)(_rounding("ceil"))
pointwise(aten.round.default)(_rounding("round-nearest-even"))


@pointwise(aten.round.decimals)
def round_decimals(x: HloArray, *, decimals: int) -> HloArray:
    scale = 10.0 ** abs(decimals)
    rounded = elementwise("round-nearest-even", x / scale if decimals < 0 else x * scale)
    return rounded * scale if decimals < 0 else rounded / scale


@pointwise(aten.trunc)
def trunc(x: HloArray) -> HloArray:
    return where(x < 0, ceil(x), floor(x)) if x.element.is_float else x


def scaled(x: HloArray, factor: Value) -> HloArray:
    return x if factor == 1 else x * cast(factor, x.element)


@lowers(aten.add)
def add(call: Call, x: Value, y: Value, alpha: Value = 1) -> HloArray:
    return promoted(call, x) + scaled(promoted(call, y), alpha)


@lowers(aten.sub)
def sub(call: Call, x: Value, y: Value, alpha: Value = 1) -> HloArray:
    return promoted(call, x) - scaled(promoted(call, y), alpha)


@lowers(aten.div, aten.true_divide)
def div(call: Call, x: Value, y: Value, *, rounding_mode: str | None = None) -> HloArray:
    a, b = promoted(call, x), _divisor(call, x, y)
    if rounding_mode != "floor":
        return trunc(a / b) if rounding_mode else a / b
    rest = a % b
    is_below = _has_other_sign(rest, b).convert(a.element)
    if a.element.is_integer:
        return a / b - is_below
    # Dividing first could round up to a whole number, so the remainder is taken off as in Python.
    quotient = elementwise("round-nearest-even", (a - rest) / b - is_below)
    return where(b.eq(0), a / b, where(quotient.eq(0), copysign(quotient, a / b), quotient))


@lowers(aten.fmod)
def fmod(call: Call, x: Value, y: Value) -> HloArray:
    return promoted(call, x) % _divisor(call, x, y)


@lowers(aten.remainder)
def remainder(call: Call, x: Value, y: Value) -> HloArray:
    divisor = _divisor(call, x, y)
    rest = promoted(call, x) % divisor
    return where(_has_other_sign(rest, divisor), rest + divisor, rest)


def _divisor(call: Call, x: Value, y: Value) -> HloArray:
    divisor = promoted(call, y)
    is_empty = isinstance(x, HloArray) and 0 in x.dims
    if divisor.element.is_integer and (isinstance(y, HloArray) or y == 0) and not is_empty:
        call.check(divisor.eq(0), RuntimeError, "ZeroDivisionError")
    return divisor


def _has_other_sign(rest: HloArray, divisor: HloArray) -> HloArray:
    return rest.ne(0) & (rest < 0).ne(divisor < 0)


@lowers(inductor_prims.fma)
def fma(call: Call, x: Value, y: Value, z: Value) -> HloArray:
    """Dynamo rewrites some in-place updates into this operator. The compiler contracts it where that is quick."""
    return promoted(call, x) * promoted(call, y) + promoted(call, z)


@pointwise(aten.addcmul)
def addcmul(x: HloArray, y: HloArray, z: HloArray, *, value: Value = 1) -> HloArray:
    return x + scaled(y, value) * z


@pointwise(aten.addcdiv)
def addcdiv(x: HloArray, y: HloArray, z: HloArray, *, value: Value = 1) -> HloArray:
    return x + scaled(y, value) / z


@pointwise(aten.lerp)
def lerp(start: HloArray, end: HloArray, weight: Value) -> HloArray:
    """Measure from the nearer end, so that a weight of 0 or 1 gives that end exactly."""
    weight = cast(weight, start.element)
    is_near_start = abs(weight) < 0.5
    return where(is_near_start, start, end) + where(is_near_start, weight, weight - 1) * (end - start)


@pointwise(aten.reciprocal)
def reciprocal(x: HloArray) -> HloArray:
    return 1 / x


_SIMPLE_POWERS: dict[Any, Callable[[HloArray], HloArray]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: functools.partial(elementwise, "sqrt"),
    -0.5: functools.partial(elementwise, "rsqrt"),
    -1: reciprocal,
    -2: lambda x: 1 / (x * x),
}
"""The exponents for which PyTorch itself avoids the general function."""


@lowers(aten.pow)
def power(call: Call, x: Value, exponent: Value) -> HloArray:
    if exponent in _SIMPLE_POWERS:
        return _SIMPLE_POWERS[exponent](promoted(call, x))
    return elementwise("power", promoted(call, x), promoted(call, exponent))


@lowers(aten.bitwise_right_shift, aten.__rshift__)
def right_shift(call: Call, x: Value, y: Value) -> HloArray:
    opcode = "shift-right-arithmetic" if call.element.kind is Kind.SIGNED else "shift-right-logical"
    return elementwise(opcode, promoted(call, x), promoted(call, y))


@lowers(aten.abs)
def absolute(call: Call, x: HloArray) -> HloArray:
    return x if x.element.kind in (Kind.UNSIGNED, Kind.PRED) else abs(x)


@pointwise(aten.sign)
def sign(x: HloArray) -> HloArray:
    return x if x.element is PRED else (x > 0).convert(x.element) - (x < 0).convert(x.element)


def _sign_bit(element: ElementType) -> int:
    return 1 << (element.bits - 1)


@lowers(aten.signbit)
def signbit(call: Call, x: HloArray) -> HloArray:
    return x.bitcast(unsigned_type(x.element.bits)) >= _sign_bit(x.element) if x.element.is_float else x < 0


@pointwise(aten.copysign)
def copysign(x: HloArray, y: Value) -> HloArray:
    bits = unsigned_type(x.element.bits)
    return (abs(x).bitcast(bits) | (cast(y, x.element).bitcast(bits) & _sign_bit(bits))).bitcast(x.element)


@lowers(aten.clamp)
def clamp(call: Call, x: HloArray, low: "Value | None" = None, high: "Value | None" = None) -> HloArray:
    x = promoted(call, x)
    x = x if low is None else elementwise("maximum", x, promoted(call, low))
    return x if high is None else elementwise("minimum", x, promoted(call, high))


@pointwise(aten.fmax)
def fmax(x: HloArray, y: HloArray) -> HloArray:
    return where((x >= y) | y.ne(y), x, y)


@pointwise(aten.fmin)
def fmin(x: HloArray, y: HloArray) -> HloArray:
    return where((x <= y) | y.ne(y), x, y)


@pointwise(aten.hypot)
def hypot(x: HloArray, y: HloArray) -> HloArray:
    return abs(make_complex(x, y))


@lowers(aten.complex)
def complex_(call: Call, real: HloArray, imag: HloArray) -> HloArray:
    return make_complex(real, imag)


@lowers(aten.polar)
def polar(call: Call, size: HloArray, angle: HloArray) -> HloArray:
    return make_complex(size * elementwise("cosine", angle), size * elementwise("sine", angle))


@lowers(aten._conj, aten._conj_physical, aten.conj_physical, prims.conj_physical)
def conj(call: Call, x: HloArray) -> HloArray:
    return x.conj()


@lowers(aten.angle)
def angle(call: Call, x: HloArray) -> HloArray:
    if x.element.is_complex:
        return elementwise("atan2", x.imag, x.real)
    x = promoted(call, x)
    return where(x.ne(x), x, (x < 0).convert(x.element) * math.pi)
