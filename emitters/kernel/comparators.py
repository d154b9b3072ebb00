"""Recognises a sort's comparator that only compares keys of each element.

Such a comparator is `f(a) < f(b)` or `f(a) > f(b)`, perhaps with further keys to break ties. A schedule can then
compute each key once and order the keys directly, by radix for example, without calling the comparator on pairs.
"""

from typing import NamedTuple

from emitters.hlo.equality import operation_summary
from emitters.hlo.module import Computation, Instruction
from emitters.kernel.nested import is_inlined


class KeyOrder(NamedTuple):
    """The order by one key. `total_order` is the attribute of its `compare`."""

    key: Instruction
    """The key of the left element, as a function of the comparator's even-numbered parameters."""
    descending: bool
    total_order: bool


def key_orders(comparator: Computation) -> list[KeyOrder]:
    """Return the keys that a comparator orders by, most significant first. Return none for any other comparator."""
    orders, (rest,) = [], comparator.root.operands
    while found := _first_key(rest):
        orders.append(found[0])
        rest = found[1]
    last = _key_order(rest)
    return [*orders, last] if last and is_inlined(comparator) else []


def _first_key(result: Instruction) -> tuple[KeyOrder, Instruction] | None:
    """Return the order of f, and `rest`, if `result` is `f(a) < f(b) or (f(a) == f(b) and rest)`."""
    for decides, ties in _either_way(result, "or"):
        for equal, rest in _either_way(ties, "and"):
            if (order := _key_order(decides)) and equal.opcode == "compare":
                is_equality = equal.attributes == {**decides.attributes, "direction": "EQ"}
                if is_equality and set(equal.operands) == set(decides.operands):
                    return order, rest
    return None


def _either_way(instruction: Instruction, opcode: str) -> list[tuple[Instruction, ...]]:
    """Return the operands of an instruction in both orders, if it has that `opcode`."""
    return [instruction.operands, instruction.operands[::-1]] if instruction.opcode == opcode else []


def _key_order(result: Instruction) -> KeyOrder | None:
    """Return the order of f, if `result` is `f(a) < f(b)` or `f(a) > f(b)`."""
    for swapped, (left, right) in enumerate(_either_way(result, "compare")):
        if result.attributes["direction"] in ("LT", "GT") and _mirrors(left, right):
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
