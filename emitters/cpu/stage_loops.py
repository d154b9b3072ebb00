"""The loops of one stage: an elementwise nest, or a reduction.

A reduction takes one of two forms, by the axis that `lane_choice.py` picks for the lanes. Along a kept axis, each lane
computes a result of its own. Along a reduced axis, the lanes hold partial results that are folded at the end, and short
rows are folded together (`row_folds.py`).
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from emitters.cpu.context import CpuContext, parallel_loop, task_count
from emitters.cpu.edges import loop_with_edges
from emitters.cpu.lane_choice import MAX_TILE_LANES, LaneChoice, choose_lanes
from emitters.cpu.latency import vectors_side_by_side
from emitters.cpu.row_folds import RowFold
from emitters.cpu.row_sums import (
    MOST_CHAINS,
    SumInEachLane,
    SumInTurns,
    UnrolledSum,
    chains_for,
    is_a_few_vectors,
    is_float_sum,
    sum_across_lanes,
)
from emitters.cpu.vectorize import has_edges, is_unrolled, lane_loops, map_loops
from emitters.hlo.module import Instruction
from emitters.indexing import index_maps
from emitters.indexing.algebra import ZERO, Index, Indices, add_indices, linearize
from emitters.indexing.footprint import LoopSpace
from emitters.indexing.sizes import CACHE_LINE, ceil_div, collapse_axes, floor_power_of_two, keep_axes
from emitters.kernel.accumulator import Accumulator
from emitters.kernel.lanes import Lanes, index_below
from emitters.kernel.loops import lanes_for, loop_nest, points, tile_loop, unrolled_tile, vector_loop
from emitters.kernel.nested import is_inlined
from emitters.kernel.stage import StageBody

_MIN_PREFETCHED_ELEMENTS = 1 << 17
"""A smaller array is likely to be in cache already, so its next row is not prefetched."""
_MOST_CHAINED_COST = 16
"""A reduction's body of more machine operations than this does not wait on its accumulator."""
_MOST_WIDENED_COST = 100
"""A float sum of a costlier body rotates its partial sums, which is slower than a vector for each but is less code."""
_FOLD_COST, _PAIR_FOLD_COST = 16, 80
"""The operations that it takes to fold a vector into one lane, and a pair of vectors, as for an argmax."""
_SHARED_FOLD_COST, _SHARED_PAIR_FOLD_COST = 5, 24
"""The same for each of several rows that are folded together."""
_FEWEST_FOLDED_ROWS, _MOST_FOLDED_ROWS = 8, 16
_LONGEST_FOLDED_ROW = 128
_FEWEST_TERMS_IN_TURNS = 16
_MOST_UNROLLED_COST = 96
"""The steps of a tile are unrolled if they have at most this many machine operations together."""


class CpuStage(StageBody[CpuContext]):
    """Emits the loops of one stage, over its whole domain or over a block of its rows."""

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
        rows_axis = self._axis_of_folded_rows(space)
        costs = (_FOLD_COST, _PAIR_FOLD_COST) if rows_axis is None else (_SHARED_FOLD_COST, _SHARED_PAIR_FOLD_COST)
        choice = choose_lanes(context, space, cost, costs[has_pairs])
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
            choice = replace(choice, width=width)
            if rows_axis is not None and 1 < width <= min(_MOST_FOLDED_ROWS, 2 * space.extents[rows_axis]):
                return self._reduce_rows_together(space, choice, rows_axis)
            return self._reduce_across_lanes(space, choice)
        width = lanes_for(extent, choice.width * chains)
        if is_tiled := choice.tile_axis is not None:
            width = min(width, MAX_TILE_LANES)
        choice = replace(choice, width=width, tile_axis=None, tile_steps=1)
        return lane_loops(context, space, choice, lambda lanes, at: self._reduce_in_lanes(space, lanes, at, is_tiled))

    def _axis_of_folded_rows(self, space: LoopSpace) -> int | None:
        """Return the axis along which several results can be folded together, if their rows are short and many."""
        kept = [axis for axis, is_reduced in enumerate(space.is_reduced) if not is_reduced]
        if not kept or space.extents[kept[-1]] < _FEWEST_FOLDED_ROWS or space.reduced_size > _LONGEST_FOLDED_ROW:
            return None
        return kept[-1] if all(is_inlined(each.calls[0]) for each in self._reductions) else None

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
        kept = collapse_axes(space.extents, space.reduced)
        with parallel_loop(self._context, kept) as outer:
            totals = [each.total() for each in self._accumulate_row(space, choice, outer)]
            self._finish(Lanes(self._context.builder), self._in_domain(space.index(outer)), totals)
        return task_count(kept)

    def _reduce_rows_together(self, space: LoopSpace, choice: LaneChoice, axis: int) -> int:
        """Do the same for a vector of results at a time, along `axis`, whose rows then share the work of folding."""
        b, extent, width = self._context.builder, space.extents[axis], choice.width

        def fold(lanes: Lanes, outer: Indices) -> None:
            start = lanes.start(outer[axis])
            with b.loop(0, width if lanes.mask is None else b.minimum(extent - start, width)) as number:
                row = outer[axis] - lanes.index + index_below(width, number)
                row = row if row.high < extent else index_below(extent, start + number)
                accumulators = self._accumulate_row(space, choice, index_maps.replace_position(outer, axis, row))
                folds = [RowFold(b, each, number) for each in accumulators]
            self._finish(lanes, self._in_domain(space.index(outer)), [each.totals() for each in folds])

        return lane_loops(self._context, space, LaneChoice(axis, width), fold)

    def _accumulate_row(self, space: LoopSpace, choice: LaneChoice, outer: Indices) -> list[Accumulator]:
        """Emit the loops over the elements of the result at `outer`, and return its accumulators."""
        b, axis, width, length = self._context.builder, choice.axis, choice.width, space.reduced_size
        other_reduced = [at for at in space.reduced if at != axis]
        accumulators = [
            sum_across_lanes(b, self._context.nested, each, width, length, self._initial(each, seeds=True))
            if is_float_sum(each) and not other_reduced
            else self._accumulator(each, width, length // width, in_order=axis == space.reduced[-1])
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
        return accumulators

    def _reduce_in_lanes(self, space: LoopSpace, lanes: Lanes, outer: Indices, is_tiled: bool) -> None:
        """Emit the loops that reduce one vector of results, a result in each lane."""
        accumulators = [self._accumulator_in_lanes(space, lanes, each) for each in self._reductions]
        for accumulator in accumulators:
            accumulator.results_mask = lanes.mask
        last = space.reduced[-1] if is_tiled else None
        with loop_nest(lanes.builder, space.extents, [axis for axis in space.reduced if axis != last]) as inner:

            def step(lanes: Lanes, position: Index = ZERO) -> None:
                at = inner if last is None else index_maps.replace_position(inner, last, position)
                self._step(lanes, self._in_domain(space.index(add_indices(outer, at))), accumulators)

            if last is None:
                step(lanes)
            elif (steps := space.extents[last]) * self._stage.cost <= _MOST_UNROLLED_COST:
                unrolled_tile(lanes, steps, step)
            else:
                tile_loop(lanes, steps, step, steps)
        self._finish(lanes, self._in_domain(space.index(outer)), [each.per_lane() for each in accumulators])

    def _accumulator_in_lanes(self, space: LoopSpace, lanes: Lanes, reduction: Instruction) -> Accumulator:
        b, nested, length = lanes.builder, self._context.nested, space.reduced_size
        if is_float_sum(reduction):
            seed = self._initial(reduction, seeds=True)
            if list(space.reduced) == [len(space.extents) - 1] and is_a_few_vectors(b, reduction, length):
                return SumInEachLane(b, nested, reduction, lanes.count, length, seed)
            # The sums of a few columns are too few to keep the adders busy.
            columns = math.prod(self._stage.domain[max(self._stage.reduced) + 1 :])
            vectors = ceil_div(columns * reduction.operands[0].array.element.size, b.machine.vector_bytes)
            if columns > 1 and vectors < MOST_CHAINS and length >= _FEWEST_TERMS_IN_TURNS:
                turns = floor_power_of_two(MOST_CHAINS // vectors)
                return SumInTurns(b, nested, reduction, lanes.count, length, seed, turns)
        return self._accumulator(reduction, lanes.count, length, in_order=True)

    def _reduce_unrolled(self) -> None:
        """Emit a tiny reduction as straight scalar code."""
        lanes = Lanes(self._context.builder)
        for outer in points(collapse_axes(self._dims, self._reduced)):
            accumulators = [
                UnrolledSum(lanes.builder, self._context.nested, each, self._initial(each, seeds=True))
                if is_float_sum(each)
                else self._accumulator(each, 1, 1, in_order=True)
                for each in self._reductions
            ]
            for inner in points(keep_axes(self._dims, self._reduced)):
                self._step(lanes, self._in_domain(add_indices(outer, inner)), accumulators)
            self._finish(lanes, self._in_domain(outer), [each.per_lane() for each in accumulators])
