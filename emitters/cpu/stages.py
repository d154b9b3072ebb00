"""The schedule of kernels that are made of elementwise loops and reductions.

A kernel of one stage is a single vectorised loop nest. A kernel of several, such as a softmax, runs them all on one row
before it moves on, so that what they pass to each other stays in cache:

    for each row, as a task:
        for each stage:
            the stage's loop nest over this row, which keeps in scratch the values that only later stages read

A reduction takes one of two forms, by the axis that `vectorize.py` picks for the lanes. Along a kept axis, each lane
computes a result of its own. Along a reduced axis, the lanes hold partial results that are folded at the end.
"""

from collections.abc import Sequence
from dataclasses import replace

from emitters.cpu.context import CpuContext, parallel_loop, task_count
from emitters.cpu.edges import loop_with_edges
from emitters.cpu.latency import vectors_side_by_side
from emitters.cpu.row_sums import (
    MOST_CHAINS,
    RotatingSum,
    SumInEachLane,
    UnrolledSum,
    chains_for,
    is_a_few_vectors,
    is_float_sum,
)
from emitters.cpu.vectorize import LaneChoice, choose_lanes, has_edges, is_unrolled, lane_loops, map_loops
from emitters.indexing import index_maps
from emitters.indexing.algebra import Index, Indices, add_indices, linearize
from emitters.indexing.footprint import LoopSpace
from emitters.indexing.sizes import CACHE_LINE, ceil_div, collapse_axes, floor_power_of_two, keep_axes
from emitters.kernel.accumulator import Accumulator
from emitters.kernel.lanes import Lanes
from emitters.kernel.loops import counted_loop, lanes_for, loop_nest, points, vector_loop
from emitters.kernel.memory import Memory
from emitters.kernel.stage import StageBody

_MIN_PREFETCHED_ELEMENTS = 1 << 17
"""A smaller array is likely to be in cache already, so its next row is not prefetched."""
_MOST_CHAINED_COST = 16
"""A reduction's body of more machine operations than this does not wait on its accumulator."""
_MOST_WIDENED_COST = 100
"""A float sum of a costlier body rotates its partial sums, which is slower than a vector for each but is less code."""
_FOLD_COST, _PAIR_FOLD_COST = 16, 80
"""The operations that it takes to fold a vector into one lane, and a pair of vectors, as for an argmax."""
_SHORT_ROW = 128
"""The stages of a row of at most this many elements would wait for each other, so each runs on a block of rows."""
_BLOCK_ROWS = 16
_ROW_PADDING = 64
"""This many spare elements follow each row in scratch, so that a ragged end can be loaded without a mask."""


def emit_stages(context: CpuContext) -> int:
    """Emit a kernel's stages, and return the number of tasks."""
    kernel, b = context.kernel, context.builder
    if len(kernel.stages) == 1:
        return _CpuStage(context, kernel.stages[0]).emit()
    slowest = max(kernel.stages, key=lambda stage: stage.size * stage.cost)
    block = (
        min(_BLOCK_ROWS, kernel.rows) if max(stage.size for stage in kernel.stages) <= _SHORT_ROW * kernel.rows else 1
    )
    blocks = [ceil_div(kernel.rows, block)]
    with parallel_loop(context, blocks) as (number,):
        memory, first = dict(context.memory), number * block
        # A stage reads an output only after an earlier stage has finished the row, so those loads can be shared.
        for value in kernel.outputs:
            memory[value] = replace(memory[value], invariant_within=b.region)
        for value in kernel.row_values:
            length = value.array.size // kernel.rows
            size = block * length + _ROW_PADDING
            pointer = context.scratch.take(size * value.array.element.size)
            memory[value] = Memory(pointer, value.array, size, first * length, b.region)
        count = b.minimum(kernel.rows - Lanes(b).value(first), block) if kernel.rows % block else None
        for stage in kernel.stages:
            with counted_loop(b, block, 0, count) as within:
                emitter = _CpuStage(
                    replace(context, memory=memory, task_range=None), stage, first + within, kernel.rows
                )
                emitter.prefetches_next_row = stage is slowest and block == 1
                emitter.emit()
    return task_count(blocks)


class _CpuStage(StageBody[CpuContext]):
    """Emits the loops of one stage, over its whole domain or over one row of it."""

    prefetches_next_row = False
    """Set on the slowest stage, whose arithmetic hides the time that the next row takes to arrive for all stages."""

    def emit(self) -> int:
        """Emit the stage, and return the number of tasks."""
        context, cost = self._context, self._stage.cost
        if not self._reductions:
            return map_loops(
                context, self._dims, self._probe, cost, lambda lanes, at: self._step(lanes, self._in_domain(at), [])
            )
        if is_unrolled(context, self._dims, cost):
            self._reduce_unrolled()
            return 1
        space = LoopSpace.of(self._dims, self._reduced, self._probe)
        has_pairs = any(len(context.kernel.values[reduction]) > 1 for reduction in self._reductions)
        choice = choose_lanes(context, space, cost, _PAIR_FOLD_COST if has_pairs else _FOLD_COST)
        extent = space.extents[choice.axis]
        # A cheap body would wait on its accumulator, so it gets several vectors, each an independent chain.
        chains = MOST_CHAINS if cost <= 8 else 2 if cost <= _MOST_CHAINED_COST else 1
        chains = max(chains, vectors_side_by_side(context.kernel, space.footprint.element_size, cost))
        if space.is_reduced[choice.axis]:
            if cost <= _MOST_WIDENED_COST and any(map(is_float_sum, self._reductions)):
                chains = MOST_CHAINS
            width = choice.width * min(chains, chains_for(extent, choice.width))
            if not all(reduction.attributes["repeatable"] for reduction in self._reductions):
                # The initial value cannot seed every lane, so each lane needs an element of its own to start from.
                width = min(width, floor_power_of_two(extent))
            return self._reduce_across_lanes(space, replace(choice, width=width))
        choice = replace(choice, width=lanes_for(extent, choice.width * chains))
        return lane_loops(context, space, choice, lambda lanes, at: self._reduce_in_lanes(space, lanes, at))

    def _step(self, lanes: Lanes, index: Indices, accumulators: Sequence[Accumulator]) -> None:
        if self.prefetches_next_row and self._stage.size >= _MIN_PREFETCHED_ELEMENTS:
            self._prefetch_next_row(lanes, linearize(index, self._stage.domain))
        super()._step(lanes, index, accumulators)

    def _prefetch_next_row(self, lanes: Lanes, position: Index) -> None:
        """Prefetch the lanes' elements one row further on, in each input and output that has the stage's size."""
        kernel, size = self._context.kernel, self._stage.size
        if position.stride(lanes.lane) == 1:
            for value in (value for value in (*kernel.inputs, *kernel.outputs) if value.array.size == size):
                for lane in range(0, lanes.count, CACHE_LINE // value.array.element.size):
                    ahead = position - lanes.index + size // kernel.rows + lane
                    lanes.builder.prefetch(self._context.memory[value].address(lanes, ahead), locality=2)

    def _reduce_across_lanes(self, space: LoopSpace, choice: LaneChoice) -> int:
        """Emit a reduction whose lanes run along a reduced axis, and return the number of tasks."""
        b, axis, width = self._context.builder, choice.axis, choice.width
        kept = collapse_axes(space.extents, space.reduced)
        other_reduced = [at for at in space.reduced if at != axis]
        with parallel_loop(self._context, kept) as outer:
            length = space.reduced_size
            accumulators = [
                RotatingSum(b, self._context.nested, each, width, length, self._initial(each, seeds=True))
                if is_float_sum(each) and not other_reduced
                else self._accumulator(each, width, length // width)
                for each in self._reductions
            ]
            with loop_nest(b, space.extents, other_reduced) as inner:

                def vector(lanes: Lanes, position: Index) -> None:
                    at = index_maps.replace_position(add_indices(outer, inner), axis, position)
                    self._step(lanes, self._in_domain(space.index(at)), accumulators)

                if has_edges(self._context, space, choice):
                    loop_with_edges(b, space.extents[axis], width, vector)
                else:
                    vector_loop(b, space.extents[axis], width, vector, peel=choice.peel)
            self._finish(Lanes(b), self._in_domain(space.index(outer)), [each.total() for each in accumulators])
        return task_count(kept)

    def _reduce_in_lanes(self, space: LoopSpace, lanes: Lanes, outer: Indices) -> None:
        """Emit the loops that reduce one vector of results, a result in each lane."""
        b, length = lanes.builder, space.reduced_size
        # A cheap body would have had its lanes along these rows, and a costly one does not notice the extra accesses.
        keeps_order = self._stage.cost > _MOST_CHAINED_COST and list(space.reduced) == [len(space.extents) - 1]
        accumulators = [
            SumInEachLane(b, self._context.nested, each, lanes.count, length, self._initial(each, seeds=True))
            if keeps_order and is_float_sum(each) and is_a_few_vectors(b, each, length)
            else self._accumulator(each, lanes.count, length)
            for each in self._reductions
        ]
        with loop_nest(b, space.extents, space.reduced) as inner:
            self._step(lanes, self._in_domain(space.index(add_indices(outer, inner))), accumulators)
        self._finish(lanes, self._in_domain(space.index(outer)), [each.per_lane() for each in accumulators])

    def _reduce_unrolled(self) -> None:
        """Emit a tiny reduction as straight scalar code."""
        lanes = Lanes(self._context.builder)
        for outer in points(collapse_axes(self._dims, self._reduced)):
            accumulators = [
                UnrolledSum(lanes.builder, self._context.nested, each, self._initial(each, seeds=True))
                if is_float_sum(each)
                else self._accumulator(each, 1, 1)
                for each in self._reductions
            ]
            for inner in points(keep_axes(self._dims, self._reduced)):
                self._step(lanes, self._in_domain(add_indices(outer, inner)), accumulators)
            self._finish(lanes, self._in_domain(outer), [each.per_lane() for each in accumulators])
