"""The schedules of `dynamic-update-slice` and `scatter`, which work in place and loop over their updates alone.

    for each independent set of windows, as a task:
        for each of its windows, in order:
            if the window lies inside the target: combine it with the target, a vector at a time

Windows that may overlap are applied in order by one thread, so the result does not depend on the number of threads. A
scatter with a single window shares that window among the threads, as `dynamic-update-slice` does.
`scatter_elements.py` has the loops for many windows of one element.
"""

import math

from emitters.cpu.context import CpuContext, parallel_loop, task_count
from emitters.cpu.scatter_elements import apply_in_chunks, emit_halves, is_chunked, is_halved
from emitters.cpu.vectorize import map_loops
from emitters.indexing.algebra import ZERO, Indices, add_indices, variables_for
from emitters.indexing.footprint import Footprint
from emitters.indexing.index_maps import window_offsets
from emitters.indexing.sizes import collapse_axes, keep_axes
from emitters.kernel.lanes import Lanes
from emitters.kernel.loops import loop_nest
from emitters.kernel.updates import ScatterBatches, ScatterWindow, SliceUpdate
from emitters.planning.kernels import Kernel

_CYCLES_PER_WINDOW = 3


def emit_update_slice(context: CpuContext) -> int:
    """Emit a `dynamic-update-slice`, and return the number of tasks."""
    update = SliceUpdate(context)
    return map_loops(context, update.dims, update.probe, context.kernel.stages[0].cost, update.write)


def emit_scatter(context: CpuContext) -> int:
    """Emit a `scatter`, and return the number of tasks."""
    b, scatter = context.builder, context.kernel.hero
    batches = ScatterBatches.of(scatter)
    if math.prod(batches.dims) == 1:
        return _apply_window(context, variables_for(batches.dims))
    if is_halved(context):
        return emit_halves(context)
    ordered_dims = keep_axes(batches.dims, batches.ordered_axes)
    with parallel_loop(context, batches.independent_dims) as outer:
        if "fills" in scatter.attributes:
            _fill(context.serial(), outer)
        if is_chunked(context.kernel, math.prod(ordered_dims)):
            apply_in_chunks(context, outer, ordered_dims)
        else:
            with loop_nest(b, ordered_dims) as inner:
                _apply_window(context.serial(), add_indices(outer, inner))
    return task_count(batches.independent_dims)


def scatter_cycles(kernel: Kernel, lanes: int) -> float:
    """Return roughly the cycles that a scatter takes on one core, with that many `lanes` in a vector."""
    scatter = kernel.hero
    target, updates = scatter.operands[0].array, scatter.operands[-1].array
    windows = math.prod(ScatterBatches.of(scatter).dims)
    filled = target.size if "fills" in scatter.attributes else 0
    return _CYCLES_PER_WINDOW * windows + (updates.size * (kernel.stages[0].cost + 4) + 4 * filled) / lanes


def _fill(context: CpuContext, batch: Indices) -> None:
    """Copy to the result the slice of the target that one `batch` of windows updates."""
    numbers, target = context.kernel.hero.attributes, context.kernel.hero.operands[0]
    batching = dict(zip(numbers["input_batching_dims"], numbers["scatter_indices_batching_dims"]))
    within = [ZERO] * (target.array.rank - len(batching))
    corner = window_offsets(within, batch, (), batching, numbers["index_vector_dim"])
    output = context.memory[context.kernel.outputs[0]]

    def probe(at: Indices) -> Footprint:
        footprint = Footprint.of([(target, add_indices(at, corner))], context.memory)
        footprint.stores = [output.position(add_indices(at, corner))]
        return footprint

    def copy(lanes: Lanes, at: Indices) -> None:
        output.write(lanes, add_indices(at, corner), context.emitter(lanes).value(target, add_indices(at, corner)))

    map_loops(context, collapse_axes(target.array.dims, batching), probe, 0, copy)


def _apply_window(context: CpuContext, batch: Indices) -> int:
    """Emit the loops that combine one window with the target, and return the number of tasks."""
    window = ScatterWindow(context, batch)
    with context.builder.when(window.fits):
        return map_loops(context, window.dims, window.probe, context.kernel.stages[0].cost, window.combine)
