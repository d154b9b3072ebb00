"""Folds integer arithmetic on constants, and the identities that known integers and preds make possible.

This is for the index arithmetic that frameworks generate. Floats are only ever moved here and never computed, so each
float operation is defined in one place, by its emitter. Large constants are left alone.
"""

import operator
from collections.abc import Callable

import numpy as np

from emitters.hlo.builder import HloArray, constant, full, operands_of, operation
from emitters.hlo.module import Instruction
from emitters.hlo.reducers import identity
from emitters.hlo.shapes import F32, F64, PRED, ElementType, Kind
from emitters.passes.rewrite import Replacement, Rule, Rules

_LARGEST_FOLDED = 64
"""The most elements of a constant that is made by rearranging other constants."""
_LARGEST_EXACT_FLOAT = 1 << 24

COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    "EQ": operator.eq,
    "NE": operator.ne,
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
}
_ARITHMETIC: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "and": operator.and_,
    "maximum": max,
    "minimum": min,
    "multiply": operator.mul,
    "negate": operator.neg,
    "not": operator.invert,
    "or": operator.or_,
    "sign": lambda x: (x > 0) - (x < 0),
    "subtract": operator.sub,
    "xor": operator.xor,
}


def integer_of(value: Instruction) -> int | None:
    """Return the integer or pred in a scalar constant, or in a broadcast of one. Return None for anything else.

    A constant that is marked `stored` counts as unknown, since the mark is there to keep it out of the code.
    """
    source = value.operands[0] if value.opcode == "broadcast" else value
    if source.opcode != "constant" or source.array.dims or source.array.element.is_float:
        return None
    return None if "stored" in source.attributes else int(source.attributes["literal"])


def integers_of(value: Instruction) -> list[int] | None:
    """Return all the elements of a small integer constant, in row-major order. Return None for anything else."""
    literal = _literal(value)
    return None if literal is None else [int(element) for element in literal.flat]


def type_range(element: ElementType) -> tuple[int, int]:
    """Return the least and the greatest value of an integer type or of pred."""
    if element is PRED:
        return 0, 1
    least = -(1 << (element.bits - 1)) if element.kind is Kind.SIGNED else 0
    return least, least + (1 << element.bits) - 1


def _wrapped(number: int, element: ElementType) -> int:
    least, greatest = type_range(element)
    return (number - least) % (greatest - least + 1) + least


def _literal(value: Instruction) -> np.ndarray | None:
    source = value.operands[0] if value.opcode == "broadcast" and not value.operands[0].array.dims else value
    if source.opcode != "constant" or "stored" in source.attributes or value.array.size > _LARGEST_FOLDED:
        return None
    return np.broadcast_to(source.attributes["literal"], value.array.dims)


def _arithmetic(instruction: Instruction) -> Replacement:
    shape = instruction.array
    is_logical = shape.element is PRED and instruction.opcode in ("and", "not", "or", "xor")
    if not (shape.element.is_integer or is_logical) or None in (numbers := list(map(integer_of, instruction.operands))):
        return None
    return full(shape.element, shape.dims, _wrapped(_ARITHMETIC[instruction.opcode](*numbers), shape.element))


def _compare(instruction: Instruction) -> Replacement:
    left, right = map(integer_of, instruction.operands)
    if left is None or right is None:
        return None
    return full(PRED, instruction.array.dims, COMPARISONS[instruction.attributes["direction"]](left, right))


def _convert(instruction: Instruction) -> Replacement:
    shape, number = instruction.array, integer_of(instruction.operands[0])
    if number is not None and shape.element.is_integer:
        return full(shape.element, shape.dims, _wrapped(number, shape.element))
    if number is not None and shape.element in (F32, F64) and abs(number) <= _LARGEST_EXACT_FLOAT:
        return full(shape.element, shape.dims, number)
    return None


def _identity(instruction: Instruction) -> Replacement:
    """Drop an operation with its identity, such as `x + 0`, and one whose constant decides it, such as `x & 0`."""
    opcode, element = instruction.opcode, instruction.array.element
    if element.is_float:
        return None
    absorbing = {"and": 0, "multiply": 0, "or": identity("and", element)}.get(opcode)
    for known, other in (instruction.operands, instruction.operands[::-1]):
        if (number := integer_of(known)) is not None:
            return other if number == identity(opcode, element) else known if number == absorbing else None
    return None


def _offsets(instruction: Instruction) -> Replacement:
    """Turn `(x + a) + b` into `x + (a + b)`. Integers wrap, so this is exact."""
    (inner, outer), element = instruction.operands, instruction.array.element
    if not element.is_integer or inner.opcode != "add":
        return None
    first, second = integer_of(inner.operands[1]), integer_of(outer)
    if first is None or second is None:
        return None
    return HloArray(inner.operands[0]) + constant(element, _wrapped(first + second, element))


def _select(instruction: Instruction) -> Replacement:
    condition, on_true, on_false = instruction.operands
    chosen = 1 if on_true is on_false else integer_of(condition)
    return None if chosen is None else on_true if chosen else on_false


def _constant_like(instruction: Instruction, literal: np.ndarray) -> HloArray:
    shape = instruction.array
    return operation("constant", shape.element, shape.dims, literal=np.array(literal).reshape(shape.dims))


def _view(instruction: Instruction) -> Replacement:
    """Rearrange a small constant now. A scalar stays as it is, because it is in the code rather than in memory."""
    (source,) = instruction.operands
    if source.opcode != "constant" or not source.array.dims or (literal := _literal(source)) is None:
        return None
    if instruction.opcode == "slice":
        literal = literal[tuple(slice(*bounds) for bounds in instruction.attributes["slice"])]
    return _constant_like(instruction, literal)


def _concatenate(instruction: Instruction) -> Replacement:
    if instruction.array.size > _LARGEST_FOLDED:
        return None
    pieces = [literal for literal in map(_literal, instruction.operands) if literal is not None]
    if len(pieces) < len(instruction.operands):
        return None
    return _constant_like(instruction, np.concatenate(pieces, *instruction.attributes["dimensions"]))


def _dynamic_slice(instruction: Instruction) -> Replacement:
    """Turn a dynamic slice whose starts are known into a plain slice."""
    (source, *starts), dims = operands_of(instruction), instruction.array.dims
    window = []
    for start, size, extent in zip(starts, dims, source.dims):
        if (number := integer_of(start.instruction)) is None:
            return None
        first = min(max(number, 0), extent - size)
        window.append(slice(first, first + size))
    return source[tuple(window)]


def _fold(opcode: str) -> list[Rule]:
    has_identity = opcode in ("add", "and", "multiply", "or", "xor")
    return [_arithmetic, *[_identity] * has_identity, *[_offsets] * (opcode == "add")]


CONSTANTS: Rules = {
    **{opcode: _fold(opcode) for opcode in _ARITHMETIC},
    "compare": [_compare],
    "concatenate": [_concatenate],
    "convert": [_convert],
    "dynamic-slice": [_dynamic_slice],
    "reshape": [_view],
    "select": [_select],
    "slice": [_view],
}
