"""Finds the keys that a mask hides from a whole block of queries, so that a kernel can leave them out.

Leaving keys out never changes a result, whether the mask selects or is added, and whether it is computed or is data:

1. The largest elements of the queries and the keys bound every product. A score is a monotonic function of its product,
   so the scores at the two bounds enclose it. A key is *hidden* if both are at most `HIDDEN`. A NaN or an infinity in
   the queries or the keys makes the bound NaN, which only a mask that selects can hide.
2. The kernel computes its reductions over the other keys. It then checks that the hidden ones would not have changed
   those, and that all that they would bring to a later product is zero.
3. The other operand of each such product must be finite, since zero times infinity is NaN.

If a check fails, as it does for a row that is masked entirely, the block is computed with all the keys.
"""

import math
from collections.abc import Callable, Sequence

from emitters.cpu.attention.block import Block, SpanRange
from emitters.cpu.attention.products import Elements
from emitters.cpu.attention.shape import AttentionShape
from emitters.hlo.module import Computation, Instruction
from emitters.hlo.reducers import scalar_of
from emitters.hlo.shapes import F32
from emitters.indexing.algebra import Index
from emitters.kernel.attention import extras_used
from emitters.kernel.elements import formats
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import BOOL, I64
from emitters.kernel.lanes import Lanes, index_below

HIDDEN = -2048.0
LOWEST_PEAK = -1024.0
"""A hidden score that is shifted by at least this much has an exponential of exactly zero."""
_LINEAR = frozenset({"add", "convert", "negate", "reduce-precision", "select", "subtract"})
_SATURATING = frozenset({"clamp", "maximum", "minimum", "tanh"})
_SCALING = frozenset({"divide", "fma", "multiply"})


def may_hide(score: Computation, shape: AttentionShape) -> bool:
    """Return whether to look for hidden keys, given the function of a product and of the extra operands."""
    return shape.spans > 1 and bool(extras_used(score, 1)) and is_monotonic(score, 0)


def is_monotonic(callee: Computation, number: int) -> bool:
    """Return whether the results at two values of one parameter enclose those between, unless one of them is NaN."""
    varying = {callee.parameters[number]}
    for instruction in callee.instructions():
        if not varying.isdisjoint(instruction.operands):
            varying.add(instruction)
    return all(_is_monotonic(result, varying) for result in callee.root.operands if result in varying)


def _is_monotonic(value: Instruction, varying: set[Instruction]) -> bool:
    saturates = False
    while value.opcode != "parameter":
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


def product_bound(left: Value, right: Value, depth: int) -> Value:
    """Return a bound on the sums of `depth` products of those magnitudes, roundings included, or else NaN."""
    bound = left * right * (2 * depth)
    return bound.builder.select(bound < math.inf, bound, math.nan)


def with_visible_keys(
    block: Block,
    score: Computation,
    bound: Value,
    factors: Sequence[Value],
    reduce: Callable[[SpanRange], None],
    is_exact: Callable[[SpanRange], Value],
) -> SpanRange:
    """Emit `reduce` over the keys that are not hidden, and again over all unless that `is_exact`. Return the keys used.

    `bound` bounds the products that `score` is given, and `factors` are the magnitudes that must be finite.
    """
    b, count, element = block.b, block.shape.spans, score.root.operands[0].array.element

    def is_hidden(lanes: Lanes, row: Index, key: Index) -> Value:
        low, high = (block.call(score, [product], lanes, row, key)[0] for product in (-bound, bound))
        return (formats.convert(low, element, F32) <= HIDDEN) & (formats.convert(high, element, F32) <= HIDDEN)

    visible = _trimmed(block, is_hidden)
    may_skip = visible.first < visible.end
    for factor in factors:
        may_skip &= factor < math.inf
    first, end = b.variable(b.select(may_skip, visible.first, 0)), b.variable(b.select(may_skip, visible.end, count))
    with b.forever():
        spans = SpanRange(first.get(), end.get())
        reduce(spans)
        b.leave_if((spans.end - spans.first).eq(count))
        b.leave_if(is_exact(spans))
        first.set(0)
        end.set(count)
    return SpanRange(first.get(), end.get())


def holds_outside(block: Block, spans: SpanRange, condition: Elements) -> Value:
    """Return whether `condition` holds for every row, and every key that is left out."""
    b, kept = block.b, spans.end - spans.first
    result = b.variable(b.constant(BOOL, 1))
    with b.loop(0, block.shape.spans - kept) as number:
        holds = _holds(block, b.select(number < spans.first, number, number + kept), condition)
        result.set(result.get() & holds)
    return result.get()


def _trimmed(block: Block, is_hidden: Elements) -> SpanRange:
    """Return the spans that are left without the hidden ones at either end."""
    b = block.b
    first, end, is_at_end = (b.variable(b.constant(I64, start)) for start in (0, block.shape.spans, 1))
    with b.forever():  # One loop trims both ends, so that the mask's code is emitted once.
        trims_end = is_at_end.get()
        hides = _holds(block, b.select(trims_end > 0, end.get() - 1, first.get()), is_hidden).to(I64)
        end.set(end.get() - (hides & trims_end))
        first.set(first.get() + (hides & ~trims_end))
        is_at_end.set(hides & trims_end)
        b.leave_if((hides | trims_end).eq(0) | first.get().eq(end.get()))
    return SpanRange(first.get(), end.get())


def _holds(block: Block, span: Value, condition: Elements) -> Value:
    """Return whether `condition` holds throughout a span. A ragged last span overlaps the one before it."""
    b, shape, lanes = block.b, block.shape, Lanes.of(block.b, block.shape.span)
    start = index_below(shape.keys - shape.span + 1, b.minimum(span * shape.span, shape.keys - shape.span))
    fails = b.variable(b.constant(BOOL, 0))
    with block.each_row() as row:
        fails.set(b.any(~condition(lanes, row, start + lanes.index)))
        b.leave_if(fails.get())
    return ~fails.get()
