"""Skips the filling of a *stack*: an array of a loop's state of which each turn writes one row, as a scan's output.

A differentiated scan has a stack for each value that its backward pass needs, and JAX starts them all as zeros.
"""

from collections import Counter

from emitters.hlo.module import Instruction
from emitters.passes.constants import integer_of, type_range
from emitters.passes.loops.counters import step_of, trip_count
from emitters.passes.rewrite import Replacement


def skip_filling_stacks(loop: Instruction) -> Replacement:
    """Start from an `unwritten` array wherever a loop overwrites every row of its state and never reads one."""
    if not (turns := trip_count(loop)):
        return None
    condition, body = loop.calls
    uses = Counter(operand for each in loop.calls for user in each.instructions() for operand in user.operands)

    def is_overwritten(number: int) -> bool:
        old, new = body.parameters[number], body.root.operands[number]
        if new.opcode != "dynamic-update-slice" or new.operands[0] is not old:
            return False
        if (uses[old], uses[new], uses[condition.parameters[number]]) != (1, 1, 0):
            return False
        _, row, position, *_ = new.operands
        has_a_row_for_each_turn = old.array.dims[0] == turns and row.array.dims == (1, *old.array.dims[1:])
        return has_a_row_for_each_turn and _progression(loop, position, turns) in ((0, 1), (turns - 1, -1))

    operands = tuple(
        Instruction("unwritten", value.shape) if value.opcode != "unwritten" and is_overwritten(number) else value
        for number, value in enumerate(loop.operands)
    )
    return (
        None if operands == loop.operands else Instruction("while", loop.shape, operands, loop.attributes, loop.calls)
    )


def _progression(loop: Instruction, value: Instruction, turns: int) -> tuple[int, int] | None:
    """Return an integer's value in the first turn and its step, if it is a counter plus or minus constants."""
    if (number := integer_of(value)) is not None:
        return number, 0
    if not value.array.element.is_integer:
        return None
    if value.opcode == "parameter":
        first, step = integer_of(loop.operands[value.attributes["number"]]), step_of(loop, value.attributes["number"])
    elif value.opcode in ("add", "subtract") and any(integer_of(operand) is not None for operand in value.operands):
        left, right = (_progression(loop, operand, turns) for operand in value.operands)
        sign = 1 if value.opcode == "add" else -1
        first, step = (left[0] + sign * right[0], left[1] + sign * right[1]) if left and right else (None, None)
    else:
        return None
    if first is None or step is None:
        return None
    least, greatest = type_range(value.array.element)
    return (first, step) if all(least <= each <= greatest for each in (first, first + step * (turns - 1))) else None
