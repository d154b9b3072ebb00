"""Recognises a sort's comparator that only compares a key of each element.

Such a comparator is `f(a) < f(b)` or `f(a) > f(b)`. A schedule can then compute each key once and order the keys
directly, by radix for example, without calling the comparator on pairs.
"""

from typing import NamedTuple

from emitters.hlo.equality import operation_summary
from emitters.hlo.module import Computation, Instruction
from emitters.kernel.nested import is_inlined


class KeyOrder(NamedTuple):
    """The order that a comparator defines. `total_order` is the attribute of its `compare`."""

    key: Instruction
    """The key of the left element, as a function of the comparator's even-numbered parameters."""
    descending: bool
    total_order: bool


def key_order(comparator: Computation) -> KeyOrder | None:
    """Return the order of a comparator that is `f(a) < f(b)` or `f(a) > f(b)`, and None for any other."""
    (result,) = comparator.root.operands
    if result.opcode != "compare" or result.attributes["direction"] not in ("LT", "GT") or not is_inlined(comparator):
        return None
    for swapped, (left, right) in enumerate((result.operands, result.operands[::-1])):
        if _mirrors(left, right):
            descending = (result.attributes["direction"] == "GT") != swapped
            return KeyOrder(left, descending, result.attributes["total_order"])
    return None


def _mirrors(left: Instruction, right: Instruction) -> bool:
    """Return whether `right` is the same expression as `left`, with parameter 2n + 1 in place of each parameter 2n."""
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
