"""What can be known about a reducer by looking at it, and the scalar constants that go with one."""

import math

from emitters.hlo.builder import Array, computation, elementwise
from emitters.hlo.module import Computation, Instruction
from emitters.hlo.shapes import F32, F64, PRED, ElementType, Kind

_OPERATORS = frozenset({"add", "multiply", "maximum", "minimum", "and", "or", "xor"})


def operator_of(reducer: Computation) -> str | None:
    """The opcode of a reducer that is one commutative, associative operation."""
    results = reducer.root.operands
    return results[0].opcode if len(results) == 1 and is_commutative(reducer) else None


def is_commutative(reducer: Computation) -> bool:
    """Whether each result is one such operation on its own two parameters, as in a complex sum."""
    results = reducer.root.operands
    return all(
        result.opcode in _OPERATORS and set(result.operands) == set(reducer.parameters[number :: len(results)])
        for number, result in enumerate(results)
    )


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
