"""Finds the narrow array from which a product's operand is widened or dequantised, so that it can be stored instead.

Such an operand is a chain of elementwise operations and rearrangements. It starts from one full-sized array, and its
other inputs, the scales and zero points, are repeated. The rearrangements can be moved to the start of the chain, which
leaves a narrow array in the operand's own shape, and a function that widens it element by element.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from emitters.hlo.builder import HloArray, elementwise, iota, operands_of, operation
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import ELEMENT_TYPES, S32, ElementType
from emitters.passes.constants import type_range
from emitters.passes.ranges import Range, range_of

View: TypeAlias = Callable[[HloArray], HloArray]

NIBBLES = 8
"""The number of 4-bit integers in a word."""
_REARRANGEMENTS = ("copy", "reshape", "transpose")
_ARITHMETIC = ("add", "convert", "divide", "fma", "multiply", "negate", "subtract")
_SMALL_INTEGERS = [ELEMENT_TYPES[name] for name in ("u4", "s4", "s8", "u8")]


class NarrowForm(NamedTuple):
    """An operand as `widen(array)`."""

    array: HloArray
    element: ElementType
    """The narrowest type that holds every element of the array."""
    widen: Callable[[HloArray, View], HloArray]
    """Takes the array in any type that holds its elements, and a function that may rebuild each repeated input."""


def narrow_form(operand: HloArray) -> NarrowForm:
    """Return the narrowest form of `operand`. Of equally narrow ones, it is the one that leaves the least work."""
    value, steps = operand.instruction, list[Instruction]()
    start, best_steps = value, steps
    while (source := varying_operand(value)) is not None:
        value, steps = source, [value, *steps]
        if _narrowest_type(value).bits < _narrowest_type(start).bits:
            start, best_steps = value, steps

    def in_operand_shape(array: HloArray, later_steps: list[Instruction]) -> HloArray:
        for step in later_steps:
            if step.opcode in _REARRANGEMENTS:
                array = operation(step.opcode, array.element, step.array.dims, array, **step.attributes)
        return array

    def widen(array: HloArray, rebuilt: View) -> HloArray:
        for number, (source, step) in enumerate(itertools.pairwise([start, *best_steps])):
            if step.opcode == "convert":
                array = array.convert(step.array.element)
            elif step.opcode in _ARITHMETIC:
                inputs = [rebuilt(in_operand_shape(x, best_steps[number:])) for x in operands_of(step)]
                inputs[step.operands.index(source)] = array.convert(source.array.element)
                array = operation(step.opcode, step.array.element, operand.dims, *inputs, **step.attributes)
        return array.convert(operand.element)

    return NarrowForm(in_operand_shape(HloArray(start), best_steps), _narrowest_type(start), widen)


def varying_operand(value: Instruction) -> Instruction | None:
    """Return the one operand of a step of the chain that is not repeated, or None if `value` is no such step."""
    if value.opcode not in _REARRANGEMENTS and value.opcode not in _ARITHMETIC:
        return None
    varying = [operand for operand in value.operands if not is_repeated(operand)]
    return varying[0] if len(varying) == 1 else None


def is_repeated(value: Instruction) -> bool:
    """Return whether `value` is made of broadcasts alone, so that storing it would take more room than its sources."""
    pending, seen = [value], {value}
    while pending:
        value = pending.pop()
        if value.opcode == "broadcast" and value.operands[0].array.size < value.array.size:
            continue
        if value.opcode not in (*_REARRANGEMENTS, *_ARITHMETIC, "broadcast"):
            return False
        pending += [operand for operand in value.operands if operand not in seen]
        seen.update(value.operands)
    return True


def _narrowest_type(value: Instruction) -> ElementType:
    element = value.array.element
    if element.is_integer:
        found = range_of(value)
        for small in _SMALL_INTEGERS:
            whole = Range(*type_range(small))
            if small.bits < element.bits and whole.low <= found.low and found.high <= whole.high:
                return small
    return element


def in_words(array: HloArray, axis: int) -> HloArray:
    """Return 4-bit integers with each `NIBBLES` neighbours along `axis` in one s32, the first in its lowest bits."""
    dims = (*array.dims[:axis], array.dims[axis] // NIBBLES, NIBBLES, *array.dims[axis + 1 :])
    nibbles = array.convert(S32).reshape(dims) & 15
    words = (nibbles << iota(S32, dims, axis + 1) * 4).reduce("or", 0, [axis + 1])
    return words.reshape((*dims[: axis + 1], *dims[axis + 2 :]))


def from_words(words: HloArray, axis: int, is_signed: bool) -> HloArray:
    """Undo `in_words`, and give the integers as s32."""
    dims = (*words.dims[: axis + 1], NIBBLES, *words.dims[axis + 1 :])
    repeated = words.broadcast(dims, [at for at in range(len(dims)) if at != axis + 1])
    # These are a view of an iota, which is never stored, so each becomes a constant where the nibbles are unrolled.
    shifts = iota(S32, [4 * NIBBLES])[::4]
    if is_signed:
        nibbles = elementwise("shift-right-arithmetic", repeated << shifts.reverse(0).broadcast(dims, [axis + 1]), 28)
    else:
        nibbles = repeated >> shifts.broadcast(dims, [axis + 1]) & 15
    return nibbles.reshape((*dims[:axis], dims[axis] * NIBBLES, *dims[axis + 2 :]))
