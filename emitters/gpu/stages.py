"""Kernels of elementwise loops and reductions: one stage on the whole grid, or several on a team for each row."""

import math
from collections.abc import Sequence
from dataclasses import replace

from emitters.gpu.context import Context
from emitters.gpu.device import WARP
from emitters.gpu.maps import map_loops, vector_width
from emitters.gpu.team import Team, only_below, vector_at
from emitters.indexing.algebra import Index, Indices, add_indices, delinearize
from emitters.indexing.footprint import LoopSpace
from emitters.indexing.index_maps import replace_position
from emitters.indexing.sizes import ceil_div, ceil_power_of_two, collapse_axes, doublings, floor_power_of_two, keep_axes
from emitters.kernel.accumulator import Accumulator
from emitters.kernel.elements import formats
from emitters.kernel.ir.builder import Value
from emitters.kernel.lanes import Lanes
from emitters.kernel.loops import counted_loop
from emitters.kernel.memory import Memory
from emitters.kernel.stage import StageBody

_ELEMENTS_PER_THREAD = 8  # Of a row.
_STEPS_PER_THREAD = 4  # Of a reduction, before sharing it among more than a warp pays.


def emit_stages(context: Context) -> None:
    kernel, grid, b = context.kernel, context.grid, context.builder
    if len(kernel.stages) == 1:
        StageEmitter(context, kernel.stages[0]).emit(Team.of_grid(grid, kernel.stages[0].size))
        return
    longest = max(stage.size for stage in kernel.stages) // kernel.rows
    size = min(
        grid.most_threads,
        max(min(WARP, ceil_power_of_two(longest)), ceil_power_of_two(longest // _ELEMENTS_PER_THREAD)),
    )
    # No team is left without a row, so all of a block's threads reach every barrier.
    teams = math.gcd(kernel.rows, grid.most_threads // size)
    threads = grid.threads_for(teams * size)
    team = Team(grid, threads // teams)
    with grid.blocks(kernel.rows // teams, threads) as block:
        row, memory = block * teams + grid.thread // team.size, dict(context.memory)
        for value in kernel.outputs:
            memory[value] = replace(memory[value], invariant_within=b.region)
        for value in kernel.row_values:
            length = teams * value.array.size // kernel.rows
            pointer = grid.shared(length * value.array.element.size)
            memory[value] = Memory(pointer, value.array, length, block * length, b.region)
        for number, stage in enumerate(kernel.stages):
            if number:
                grid.barrier()
            StageEmitter(replace(context, memory=memory), stage, row, kernel.rows).emit(team)


class StageEmitter(StageBody[Context]):
    def emit(self, team: Team) -> None:
        if self._reductions:
            self._reduce(team, LoopSpace.of(self._dims, self._reduced, self._probe))
        else:
            map_loops(self._context, team, self._dims, self._probe, self._map)

    def _map(self, lanes: Lanes, at: Indices) -> None:
        self._step(lanes, self._in_domain(at), [])

    def _reduce(self, team: Team, space: LoopSpace) -> None:
        """A group of threads shares each result, and neighbouring threads read neighbouring elements. So in a row
        reduction a group's threads are neighbours, and in a column reduction the groups are interleaved."""
        b, axis = self._context.builder, _contiguous_axis(space)
        is_row, width = space.is_reduced[axis], vector_width(self._context, team, space, space.extents[axis])
        vectors = [extent // width if at == axis else extent for at, extent in enumerate(space.extents)]
        kept, reduced = collapse_axes(vectors, space.reduced), keep_axes(vectors, space.reduced)
        results, terms = math.prod(kept), math.prod(reduced)
        group = _group_size(team, is_row, results, terms)
        groups = team.size // group

        def point(outer: Indices, inner: Indices) -> tuple[Lanes, Indices]:
            at = add_indices(outer, inner)
            lanes, position = vector_at(b, at[axis], width)
            return lanes, self._in_domain(space.index(replace_position(at, axis, position)))

        with team.rounds(ceil_div(results, groups)) as round:
            member = team.member
            slot, rank = (member // group, member % group) if is_row else (member % groups, member // groups)
            result, zeros = round * groups + slot, self._zeros(1 if is_row else width)
            partial = [[b.variable(zero) for zero in values] for values in zeros]
            with only_below(b, result, results) as number:
                accumulators = self._accumulators(width, terms // group)
                with counted_loop(b, ceil_div(terms, group)) as step, only_below(b, step * group + rank, terms) as term:
                    self._step(*point(_unravel(number, kept, axis), _unravel(term, reduced, axis)), accumulators)
                for variables, accumulator in zip(partial, accumulators):
                    for variable, value in zip(variables, accumulator.total() if is_row else accumulator.per_lane()):
                        variable.set(value)

            # Threads with no result take part in the exchanges, but the reducer never sees their zeros.
            is_busy = Lanes(b).value(result) < results
            distances = doublings(1, group) if is_row else doublings(groups, groups * group)
            totals = [
                self._across_threads(accumulator, [variable.get() for variable in variables], distances, is_busy)
                for accumulator, variables in zip(accumulators, partial)
            ]
            with only_below(b, result, results) as number, only_below(b, rank, 1) as first:
                lanes, index = point(_unravel(number, kept, axis), _unravel(first, reduced, axis))
                self._finish(Lanes(b) if is_row else lanes, index, totals)

    def _zeros(self, lanes: int) -> list[list[Value]]:
        b, values = self._context.builder, self._context.kernel.values
        return [
            [b.constant(formats.register_type(value.array.element), 0, lanes) for value in values[reduction]]
            for reduction in self._reductions
        ]

    def _across_threads(
        self, accumulator: Accumulator, values: list[Value], distances: Sequence[int], is_busy: Value
    ) -> list[Value]:
        """A butterfly, which leaves the total with a group's first thread."""
        b, grid, lanes = self._context.builder, self._context.grid, values[0].lanes
        for distance in distances:
            theirs = grid.exchange(values, Lanes(b).value(grid.thread) ^ distance, distance)
            values = [b.splat(value, lanes) for value in accumulator.join(values, theirs, is_busy)]
        return values


def _contiguous_axis(space: LoopSpace) -> int:
    """The axis that most accesses run along; of several, the last."""
    accesses = space.footprint.loads + space.footprint.stores
    axes = reversed(range(len(space.extents)))
    return max(axes, key=lambda axis: sum(at.stride(space.variables[axis]) == 1 for at in accesses))


def _group_size(team: Team, is_row: bool, results: int, terms: int) -> int:
    """At most `terms`, since a thread without a seed starts from its first term."""
    to_fill = team.capacity // results
    if is_row:
        wanted = max(WARP, terms // _STEPS_PER_THREAD, to_fill)
    else:
        wanted = min(to_fill, team.size // min(WARP, ceil_power_of_two(results)))
    return floor_power_of_two(min(wanted, terms, team.size))


def _unravel(position: Index, dims: Sequence[int], fastest: int) -> Indices:
    """`delinearize`, with one axis moved to the end."""
    *others, last = delinearize(position, [*dims[:fastest], *dims[fastest + 1 :], dims[fastest]])
    return (*others[:fastest], last, *others[fastest:])
