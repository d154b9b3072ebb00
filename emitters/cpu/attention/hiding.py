"""Finds the keys that a mask hides from a whole block of queries, so that the kernel can leave them out.

Leaving keys out never changes a result, whether the mask selects or is added, and whether it is computed or is data:

1. The largest elements of the queries and the keys bound every product. A score is a monotonic function of its product,
   so the scores at the two bounds enclose it. A key is *hidden* if both are at most `HIDDEN`. A NaN or an infinity in
   the queries or the keys makes the bound NaN, which only a mask that selects can hide.
2. The softmax is computed over the rest. If each row's peak and shift then turn out to be at least `LOWEST_PEAK`, the
   hidden keys do not affect the peak, and their exponentials are exactly zero.
3. Their weights must be zero too, and the values must all be finite, since zero times infinity is NaN.

If a test fails, as it does for a row that is masked entirely, the block is computed with all the keys.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from emitters.cpu.attention.operands import extras_used
from emitters.cpu.attention.products import Elements
from emitters.cpu.attention.shape import AttentionShape
from emitters.hlo.module import Computation, Instruction
from emitters.hlo.reducers import scalar_of
from emitters.indexing.algebra import Index
from emitters.kernel.ir.builder import Builder, Value
from emitters.kernel.ir.types import BOOL, F32, I32, I64
from emitters.kernel.lanes import Lanes, index_below
from emitters.kernel.loops import counted_loop

HIDDEN = -2048.0
LOWEST_PEAK = -1024.0
_FEWEST_KEYS = 64
"""With fewer keys, looking for hidden ones costs more than it can save."""
_LINEAR = frozenset({"add", "convert", "negate", "reduce-precision", "select", "subtract"})
_SATURATING = frozenset({"clamp", "maximum", "minimum", "tanh"})
_SCALING = frozenset({"divide", "fma", "multiply"})


class PanelRange(NamedTuple):
    """The panels of keys [first, end) that a block computes."""

    first: Value
    end: Value


def may_hide(score: Computation, shape: AttentionShape) -> bool:
    """Return whether it pays to look for hidden keys, and whether `score` is monotonic in its first parameter."""
    if shape.keys < _FEWEST_KEYS or shape.panels < 2 or not extras_used(score, 1):
        return False
    return is_monotonic(score.root.operands[0], score.parameters[0], score)


def is_monotonic(result: Instruction, argument: Instruction, callee: Computation) -> bool:
    """Return whether the values of `result` at two arguments enclose those between, unless one of the two is NaN."""
    varying = {argument}
    for instruction in callee.instructions():
        if not varying.isdisjoint(instruction.operands):
            varying.add(instruction)
    value, saturates = result, False
    while value is not argument:
        places = [place for place, operand in enumerate(value.operands) if operand in varying]
        if len(places) != 1 or not value.operands[places[0]].array.element.is_float:
            return False
        (place,) = places
        if value.opcode in _SCALING and place < 2:
            # An infinite factor makes NaN of a zero alone, and saturation would conceal the infinities at the bounds.
            factor = scalar_of(value.operands[1 - place])
            if (value.opcode == "divide" and place) or (saturates and not (factor and math.isfinite(factor))):
                return False
        elif value.opcode in _SATURATING:
            saturates = True
        elif value.opcode not in _LINEAR and value.opcode != "fma":
            return False
        value = value.operands[place]
    return True


class Magnitude:
    """The largest magnitude among the elements that are packed. It is NaN if any of them is."""

    def __init__(self, b: Builder, lanes: int) -> None:
        self._b, self._largest = b, b.variable(b.constant(I32, 0, lanes))

    def watch(self, elements: Elements) -> Elements:
        def watched(lanes: Lanes, row: Index, column: Index) -> Value:
            value = self._b.splat(elements(lanes, row, column), lanes.count)
            size = value.bitcast(I32) & 0x7FFFFFFF  # As integers, these are in order, with NaN above infinity.
            size = size if lanes.mask is None else self._b.select(lanes.mask, size, 0)
            self._largest.set(self._b.maximum(self._largest.get(), size))
            return value

        return watched

    def result(self) -> Value:
        return fold(self._largest.get(), self._b.maximum).bitcast(F32)


def fold(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine the lanes of a vector, by halves."""
    b = vector.builder
    while half := vector.lanes // 2:
        vector = combine(b.shuffle(vector, range(half)), b.shuffle(vector, range(half, 2 * half)))
    return vector


def product_bound(left: Value, right: Value, depth: int) -> Value:
    """Return a bound on the sums of `depth` products of those magnitudes, roundings included, or else NaN."""
    bound = left * right * (2 * depth)
    return bound.builder.select(bound < math.inf, bound, math.nan)


class Scanner:
    """Tests a condition on every score of a block in one panel at a time."""

    def __init__(self, b: Builder, shape: AttentionShape, rows: Value) -> None:
        self._b, self._shape, self._rows = b, shape, rows

    def holds(self, panel: Value, condition: Elements) -> Value:
        """Return whether `condition` holds throughout a panel. It is given a row of the block, and the keys."""
        b, shape, width = self._b, self._shape, self._shape.key_tile.columns
        lanes = Lanes.of(b, width)
        # A ragged last panel is moved back to overlap the one before it, so it needs no mask.
        start = index_below(shape.keys - width + 1, b.minimum(panel * width, shape.keys - width))
        failures = b.variable(b.constant(BOOL, 0, width))
        with counted_loop(b, shape.block_rows, 0, self._rows) as row:
            failures.set(failures.get() | ~b.splat(condition(lanes, row, start + lanes.index), width))
        return ~b.any(failures.get())

    def visible(self, is_hidden: Elements) -> PanelRange:
        """Return what is left without the hidden panels at either end, or every panel if all of them are hidden."""
        b, count = self._b, self._shape.panels
        first, end, is_at_end = (b.variable(b.constant(I64, start)) for start in (0, count, 1))
        with b.forever():  # One loop trims both ends, so that the mask's code is emitted once.
            trims_end = is_at_end.get()
            hides = self.holds(b.select(trims_end > 0, end.get() - 1, first.get()), is_hidden).to(I64)
            end.set(end.get() - (hides & trims_end))
            first.set(first.get() + (hides & ~trims_end))
            is_at_end.set(hides & trims_end)
            b.leave_if((hides | trims_end).eq(0) | first.get().eq(end.get()))
        is_empty = first.get().eq(end.get())
        return PanelRange(b.select(is_empty, 0, first.get()), b.select(is_empty, count, end.get()))

    def holds_outside(self, panels: PanelRange, condition: Elements) -> Value:
        """Return whether `condition` holds in every panel that is left out."""
        b, kept = self._b, panels.end - panels.first
        result = b.variable(b.constant(BOOL, 1))
        with b.loop(0, self._shape.panels - kept) as number:
            holds = self.holds(b.select(number < panels.first, number, number + kept), condition)
            result.set(result.get() & holds)
        return result.get()
