"""`dynamic-update-slice` and `scatter`, which touch only what they update."""

import math

from emitters.cpu.context import CpuContext, parallel_loop, task_count
from emitters.cpu.vectorize import map_loops
from emitters.indexing.algebra import Indices, add_indices, variables_for
from emitters.kernel.loops import loop_nest
from emitters.kernel.updates import ScatterBatches, ScatterWindow, SliceUpdate


def emit_update_slice(context: CpuContext) -> int:
    update = SliceUpdate(context)
    return map_loops(context, update.dims, update.probe, context.kernel.stages[0].cost, update.write)


def emit_scatter(context: CpuContext) -> int:
    """Windows are applied one after another, in order, so the result is the same on any number of threads. Only
    windows of different batches, which never meet, go to different threads."""
    b, batches = context.builder, ScatterBatches.of(context.kernel.hero)
    if math.prod(batches.dims) == 1:
        return _apply_window(context, variables_for(batches.dims))
    with (
        parallel_loop(context, batches.independent_dims) as outer,
        loop_nest(b, batches.dims, batches.ordered_axes) as inner,
    ):
        _apply_window(context.serial(), add_indices(outer, inner))
    return task_count(batches.independent_dims)


def _apply_window(context: CpuContext, batch: Indices) -> int:
    window = ScatterWindow(context, batch)
    with context.builder.when(window.fits):
        return map_loops(context, window.dims, window.probe, context.kernel.stages[0].cost, window.combine)
