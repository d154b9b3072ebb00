"""The GPU's schedule for `prefix-scan`: a cumulative sum, maximum or other reduction along one axis.

A line is the elements along that axis at one index of the others. A group of threads, at most a warp, walks each:

    total = the initial value
    for each stretch of the line, with an element for each thread:
        scan the stretch across the group, in log2(group) steps of shuffle and combine
        store combine(total, element), and take the last thread's result as the new total

A line is never shared among warps, so `rewrites.py` first cuts a long line into many short ones where it can.
"""

import math

from emitters.gpu.context import GpuContext
from emitters.gpu.device import WARP
from emitters.gpu.team import Team
from emitters.indexing.algebra import Index, delinearize
from emitters.indexing.index_maps import replace_position
from emitters.indexing.sizes import ceil_div, ceil_power_of_two, collapse_axes, doublings
from emitters.kernel.lanes import Lanes, index_below
from emitters.kernel.loops import counted_loop


def emit_scan(context: GpuContext) -> None:
    b, grid, scan, scalar = context.builder, context.grid, context.kernel.hero, Lanes(context.builder)
    outputs = [context.memory[value] for value in context.kernel.outputs]
    arrays, initial = scan.operands[: len(outputs)], scan.operands[len(outputs) :]
    axis, dims = scan.attributes["axis"], arrays[0].array.dims
    length, line_dims = dims[axis], collapse_axes(dims, [axis])
    lines = math.prod(line_dims)
    # If a warp's worth of lines lie side by side in memory, accesses coalesce when each thread takes a whole line.
    group = 1 if math.prod(dims[axis + 1 :]) >= WARP else min(WARP, grid.max_block_threads, ceil_power_of_two(length))
    team = Team.of_grid(grid, lines * group)

    def clamped(index: Index, extent: int) -> Index:
        """Clamp `index` below `extent`. Threads past the end must join the shuffles, so they repeat the last one."""
        return index if index.high < extent else index_below(extent, b.minimum(scalar.value(index), extent - 1))

    with team.rounds(ceil_div(lines * group, team.size)) as round:
        line = round * (team.size // group) + team.member // group
        rank = team.member % group
        thread, start = scalar.value(grid.thread), delinearize(clamped(line, lines), line_dims)
        totals = [b.variable(value) for value in context.emitter().values(initial, ())]
        with counted_loop(b, ceil_div(length, group)) as step:
            position = step * group + rank
            index = replace_position(start, axis, clamped(position, length))
            values = context.emitter().values(arrays, index)
            for distance in doublings(1, group):
                has_earlier = scalar.value(rank) >= distance
                earlier = grid.exchange(values, thread - distance, distance)
                joined = context.nested.call(scan.calls[0], [*earlier, *values], has_earlier)
                values = [b.select(has_earlier, new, old) for new, old in zip(joined, values)]
            values = context.nested.call(scan.calls[0], [*(total.get() for total in totals), *values])
            with b.when((scalar.value(line) < lines) & (scalar.value(position) < length)):
                for output, value in zip(outputs, values):
                    output.write(scalar, index, value)
            last = grid.exchange(values, thread | (group - 1), group // 2) if group > 1 else values
            for total, value in zip(totals, last):
                total.set(value)
