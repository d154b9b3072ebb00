"""Recognises a comparator that is an order on keys, which a sort can use without comparing pairs."""

from typing import NamedTuple

from emitters.hlo.equality import operation_summary
from emitters.hlo.module import Computation, Instruction
from emitters.kernel.nested import is_inlined


class KeyOrder(NamedTuple):
    key: Instruction
    """A function of the comparator's even parameters."""
    descending: bool
    total_order: bool


def key_order(comparator: Computation) -> KeyOrder | None:
    """The order of a comparator that is `f(a) < f(b)` or `f(a) > f(b)`."""
    (result,) = comparator.root.operands
    if result.opcode != "compare" or result.attributes["direction"] not in ("LT", "GT") or not is_inlined(comparator):
        return None
    for swapped, (left, right) in enumerate((result.operands, result.operands[::-1])):
        if _mirrors(left, right):
            return KeyOrder(left, (result.attributes["direction"] == "GT") != swapped, result.attributes["total_order"])
    return None


def _mirrors(left: Instruction, right: Instruction) -> bool:
    pending, seen = [(left, right)], set()
    while pending:
        pair = left, right = pending.pop()
        if left.opcode == right.opcode == "parameter":
            if left.attributes["number"] % 2 or right.attributes["number"] != left.attributes["number"] + 1:
                return False
        elif operation_summary(left) != operation_summary(right):
            return False
        elif pair not in seen:
            seen.add(pair)
            pending += zip(left.operands, right.operands)
    return True
