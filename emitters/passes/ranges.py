"""Finds the range of every integer, and removes the comparisons and clamps that those ranges decide.

Frameworks guard each index: they wrap it if it is negative, test whether it is in bounds, and correct a remainder's
sign. Most indices come from a loop's counter, an iota or a constant, and then the guards cost more than the access.

This is one forward walk with interval arithmetic. A result that might overflow gets the whole range of its type.
Generated code still clamps every index that comes from data, so its safety does not depend on this pass.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from emitters.hlo.builder import full
from emitters.hlo.module import Computation, Instruction, post_order
from emitters.hlo.shapes import PRED, ArrayShape, Kind
from emitters.indexing.index_maps import DYNAMIC_VIEWS, VIEWS
from emitters.passes.constants import COMPARISONS, type_range
from emitters.passes.loops.counters import Counter, is_unchanged, step_of, trip_count
from emitters.passes.substitution import with_operands


class Range(NamedTuple):
    """The least and the greatest value that any element may have."""

    low: int
    high: int


_EITHER = Range(0, 1)


def narrow_ranges(computation: Computation, given: Sequence[Range | None] = ()) -> Computation:
    """Return `computation` without the guards that are decided. `given` holds the ranges of its parameters."""
    ranges = {parameter: known for parameter, known in zip(computation.parameters, given) if known}
    new: dict[Instruction, Instruction] = {}
    for old in computation.instructions():
        value = with_operands(old, new, _narrowed_calls(old, ranges))
        shape = old.shape
        if isinstance(shape, ArrayShape) and shape.size and old not in ranges:
            operands = [ranges.get(operand) for operand in old.operands]
            if (chosen := _chosen_operand(old, operands)) is not None:
                value, found = value.operands[chosen], operands[chosen]
            else:
                found = _range(old, operands)
                if found and found.low == found.high and old.opcode in _RULES and old.opcode != "constant":
                    value = full(shape.element, shape.dims, found.low).instruction
            if found:
                ranges[old] = found
        if value is not old:
            new[old] = value
    return Computation(computation.parameters, new[computation.root]) if computation.root in new else computation


def range_of(value: Instruction) -> Range:
    """Return the range of one integer array, from the operations that compute it."""

    def sources(node: Instruction) -> Sequence[Instruction]:
        return node.operands if node.opcode in _RULES or node.opcode in VIEWS else ()

    ranges: dict[Instruction, Range | None] = {}
    for node in post_order([value], sources):
        ranges[node] = _range(node, [ranges.get(operand) for operand in node.operands]) if node.array.size else None
    return ranges[value] or Range(*type_range(value.array.element))


def _narrowed_calls(instruction: Instruction, ranges: dict[Instruction, Range]) -> tuple[Computation, ...] | None:
    """Narrow the computations of a loop or a conditional, by what is known of the values that it passes them."""
    if instruction.opcode == "conditional":
        given = [ranges.get(operand) for operand in instruction.operands[1:]]
        return tuple(narrow_ranges(branch, given) for branch in instruction.calls)
    if instruction.opcode != "while":
        return None
    (condition, body), operands = instruction.calls, instruction.operands
    given = [ranges.get(value) if is_unchanged(instruction, n) else None for n, value in enumerate(operands)]
    in_body = given.copy()
    if (counter := Counter.of(instruction)) and (start := ranges.get(operands[counter.number])):
        _, greatest = type_range(operands[counter.number].array.element)
        limit = ranges.get(counter.limit) or _range(counter.limit, [])
        if limit and start.low < limit.high <= greatest + 1 - counter.step:
            in_body[counter.number] = Range(start.low, limit.high - 1)
    if turns := trip_count(instruction):
        for n, value in enumerate(operands):
            if (step := step_of(instruction, n)) and (start := ranges.get(value)):
                travel, (least, greatest) = step * (turns - 1), type_range(value.array.element)
                if least <= start.low + travel and start.high + travel <= greatest:
                    in_body[n] = Range(start.low + min(travel, 0), start.high + max(travel, 0))
    return condition, narrow_ranges(body, in_body)


def _chosen_operand(instruction: Instruction, operands: list[Range | None]) -> int | None:
    """Return the position of an operand that the instruction always passes on unchanged, if there is one."""
    opcode, known = instruction.opcode, [each for each in operands if each]
    if opcode == "select":
        return 2 - operands[0].low if operands[0] and operands[0].low == operands[0].high else None
    if len(known) < len(operands):
        return None
    if opcode == "clamp":
        return 1 if known[0].high <= known[1].low and known[1].high <= known[2].low else None
    if opcode == "remainder":
        return 0 if known[0].low >= 0 and known[0].high < known[1].low else None
    if opcode in ("maximum", "minimum"):
        smaller = 0 if known[0].high <= known[1].low else 1 if known[1].high <= known[0].low else None
        return smaller if smaller is None or opcode == "minimum" else 1 - smaller
    return None


def _range(instruction: Instruction, operands: list[Range | None]) -> Range | None:
    """Return the range of an integer or a pred from those of its operands. Any other type has no range."""
    opcode, element = instruction.opcode, instruction.array.element
    if not element.is_integer and element is not PRED:
        return None
    whole, known = Range(*type_range(element)), [each for each in operands if each]
    if opcode in VIEWS or opcode in DYNAMIC_VIEWS:
        return operands[0] or whole
    if opcode not in _RULES or len(known) < len(operands) or (element is PRED and opcode not in _ON_PREDS):
        return whole
    found = _RULES[opcode](instruction, *known)
    return found if found and whole.low <= found.low <= found.high <= whole.high else whole


def _constant(instruction: Instruction) -> Range:
    literal = instruction.attributes["literal"]
    return Range(int(literal.min()), int(literal.max()))


def _union(_: Instruction, *operands: Range) -> Range:
    return Range(min(each.low for each in operands), max(each.high for each in operands))


def _at_corners(function: Callable[..., int]) -> Callable[..., Range]:
    """Return the rule for a function that is monotonic in each operand while the others are fixed."""

    def rule(_: Instruction, *operands: Range) -> Range:
        results = [function(*corner) for corner in itertools.product(*operands)]
        return Range(min(results), max(results))

    return rule


def _compare(instruction: Instruction, x: Range, y: Range) -> Range:
    direction = instruction.attributes["direction"]
    overlaps = x.low <= y.high and y.low <= x.high
    if direction in ("EQ", "NE") and overlaps and len({*x, *y}) > 1:
        return _EITHER
    return _at_corners(lambda a, b: int(COMPARISONS[direction](a, b)))(instruction, x, y)


def _and(instruction: Instruction, x: Range, y: Range) -> Range | None:
    if instruction.array.element is PRED:
        return Range(x.low & y.low, x.high & y.high)
    masks = [each.high for each in (x, y) if each.low >= 0]
    return Range(0, min(masks)) if masks else None


def _or(instruction: Instruction, x: Range, y: Range) -> Range | None:
    return Range(x.low | y.low, x.high | y.high) if instruction.array.element is PRED else None


def _not(instruction: Instruction, x: Range) -> Range | None:
    return Range(1 - x.high, 1 - x.low) if instruction.array.element is PRED else None


def _divide(_: Instruction, x: Range, y: Range) -> Range | None:
    return Range(x.low // y.high, x.high // y.low) if x.low >= 0 and y.low > 0 else None


def _remainder(_: Instruction, x: Range, y: Range) -> Range | None:
    """A remainder has its dividend's sign, and is smaller than its divisor."""
    return Range(max(min(x.low, 0), 1 - y.high), min(max(x.high, 0), y.high - 1)) if y.low > 0 else None


def _shift_right(instruction: Instruction, x: Range, count: Range) -> Range | None:
    is_plain = x.low >= 0 and count.low >= 0 and count.high < instruction.array.element.bits
    return Range(x.low >> count.high, x.high >> count.low) if is_plain else None


def _shift_right_signed(instruction: Instruction, x: Range, count: Range) -> Range | None:
    element = instruction.array.element
    is_plain = element.kind is Kind.SIGNED and count.low >= 0 and count.high < element.bits
    return _at_corners(int.__rshift__)(instruction, x, count) if is_plain else None


_RULES: dict[str, Callable[..., Range | None]] = {
    "add": _at_corners(int.__add__),
    "and": _and,
    "clamp": _at_corners(lambda low, x, high: min(max(x, low), high)),
    "compare": _compare,
    "concatenate": _union,
    "constant": _constant,
    "convert": _union,
    "divide": _divide,
    "iota": lambda iota: Range(0, iota.array.dims[iota.attributes["iota_dimension"]] - 1),
    "maximum": _at_corners(max),
    "minimum": _at_corners(min),
    "multiply": _at_corners(int.__mul__),
    "negate": _at_corners(int.__neg__),
    "not": _not,
    "or": _or,
    "pad": _union,
    "remainder": _remainder,
    "select": lambda select, _, x, y: _union(select, x, y),
    "shift-right-arithmetic": _shift_right_signed,
    "shift-right-logical": _shift_right,
    "sign": _at_corners(lambda x: (x > 0) - (x < 0)),
    "subtract": _at_corners(int.__sub__),
}
"""Each rule takes the instruction and its operands' ranges, and computes as if integers never overflowed."""
_ON_PREDS = frozenset({"and", "compare", "concatenate", "constant", "not", "or", "pad", "select"})
"""The rules that hold for a result of type pred."""
