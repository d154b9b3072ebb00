"""The shape rules of the elementwise operations, conversions among them."""

from emitters.hlo.module import Instruction
from emitters.hlo.rules.checks import arrays, as_array, declared, expect, require, same_dims, scalars, signature
from emitters.hlo.shapes import COMPLEX_OF, PRED, ArrayShape, ElementType, Kind, component_type
from hlokiln.errors import UnsupportedModule


def uniform(instruction: Instruction) -> ArrayShape:
    """The rule of an operation whose operands and result all have the same shape."""
    first, *others = arrays(instruction)
    for other in others:
        agree = other.element is first.element and other.dims == first.dims
        require(agree, "the operands must have the same shape, not {} and {}", first, other)
    return first


def real_valued(instruction: Instruction) -> ArrayShape:
    """The rule of an operation such as `abs`, whose result is real even if its operand is complex."""
    operand = uniform(instruction)
    return ArrayShape(component_type(operand.element), operand.dims)


def predicate(instruction: Instruction) -> ArrayShape:
    """The rule of an operation such as `compare`, which gives a `pred` for each element."""
    return ArrayShape(PRED, uniform(instruction).dims)


def complex_(instruction: Instruction) -> ArrayShape:
    part = uniform(instruction)
    require(part.element in COMPLEX_OF, "the real and imaginary parts must be f32 or f64, not {}", part.element)
    return ArrayShape(COMPLEX_OF[part.element], part.dims)


def _like_or_scalar(shape: ArrayShape, element: ElementType, dims: tuple[int, ...], what: str) -> None:
    """Check an operand that must either have `dims` or be a scalar."""
    expect(shape, ArrayShape(element, dims if shape.dims else ()), what)


def select(instruction: Instruction) -> ArrayShape:
    condition, on_true, on_false = arrays(instruction)
    _like_or_scalar(condition, PRED, on_true.dims, "the condition")
    expect(on_false, on_true, "the third operand")
    return on_true


def clamp(instruction: Instruction) -> ArrayShape:
    low, operand, high = arrays(instruction)
    _like_or_scalar(low, operand.element, operand.dims, "the lower bound")
    _like_or_scalar(high, operand.element, operand.dims, "the upper bound")
    return operand


def convert(instruction: Instruction) -> ArrayShape:
    return ArrayShape(declared(instruction).element, uniform(instruction).dims)


def stochastic_convert(instruction: Instruction) -> ArrayShape:
    operand, random = arrays(instruction)
    element = declared(instruction).element
    require(operand.element.is_float, "the operand must be floating-point, not {}", operand.element)
    fits = random.element.kind is Kind.UNSIGNED and random.element.bits == operand.element.bits
    require(fits, "the random bits must be u{}, not {}", operand.element.bits, random.element)
    if element.kind is not Kind.SIGNED:
        raise UnsupportedModule(f"stochastic rounding is supported to signed integers, not to {element}")
    return ArrayShape(element, same_dims([operand, random], "the operands"))


def bitcast_convert(instruction: Instruction) -> ArrayShape:
    """A narrower result gains a last dimension for the pieces of each element, and a wider result consumes one."""
    operand = uniform(instruction)
    old, new = operand.element, declared(instruction).element
    divides = max(old.bits, new.bits) % min(old.bits, new.bits) == 0
    require(divides and (old is PRED) == (new is PRED), "the bits of {} cannot be read as {}", old, new)
    if old.bits == new.bits:
        return ArrayShape(new, operand.dims)
    if old.bits > new.bits:
        return ArrayShape(new, (*operand.dims, old.bits // new.bits))
    pieces = new.bits // old.bits
    message = "the last dimension of {} must have size {}, the number of its elements that make one {}"
    require(operand.dims[-1:] == (pieces,), message, operand, pieces, new)
    return ArrayShape(new, operand.dims[:-1])


def reduce_precision(instruction: Instruction) -> ArrayShape:
    require(1 <= instruction.attributes["exponent_bits"] < 1 << 31, "exponent_bits must be in [1, 2^31)")
    require(0 <= instruction.attributes["mantissa_bits"] < 1 << 31, "mantissa_bits must be in [0, 2^31)")
    return uniform(instruction)


def map_(instruction: Instruction) -> ArrayShape:
    operands = arrays(instruction)
    result = as_array(signature(instruction.calls[0], scalars(operands)), "the computation's result")
    require(not result.dims, "the computation must return a scalar, not {}", result)
    return ArrayShape(result.element, same_dims(operands, "the operands"))
