"""The GPU's schedule for kernels that are made of elementwise loops and reductions.

A kernel of one stage spreads that stage over the whole launch. A kernel of several, such as a softmax, gives each row
to a team, which is anything from part of a warp to a whole block:

    for each row, on one team:
        copy to shared memory the inputs that several stages read, and those that all the block's rows share
        for each stage, with a barrier between stages:
            the stage's loops over this row, which keep in shared memory the values that only later stages read

A stage without reductions is scheduled by `maps.py` or `stencils.py`. In a reduction, a group of threads shares each
result:

    each thread folds every group-th term into an accumulator of its own
    the group combines its accumulators in a butterfly, by warp shuffles and then through shared memory
    the group's first thread stores the result
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from emitters.gpu.context import GpuContext
from emitters.gpu.device import VECTOR_BYTES, WARP
from emitters.gpu.grid import BLOCK_THREADS
from emitters.gpu.maps import map_loops, vector_width
from emitters.gpu.stencils import find_halos, stencil_loops
from emitters.gpu.team import Team, only_below, vector_at
from emitters.hlo.module import Instruction
from emitters.indexing.algebra import ZERO, Index, Indices, add_indices, delinearize, variables_for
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

_ELEMENTS_PER_THREAD = 8
"""A row gets more than a warp only if each thread still has about this many of its elements."""
_STEPS_PER_THREAD = 4
"""A row reduction gets more than a warp if each thread still folds this many vectors, or if the device has room."""
_MOST_BYTES_WITH_COPIES = 40 << 10
"""Copies of inputs may fill shared memory up to here. The rest is for the exchanges of reductions."""


def emit_stages(context: GpuContext) -> None:
    kernel, grid, b = context.kernel, context.grid, context.builder
    if len(kernel.stages) == 1:
        _GpuStage(context, kernel.stages[0]).emit(Team.of_grid(grid, kernel.stages[0].size))
        return
    row_length = max(stage.size for stage in kernel.stages) // kernel.rows
    within_warp = min(WARP, ceil_power_of_two(row_length))
    size = min(grid.max_block_threads, max(within_warp, ceil_power_of_two(row_length // _ELEMENTS_PER_THREAD)))
    # An input as long as a row, such as a gain, is most likely read whole by every row.
    common = [x for x in kernel.inputs if not kernel.pointwise[x] and x.array.size == row_length >= WARP]
    while common and size > WARP and _has_room_for_rows(context, 2 * grid.max_block_threads // size, common):
        size //= 2
    # The teams of a block divide the rows evenly, so no team lacks a row and every thread reaches every barrier.
    teams = math.gcd(kernel.rows, grid.max_block_threads // size)
    threads = grid.threads_for(teams * size)
    team = Team(grid, threads // teams)
    with grid.blocks(kernel.rows // teams, threads) as block:
        row = block * teams + grid.thread // team.size
        memory = dict(context.memory)
        # A stage reads an output only after an earlier stage has finished the row, so those loads can be shared.
        for value in kernel.outputs:
            memory[value] = replace(memory[value], invariant_within=b.region)
        for value in kernel.row_values:
            length = teams * value.array.size // kernel.rows
            pointer = grid.shared(length * value.array.element.size)
            memory[value] = Memory(pointer, value.array, length, block * length, b.region)
        copies = _copy_reread_inputs(
            context, Team(grid, threads), block, kernel.rows // teams, common if teams > 1 else []
        )
        memory |= copies
        for number, stage in enumerate(kernel.stages):
            if number or copies:
                grid.barrier()
            _GpuStage(replace(context, memory=memory), stage, row, kernel.rows).emit(team)


def _has_room_for_rows(context: GpuContext, rows: int, common: Sequence[Instruction]) -> bool:
    """Return whether blocks of so many `rows` would fill the device, and hold their copies in shared memory."""
    kernel = context.kernel
    own = [*kernel.row_values, *(value for value in kernel.inputs if kernel.pointwise[value])]
    size = sum(value.array.nbytes for value in own) * rows // kernel.rows + sum(value.array.nbytes for value in common)
    fills = kernel.rows % rows == 0 and kernel.rows // rows >= context.builder.machine.multiprocessors
    return fills and size <= _MOST_BYTES_WITH_COPIES


def _copy_reread_inputs(
    context: GpuContext, team: Team, block: Index, blocks: int, common: Sequence[Instruction]
) -> dict[Instruction, Memory]:
    """Copy this block's rows of each input that several stages read, and all of the `common` ones. Return the copies.

    All the loads are then in flight at once, and no later stage depends on the cache. What has no room is left out.
    """
    b, kernel, copies = context.grid.builder, context.kernel, dict[Instruction, Memory]()
    sources = [_GpuStage(context, stage).sources() for stage in kernel.stages] if team.size > 1 else []
    reread = [value for value in kernel.inputs if kernel.pointwise[value] and sum(value in x for x in sources) > 1]
    for value in [*reread, *common]:
        length = value.array.size // (1 if value in common else blocks)
        origin = ZERO if value in common else block * length
        size = length * value.array.element.size
        if size % VECTOR_BYTES == 0 and b.function.shared_bytes + size <= _MOST_BYTES_WITH_COPIES:
            source, pointer = context.memory[value].address(Lanes(b), origin), context.grid.shared(size)
            with team.each(size // VECTOR_BYTES) as vector:
                offset = Lanes(b).value(vector * VECTOR_BYTES)
                b.copy_async(b.offset(pointer, offset), b.offset(source, offset), VECTOR_BYTES)
            copies[value] = Memory(pointer, value.array, length, origin, b.region)
    if copies:
        b.commit_copies()
        b.wait_for_copies()
    return copies


class _GpuStage(StageBody[GpuContext]):
    """Emits the loops in which a team computes one stage, over its whole domain or over one row of it."""

    def sources(self) -> list[Instruction]:
        """Return the arrays that the stage loads from."""
        return self._probe(variables_for(self._dims)).sources

    def emit(self, team: Team) -> None:
        if self._reductions:
            self._reduce(team, LoopSpace.of(self._dims, self._reduced, self._probe))
            return
        if team.spans_grid and team.size == BLOCK_THREADS:
            space = LoopSpace.of(self._dims, (), self._probe)
            if halos := find_halos(self._context, space, self._probe):
                stencil_loops(self._context, space, self._probe, halos, self._map_in)
                return
        map_loops(self._context, team, self._dims, self._probe, self._map)

    def _map_in(self, context: GpuContext, lanes: Lanes, at: Indices) -> None:
        _GpuStage(context, self._stage)._map(lanes, at)

    def _map(self, lanes: Lanes, at: Indices) -> None:
        self._step(lanes, self._in_domain(at), [])

    def _reduce(self, team: Team, space: LoopSpace) -> None:
        """Emit a stage that has reductions.

        Neighbouring threads must read neighbouring elements. In a row reduction, whose contiguous axis is reduced, the
        threads of a group are therefore neighbours. In a column reduction, neighbouring threads belong to different
        groups.
        """
        b, axis = self._context.builder, _contiguous_axis(space)
        is_row = space.is_reduced[axis]
        width = vector_width(self._context, team, space, space.extents[axis])
        # From here on the contiguous axis is counted in vectors, and so are the results or the terms along it.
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
            # `slot` is the thread's group within the team, and `rank` its place within that group.
            slot, rank = (member // group, member % group) if is_row else (member % groups, member // groups)
            result = round * groups + slot
            zeros = self._zeros(1 if is_row else width)
            partial = [[b.variable(zero) for zero in values] for values in zeros]
            with only_below(b, result, results) as number:
                in_order = len(space.reduced) == 1
                accumulators = [
                    self._accumulator(each, width, terms // group, in_order=in_order) for each in self._reductions
                ]
                for start, count in _runs_of_steps(terms, group):
                    with counted_loop(b, count) as step, only_below(b, (step + start) * group + rank, terms) as term:
                        self._step(*point(_unravel(number, kept, axis), _unravel(term, reduced, axis)), accumulators)
                for variables, accumulator in zip(partial, accumulators):
                    for variable, value in zip(variables, accumulator.total() if is_row else accumulator.per_lane()):
                        variable.set(value)

            # Threads past the last result must still join the exchanges. They hold zeros, and their reducer is masked.
            has_result = Lanes(b).value(result) < results
            distances = doublings(1, group) if is_row else doublings(groups, groups * group)
            totals = [
                self._across_threads(accumulator, [variable.get() for variable in variables], distances, has_result)
                for accumulator, variables in zip(accumulators, partial)
            ]
            with only_below(b, result, results) as number, only_below(b, rank, 1) as first:
                lanes, index = point(_unravel(number, kept, axis), _unravel(first, reduced, axis))
                self._finish(Lanes(b) if is_row else lanes, index, totals)

    def _zeros(self, lanes: int) -> list[list[Value]]:
        """Return a zero for each result of each reduction."""
        b, values = self._context.builder, self._context.kernel.values
        return [
            [b.constant(formats.register_type(value.array.element), 0, lanes) for value in values[reduction]]
            for reduction in self._reductions
        ]

    def _across_threads(
        self, accumulator: Accumulator, values: list[Value], distances: Sequence[int], has_result: Value
    ) -> list[Value]:
        """Combine a group's partial `values` in a butterfly. The group's first thread ends with the total."""
        b, grid, lanes = self._context.builder, self._context.grid, values[0].lanes
        for distance in distances:
            theirs = grid.exchange(values, Lanes(b).value(grid.thread) ^ distance, distance)
            values = [b.splat(value, lanes) for value in accumulator.join(values, theirs, has_result)]
        return values


def _runs_of_steps(terms: int, group: int) -> list[tuple[int, int]]:
    """Return the first step and the number of steps of each loop in which a group folds its terms.

    A long loop leaves its ragged last step to another. It then has no branch, so ptxas can overlap several loads.
    """
    whole, rest = divmod(terms, group)
    return [(0, whole), (whole, 1)] if rest and whole > _STEPS_PER_THREAD else [(0, ceil_div(terms, group))]


def _contiguous_axis(space: LoopSpace) -> int:
    """Return the axis along which the most accesses are contiguous. The innermost axis wins a tie."""
    accesses = space.footprint.loads + space.footprint.stores
    axes = reversed(range(len(space.extents)))
    return max(axes, key=lambda axis: sum(at.stride(space.variables[axis]) == 1 for at in accesses))


def _group_size(team: Team, is_row: bool, results: int, terms: int) -> int:
    """Return how many threads share each of `results`, which have `terms` terms each.

    A column reduction keeps up to a warp of different results side by side, so that its loads coalesce. No group has
    more threads than terms, because a thread whose accumulator has no seed starts from its first term.
    """
    to_fill = team.capacity // results
    if is_row:
        wanted = max(WARP, terms // _STEPS_PER_THREAD, to_fill)
    else:
        wanted = min(to_fill, team.size // min(WARP, ceil_power_of_two(results)))
    return floor_power_of_two(min(wanted, terms, team.size))


def _unravel(position: Index, dims: Sequence[int], fastest: int) -> Indices:
    """Return the index of `position` in `dims`, in an order in which the axis `fastest` varies fastest."""
    *others, last = delinearize(position, [*dims[:fastest], *dims[fastest + 1 :], dims[fastest]])
    return (*others[:fastest], last, *others[fastest:])
