"""The schedules of `dynamic-update-slice` and `scatter`, which work in place and loop over their updates alone.

    for each independent batch of a scatter, as a task:
        for each of the batch's windows, in order:
            if the window lies inside the target: combine it with the target, a vector at a time

Windows that may overlap are applied in order by one thread, so the result does not depend on the number of threads. A
scatter with a single window shares that window among the threads, as `dynamic-update-slice` does.
"""

import math

from emitters.cpu.context import CpuContext, parallel_loop, task_count
from emitters.cpu.vectorize import map_loops
from emitters.indexing.algebra import Indices, add_indices, variables_for
from emitters.kernel.loops import loop_nest
from emitters.kernel.updates import ScatterBatches, ScatterWindow, SliceUpdate


def emit_update_slice(context: CpuContext) -> int:
    """Emit a `dynamic-update-slice`, and return the number of tasks."""
    update = SliceUpdate(context)
    return map_loops(context, update.dims, update.probe, context.kernel.stages[0].cost, update.write)


def emit_scatter(context: CpuContext) -> int:
    """Emit a `scatter`, and return the number of tasks."""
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
    """Emit the loops that combine one window with the target, and return the number of tasks."""
    window = ScatterWindow(context, batch)
    with context.builder.when(window.fits):
        return map_loops(context, window.dims, window.probe, context.kernel.stages[0].cost, window.combine)
