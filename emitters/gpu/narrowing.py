"""Finds the narrow types that an operation's operands were widened from, and undoes the widening.

Dots, convolutions and attention arrive with their operands converted to the type that they are summed in. Tensor cores
take the narrow operands as they are.
"""

from emitters.hlo.builder import HloArray, constant, operation
from emitters.hlo.module import Instruction
from emitters.hlo.reducers import scalar_of
from emitters.hlo.shapes import BF16, F16, ElementType
from emitters.indexing.index_maps import VIEWS

_MOVES = frozenset({*VIEWS, "materialize"})


def before_widening(operand: Instruction) -> ElementType:
    """Return the type that an operand's elements were converted from, or their own if they were not."""
    return _source(operand)[0].element


def fits(operand: Instruction, element: ElementType) -> bool:
    """Return whether f16 or bf16, whichever is the `element`, holds every value that an f32 operand can have."""
    source = before_widening(operand)
    return source is element or (source.bits <= 8 and (element, source.name) != (F16, "f8e8m0fnu"))


def narrow_float_for(*operands: Instruction) -> ElementType | None:
    """Return a 16-bit type that holds all of the f32 `operands` exactly, if there is one."""
    return next((element for element in (BF16, F16) if all(fits(operand, element) for operand in operands)), None)


def narrowed(operand: Instruction, element: ElementType) -> HloArray:
    """Return `operand` converted to `element`, which holds it exactly. The conversion goes underneath its views."""
    source, moves = _source(operand)
    result = source.convert(element)
    for move in reversed(moves):
        filler = [constant(element, 0)] if move.opcode == "pad" else []
        result = operation(move.opcode, element, move.array.dims, result, *filler, **move.attributes)
    return result


def _source(operand: Instruction) -> tuple[HloArray, list[Instruction]]:
    """Return the array that an operand's elements come from, and the views and the paddings with zeros in between."""
    moves = []
    while operand.opcode in _MOVES or (operand.opcode == "pad" and scalar_of(operand.operands[1]) == 0):
        moves.append(operand)
        operand = operand.operands[0]
    return HloArray(operand.operands[0] if operand.opcode == "convert" else operand), moves
