"""Finds how many turns a loop of the final plan makes, so that the host need not ask the device.

The passes' own `trip_count` must not look through an `opt-barrier`, and the pairing of turns puts one in the counter's
path. No pass follows this one, so here a barrier is just a copy.
"""

from emitters.hlo.module import Instruction
from emitters.passes.constants import integer_of, type_range
from emitters.passes.loops.counters import is_unchanged

_PAST_THE_LIMIT = {"LT": (1, 0), "LE": (1, 1), "GT": (-1, 0), "GE": (-1, -1)}
"""For each test, the sign of the steps that lead to its end, and how far past the limit the first failing value is."""


def trip_count(loop: Instruction) -> int | None:
    """Return the number of turns, if the condition compares a counter with a limit and all are known."""
    condition, body = loop.calls
    test, *effects = condition.root.operands
    if effects or test.opcode != "compare" or test.attributes["direction"] not in _PAST_THE_LIMIT:
        return None
    counter, limit = test.operands
    if counter.opcode != "parameter" or not counter.array.element.is_integer:
        return None
    if limit.opcode == "parameter" and is_unchanged(loop, limit.attributes["number"]):
        limit = loop.operands[limit.attributes["number"]]
    number, (sign, past) = counter.attributes["number"], _PAST_THE_LIMIT[test.attributes["direction"]]
    start, end, (previous, step) = _value(loop.operands[number]), _value(limit), _split(body.root.operands[number])
    if start is None or end is None or previous is not body.parameters[number] or step * sign <= 0:
        return None
    turns = len(range(start, end + past, step)[: 1 << 62])
    low, high = type_range(counter.array.element)
    return turns if turns < 1 << 62 and low <= start + turns * step <= high else None


def _split(value: Instruction) -> tuple[Instruction, int]:
    """Return the value that constants were added to, and their sum."""
    total = 0
    while True:
        if value.opcode == "add" and (term := integer_of(value.operands[1])) is not None:
            value, total = value.operands[0], total + term
        elif value.opcode == "subtract" and (term := integer_of(value.operands[1])) is not None:
            value, total = value.operands[0], total - term
        elif value.opcode == "get-tuple-element" and value.operands[0].opcode == "opt-barrier":
            value = value.operands[0].operands[value.attributes["index"]]
        else:
            return value, total


def _value(value: Instruction) -> int | None:
    """Return the integer that `value` always is, unless that is unknown or the sum wraps around."""
    (base, total), (low, high) = _split(value), type_range(value.array.element)
    known = integer_of(base)
    return known + total if known is not None and low <= known + total <= high else None
