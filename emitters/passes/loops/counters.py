"""Recognises a loop's counter, and from it the number of turns."""

from typing import NamedTuple, Self

from emitters.hlo.module import Instruction
from emitters.indexing.sizes import ceil_div
from emitters.passes.constants import integer_of, type_range


def is_unchanged(loop: Instruction, number: int) -> bool:
    """Return whether a loop's body passes one array of its state straight through."""
    body = loop.calls[1]
    return body.root.operands[number] is body.parameters[number]


def step_of(loop: Instruction, number: int) -> int | None:
    """Return the constant that each turn adds to one integer of a loop's state, or None if it does anything else."""
    body = loop.calls[1]
    successor = body.root.operands[number]
    if successor.opcode != "add" or not successor.array.element.is_integer:
        return None
    return integer_of(successor.operands[1]) if successor.operands[0] is body.parameters[number] else None


class Counter(NamedTuple):
    """An integer of a loop's state that grows by `step` in each turn. The loop runs only while it is below `limit`."""

    number: int
    step: int
    limit: Instruction
    """A constant, or one of the loop's operands."""

    @classmethod
    def of(cls, loop: Instruction) -> Self | None:
        """Return the loop's counter, if its whole condition is the test of one."""
        test, *effects = loop.calls[0].root.operands
        if effects or test.opcode != "compare" or test.attributes["direction"] != "LT":
            return None
        counted, limit = test.operands
        if counted.opcode != "parameter" or (step := step_of(loop, counted.attributes["number"]) or 0) <= 0:
            return None
        if limit.opcode == "parameter" and is_unchanged(loop, limit.attributes["number"]):
            return cls(counted.attributes["number"], step, loop.operands[limit.attributes["number"]])
        return cls(counted.attributes["number"], step, limit) if limit.opcode == "constant" else None


def trip_count(loop: Instruction) -> int | None:
    """Return how many turns a loop makes, or None if that is not known until it runs."""
    if not (counter := Counter.of(loop)):
        return None
    first = loop.operands[counter.number]
    start, limit = integer_of(first), integer_of(counter.limit)
    if start is None or limit is None or limit - 1 + counter.step > type_range(first.array.element)[1]:
        return None
    return max(0, ceil_div(limit - start, counter.step))
