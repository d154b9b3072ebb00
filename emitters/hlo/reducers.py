"""Recognises and builds simple reducers, and knows their algebra: identities, and initial values that may repeat.

A reduction can be split among lanes or threads only if each part has a value to start from. That is the operator's
identity, or the initial value itself where applying it many times does no harm. The reducers here are those of flat
HLO, whose root is always a tuple.
"""

import math

from emitters.hlo.builder import HloArray, computation, elementwise, parameter
from emitters.hlo.module import Computation, Instruction
from emitters.hlo.shapes import F32, F64, PRED, ElementType, Kind

_OPERATORS = frozenset({"add", "multiply", "maximum", "minimum", "and", "or", "xor"})


def operator_of(reducer: Computation) -> str | None:
    """Return the opcode of a reducer that is a single commutative, associative operation, or else None."""
    result, *others = reducer.root.operands
    is_plain = not others and result.opcode in _OPERATORS and set(result.operands) == set(reducer.parameters)
    return result.opcode if is_plain else None


def outcomes_in_order(reducer: Computation, number: int) -> dict[Instruction, bool]:
    """Return the outcome of each comparison of the operands numbered `number`, if the left one is the smaller.

    Those operands are positions, as in an argmax. They stay in order only if the reducer passes one of the two on, so
    for any other reducer nothing is known.
    """
    sides = reducer.parameters[number :: len(reducer.parameters) // 2]
    result = reducer.root.operands[number]
    if result.opcode != "select" or not set(result.operands[1:]) <= set(sides):
        return {}
    return {
        each: each.attributes["direction"] in (("LT", "LE", "NE") if each.operands == sides else ("GT", "GE", "NE"))
        for each in reducer.instructions()
        if each.opcode == "compare" and set(each.operands) == set(sides)
    }


def mirrored(reducer: Computation) -> Computation:
    """Return `reducer` with its two sides exchanged, so that it computes `reducer(b, a)` from `(a, b)`."""
    half = len(reducer.parameters) // 2
    parameters = tuple(parameter(number, each.shape) for number, each in enumerate(reducer.parameters))
    new = dict(zip(reducer.parameters, parameters[half:] + parameters[:half]))
    for old in reducer.instructions()[len(parameters) :]:
        operands = tuple(new[operand] for operand in old.operands)
        new[old] = Instruction(old.opcode, old.shape, operands, old.attributes, old.calls)
    return Computation(parameters, new[reducer.root])


def reducer_of(opcode: str, element: ElementType) -> Computation:
    """Return the reducer that applies the binary `opcode` to two scalars."""
    return computation(lambda a, b: [elementwise(opcode, a, b)], [element] * 2)


def identity(opcode: str | None, element: ElementType) -> float | None:
    """Return the identity of `opcode` on `element`, or None for a type that may lack it.

    The floats of 8 bits or fewer get None, because some have no infinity or no negative zero. The identity of a float
    sum is -0.0, since adding +0.0 would turn a negative zero positive.
    """
    if opcode is None or (element.is_float and element not in (F32, F64) and element.bits != 16):
        return None
    if element is PRED:
        return opcode in ("and", "minimum", "multiply")
    if element.is_float:
        return {"add": -0.0, "multiply": 1.0, "maximum": -math.inf, "minimum": math.inf}[opcode]
    least = -(1 << (element.bits - 1)) if element.kind is Kind.SIGNED else 0
    greatest = least + (1 << element.bits) - 1
    all_ones = least | greatest
    return {"multiply": 1, "maximum": least, "minimum": greatest, "and": all_ones}.get(opcode, 0)


def is_repeatable(opcode: str | None, initial: Instruction) -> bool:
    """Return whether combining with `initial` many times gives the same as combining with it once."""
    if opcode in ("maximum", "minimum", "and", "or"):
        return True
    neutral = 1 if opcode == "multiply" else 0
    return opcode is not None and scalar_of(initial) == neutral


def scalar_of(value: Instruction | HloArray) -> float | None:
    """Return the number in a scalar constant or in a broadcast of one. Return None for anything else."""
    source = value.instruction if isinstance(value, HloArray) else value
    if source.opcode == "broadcast":
        source = source.operands[0]
    if source.opcode != "constant" or source.array.dims:
        return None
    literal = source.attributes["literal"]
    return float(literal) if source.array.element.is_float else int(literal)
