"""Lets the register tiles at the edges of a small image skip the taps that fall in its padding.

A 3 by 3 filter on a 7 by 7 image spends 18% of its products on the padding. A tile can skip only the taps that all its
rows skip, so the rows are put in another order, in which the pixels along each edge fill whole tiles. A table gives
that order, and others give the part of k that each tile needs: a range of the segments, and a range of each one's run.

The `matmul` is [group, batch, position...] by [tap..., feature]. Its attribute `margins` has a `_Margin` for each
spatial dimension.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from emitters.cpu.matmul.panels import Panels, Slab
from emitters.hlo.builder import HloArray
from emitters.hlo.module import Instruction
from emitters.indexing.algebra import Index
from emitters.indexing.sizes import ceil_div
from emitters.kernel.ir.builder import Operand, Value
from emitters.kernel.ir.types import I32, I64
from emitters.kernel.lanes import index_below
from emitters.passes.convolutions import Convolution

_MOST_REORDERED_ROWS = 1024
"""The most pixels in the table of the order. A larger image has little padding for its size."""
_FEWEST_FEATURES = 16
"""With fewer input features, a tap in the padding takes no longer to multiply than to skip."""
_LEAST_SAVING = 0.03


def with_margins(product: HloArray, conv: Convolution) -> HloArray:
    """Return the `matmul` of `conv` with the attribute `margins`, if enough of its taps may fall in the padding."""
    if not conv.is_padded or conv.features < _FEWEST_FEATURES or math.prod(conv.positions) > _MOST_REORDERED_ROWS:
        return product
    margins = tuple(
        tuple(_Margin(w.stride, w.window_dilation, w.low, (conv.image.dims[axis] - 1) * w.base_dilation + 1))
        for axis, w in zip(conv.labels.input_spatial, conv.window)
    )
    matmul = product.instruction
    return HloArray(Instruction("matmul", matmul.shape, matmul.operands, {**matmul.attributes, "margins": margins}))


class _Margin(NamedTuple):
    """Along one dimension, the tap `t` of the position `p` is inside if 0 <= p * stride + t * dilation - low < size."""

    stride: int
    dilation: int
    low: int
    size: int

    def taps_inside(self, position: int, taps: int) -> tuple[int, int]:
        """Return the first and the last tap that are inside. If none is, any will do."""
        start = position * self.stride - self.low
        first, last = max(0, ceil_div(-start, self.dilation)), min(taps - 1, (self.size - 1 - start) // self.dilation)
        return (first, last) if first <= last else (0, 0)


class _Span(NamedTuple):
    """A part of k: the steps [first_step, end_step) of each of the segments [first_segment, end_segment)."""

    first_segment: int
    first_step: int
    end_segment: int
    end_step: int

    @property
    def size(self) -> int:
        return (self.end_segment - self.first_segment) * (self.end_step - self.first_step)


def _hull(spans: Sequence[_Span]) -> _Span:
    first_segments, first_steps, end_segments, end_steps = zip(*spans)
    return _Span(min(first_segments), min(first_steps), max(end_segments), max(end_steps))


class Margins:
    """The order of a product's rows, and the part of k that each register tile needs, if the product `skips` any."""

    def __init__(self, panels: Panels) -> None:
        self._panels, self._b, self._product, blocking = panels, panels.b, panels.product, panels.blocking
        self.skips = False
        if "margins" not in panels.context.kernel.hero.attributes:
            return
        if self._product.words or blocking.is_computed or panels.tile.is_inner:
            return
        rows, height, m = self._spans_of_rows(), panels.tile.rows, self._product.m
        self._order = _in_whole_tiles(rows, height)

        def span_of(slots: range) -> _Span:
            return _hull([rows[self._order[slot % len(rows)]] for slot in slots])

        # The tiles repeat along with the order, except for the last, which has the last entry to itself.
        self._last_tile = ceil_div(m, height) - 1
        starts = range(0, min(math.lcm(len(rows), height), self._last_tile * height), height)
        self._spans = [span_of(range(start, start + height)) for start in starts]
        self._spans.append(span_of(range(self._last_tile * height - blocking.overlap, m)))
        needed = sum(span.size for span in self._spans) / len(self._spans) / self._product.depth
        self.skips = self._last_tile > 0 and needed <= 1 - _LEAST_SAVING

    def _spans_of_rows(self) -> list[_Span]:
        """Return the part of k that each row needs, for as many whole images as are reordered together."""
        hero, run_axes = self._panels.context.kernel.hero, self._product.run_axes
        margins = list(map(_Margin._make, hero.attributes["margins"]))
        (_, batch, *positions, _), k_dims = hero.array.dims, hero.operands[0].array.dims[-len(margins) - 1 :]

        def depth(index: Sequence[int]) -> list[int]:
            segment_and_step = [0, 0]
            for axis, (at, size) in enumerate(zip(index, k_dims)):
                segment_and_step[axis in run_axes] = segment_and_step[axis in run_axes] * size + at
            return segment_and_step

        def span(taps: Sequence[tuple[int, int]]) -> _Span:
            first, last = map(depth, zip(*taps, (0, k_dims[-1] - 1)))
            return _Span(first[0], first[1], last[0] + 1, last[1] + 1)

        by_axis = zip(margins, positions, k_dims)
        inside = [[margin.taps_inside(at, taps) for at in range(count)] for margin, count, taps in by_axis]
        spans = {taps: span(taps) for taps in itertools.product(*map(set, inside))}
        most_images = min(batch, _MOST_REORDERED_ROWS // math.prod(positions))
        images = max(count for count in range(1, most_images + 1) if batch % count == 0)
        return [spans[taps] for taps in itertools.product(*inside)] * images

    def row(self, slot: Value) -> Index:
        """Return the row that has the place `slot` in the order."""
        if self.skips:
            within = slot % len(self._order) if len(self._order) < self._product.m else slot
            slot = slot - within + self._look_up(self._order, within)
        return index_below(self._product.m, slot)

    def narrowed(self, slab: Slab, tile: Value, run_offsets: Value) -> dict[str, Operand]:
        """Return the micro-kernel's arguments that change if a tile takes only what it needs of a slab."""
        if not self.skips:
            return {}
        b, panels, size, period = self._b, self._panels, self._product.type.size, len(self._spans) - 1
        entry = b.select(tile.eq(self._last_tile), period, tile % period)
        first_segment, first_step, end_segment, end_step = (self._look_up(each, entry) for each in zip(*self._spans))
        first_segment, first_step = b.maximum(first_segment, slab.segments[0]), b.maximum(first_step, slab.steps[0])
        steps = b.minimum(end_step, slab.steps[1]) - first_step
        segments = b.select(steps > 0, b.minimum(end_segment, slab.segments[1]) - first_segment, 0)
        skipped_segments, skipped_steps = first_segment - slab.segments[0], first_step - slab.steps[0]
        offsets = panels.context.scratch.take(16 * panels.blocking.segments)
        with b.loop(0, segments) as segment:
            for side, stride in enumerate((self._product.left_stride, panels.stride)):
                start = b.load(b.offset(run_offsets, (segment + skipped_segments) * 2 + side, I64), I64)
                b.store(b.offset(offsets, segment * 2 + side, I64), start + skipped_steps * (stride * size))
        return {"run_offsets": offsets, "segments": segments, "run_length": steps}

    def _look_up(self, table: Sequence[int], entry: Value) -> Value:
        return self._b.load(self._b.offset(self._b.table(I32, table), entry, I32), I32).to(I64)


def _in_whole_tiles(spans: Sequence[_Span], height: int) -> list[int]:
    """Return an order of the rows in which those with the same span fill tiles, as far as they can.

    The spans take their turns from the smallest. Each fills its tiles with its own rows and those left over from the
    spans that lie within it, as a corner's lies within an edge's.
    """
    groups: defaultdict[_Span, list[int]] = defaultdict(list)
    for row, span in enumerate(spans):
        groups[span].append(row)
    order: list[int] = []
    waiting: list[int] = []
    for span in sorted(groups, key=lambda span: span.size):
        fitting = [row for row in waiting if _hull([span, spans[row]]) == span]
        rows = groups[span] + fitting[: -len(groups[span]) % height]
        whole = rows[: len(rows) - len(rows) % height]
        order += whole
        taken = set(whole)
        waiting = [row for row in waiting + groups[span] if row not in taken]
    return order + waiting
