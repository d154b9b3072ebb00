"""Prefix scans. A warp walks along each line, so rewrites.py has first cut a long line into many short ones."""

import math

from emitters.gpu.context import Context
from emitters.gpu.device import WARP
from emitters.gpu.team import Team
from emitters.indexing.algebra import Index, delinearize
from emitters.indexing.index_maps import replace_position
from emitters.indexing.sizes import ceil_div, ceil_power_of_two, collapse_axes, doublings
from emitters.kernel.lanes import Lanes, index_below
from emitters.kernel.loops import counted_loop


def emit_scan(context: Context) -> None:
    b, grid, scan, scalar = context.builder, context.grid, context.kernel.hero, Lanes(context.builder)
    outputs = [context.memory[value] for value in context.kernel.outputs]
    arrays, initial, axis = scan.operands[: len(outputs)], scan.operands[len(outputs) :], scan.attributes["axis"]
    dims = arrays[0].array.dims
    length, line_dims = dims[axis], collapse_axes(dims, [axis])
    lines = math.prod(line_dims)
    # Where lines lie side by side, it is a thread for each that coalesces.
    group = 1 if math.prod(dims[axis + 1 :]) >= WARP else min(WARP, grid.most_threads, ceil_power_of_two(length))
    team = Team.of_grid(grid, lines * group)

    def clamped(index: Index, extent: int) -> Index:
        """Every thread has to take part in the shuffles, so those past the end repeat the last one's work."""
        return index if index.high < extent else index_below(extent, b.minimum(scalar.value(index), extent - 1))

    with team.rounds(ceil_div(lines * group, team.size)) as round:
        line, rank = round * (team.size // group) + team.member // group, team.member % group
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
