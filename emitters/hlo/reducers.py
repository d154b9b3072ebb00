"""What can be known about a reducer by looking at it, and the scalar constants that go with one."""

import math

from emitters.hlo.builder import Array, computation, elementwise, parameter
from emitters.hlo.module import Computation, Instruction
from emitters.hlo.shapes import F32, F64, PRED, ElementType, Kind

_OPERATORS = frozenset({"add", "multiply", "maximum", "minimum", "and", "or", "xor"})


def operator_of(reducer: Computation) -> str | None:
    """The opcode of a reducer that is one commutative, associative operation."""
    result, *others = reducer.root.operands
    is_plain = not others and result.opcode in _OPERATORS and set(result.operands) == set(reducer.parameters)
    return result.opcode if is_plain else None


def mirrored(reducer: Computation) -> Computation:
    """`reducer` with its two sides exchanged."""
    half = len(reducer.parameters) // 2
    parameters = tuple(parameter(number, each.shape) for number, each in enumerate(reducer.parameters))
    new = dict(zip(reducer.parameters, parameters[half:] + parameters[:half]))
    for old in reducer.instructions()[len(parameters) :]:
        operands = tuple(new[operand] for operand in old.operands)
        new[old] = Instruction(old.opcode, old.shape, operands, old.attributes, old.calls)
    return Computation(parameters, new[reducer.root])


def reducer_of(opcode: str, element: ElementType) -> Computation:
    return computation(lambda a, b: [elementwise(opcode, a, b)], [element] * 2)


def identity(opcode: str | None, element: ElementType) -> float | None:
    """The value that `opcode` leaves every other alone with, if the type is sure to have one."""
    if opcode is None or (element.is_float and element not in (F32, F64) and element.bits != 16):
        return None
    if element is PRED:
        return opcode in ("and", "minimum", "multiply")
    if element.is_float:
        return {"add": -0.0, "multiply": 1.0, "maximum": -math.inf, "minimum": math.inf}[opcode]
    least = -(1 << (element.bits - 1)) if element.kind is Kind.SIGNED else 0
    greatest = least + (1 << element.bits) - 1
    return {"multiply": 1, "maximum": least, "minimum": greatest, "and": least | greatest}.get(opcode, 0)


def is_repeatable(opcode: str | None, initial: Instruction) -> bool:
    """Whether applying `initial` many times is the same as applying it once."""
    if opcode in ("maximum", "minimum", "and", "or"):
        return True
    return opcode is not None and scalar_of(initial) == (opcode == "multiply")


def scalar_of(value: Instruction | Array) -> float | None:
    """The number that fills a constant, if one does."""
    source = value.instruction if isinstance(value, Array) else value
    if source.opcode == "broadcast":
        source = source.operands[0]
    if source.opcode != "constant" or source.array.dims:
        return None
    literal = source.attributes["literal"]
    return float(literal) if source.array.element.is_float else int(literal)
