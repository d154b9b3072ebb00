"""The schedules of `dynamic-update-slice` and `scatter`, which work in place and loop over their updates alone.

    for each independent set of windows, as a task:
        for each of its windows, in order:
            if the window lies inside the target: combine it with the target, a vector at a time

Windows that may overlap are applied in order by one thread, so the result does not depend on the number of threads. A
scatter with a single window shares that window among the threads, as `dynamic-update-slice` does.

Windows of one element cannot be applied in lanes, since two of them may meet. If their positions and values are costly,
those are computed in lanes all the same, a chunk at a time, and a scalar loop then applies the chunk.
"""

import math
from collections.abc import Sequence

from emitters.cpu.context import CpuContext, parallel_loop, task_count
from emitters.cpu.vectorize import map_loops, part_bounds
from emitters.indexing.algebra import ZERO, Index, Indices, add_indices, delinearize, variables_for
from emitters.indexing.footprint import Footprint
from emitters.indexing.index_maps import window_offsets
from emitters.indexing.sizes import ceil_div, collapse_axes, keep_axes
from emitters.kernel.elements import formats
from emitters.kernel.ir.types import I32
from emitters.kernel.lanes import Lanes
from emitters.kernel.loops import counted_loop, loop_nest, packed_loop
from emitters.kernel.updates import ScatterBatches, ScatterWindow, SliceUpdate, scatter_window_dims
from emitters.planning.kernels import Kernel

_CYCLES_PER_WINDOW = 3
_CHUNK_VECTORS = 16
_FEWEST_CHUNKED_ELEMENTS = 16
_LEAST_CHUNKED_COST = 18
"""An element's position and value take this many machine operations before a detour through the stack repays itself."""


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
    ordered_dims = keep_axes(batches.dims, batches.ordered_axes)
    with parallel_loop(context, batches.independent_dims) as outer:
        if "fills" in scatter.attributes:
            _fill(context.serial(), outer)
        if _is_chunked(context.kernel, math.prod(ordered_dims)):
            _apply_elements(context, outer, ordered_dims)
        else:
            with loop_nest(b, ordered_dims) as inner:
                _apply_window(context.serial(), add_indices(outer, inner))
    return task_count(batches.independent_dims)


def scatter_cycles(kernel: Kernel, lanes: int) -> float:
    """Return roughly the cycles that a scatter takes on one core, with that many `lanes` in a vector."""
    scatter = kernel.hero
    target, updates, windows = (
        scatter.operands[0].array,
        scatter.operands[-1].array,
        math.prod(ScatterBatches.of(scatter).dims),
    )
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


def _is_chunked(kernel: Kernel, ordered_windows: int) -> bool:
    """Return whether a scatter's windows are single elements, which are worth computing in lanes."""
    scatter = kernel.hero
    has_offsets_of_32_bits = scatter.operands[0].array.size < 1 << 31
    is_worthwhile = ordered_windows >= _FEWEST_CHUNKED_ELEMENTS and kernel.stages[0].cost >= _LEAST_CHUNKED_COST
    return is_worthwhile and has_offsets_of_32_bits and math.prod(scatter_window_dims(scatter)) == 1


def _apply_elements(context: CpuContext, outer: Indices, dims: Sequence[int]) -> None:
    """Apply, in order, the windows of one element that lie within `dims` of the window `outer`.

    The lanes take whole rows of as many last axes as fit in a vector. Chunks are cut along the `axis` before those.
    """
    b, width = context.builder, context.lanes_of(4)
    axis = next(at for at in range(len(dims)) if math.prod(dims[at + 1 :]) <= width)
    row = math.prod(dims[axis + 1 :])
    advance, total = width // row * row, dims[axis] * row
    vectors, chunk = ceil_div(total, advance), _Chunk(context, _CHUNK_VECTORS * width)
    with loop_nest(b, [*dims[:axis], ceil_div(vectors, _CHUNK_VECTORS)]) as (*leading, number):
        first, end = part_bounds(Lanes(b).value(number), _CHUNK_VECTORS, vectors)

        def stage(lanes: Lanes, position: Index) -> None:
            batch = add_indices(outer, (*leading, *delinearize(position, dims[axis:])))
            chunk.stage(lanes, batch, position - lanes.index - number * (_CHUNK_VECTORS * advance))

        packed_loop(b, dims[axis], row, width, stage, (first, end))
        with counted_loop(b, chunk.size, 0, b.minimum(end * advance, total) - first * advance) as at:
            chunk.apply(at)


class _Chunk:
    """Up to `size` updates on the stack, each with its offset in the target. A negative offset marks one to skip."""

    def __init__(self, context: CpuContext, size: int) -> None:
        self._context, self.size = context, size
        self._outputs = [context.memory[value] for value in context.kernel.outputs]
        self._types = [I32, *(formats.memory_type(output.shape.element) for output in self._outputs)]
        self._columns = [context.builder.stack(size * type.size) for type in self._types]

    def stage(self, lanes: Lanes, batch: Indices, place: Index) -> None:
        """Compute the window `batch` in each lane, and keep them from `place` on."""
        b, emitter = lanes.builder, self._context.emitter(lanes)
        window = ScatterWindow(self._context, batch, emitter)
        source, target = window.place(variables_for(window.dims))
        offset = b.select(window.fits, lanes.value(self._outputs[0].position(target)).to(I32), -1)
        updates = zip(emitter.values(window.updates, source), self._outputs)
        values = [offset, *(formats.to_memory(value, output.shape.element) for value, output in updates)]
        for column, value in zip(self._columns, values):
            b.store(b.offset(column, lanes.value(place), value.type), b.splat(value, lanes.count))

    def apply(self, at: Index) -> None:
        """Combine one update with the target."""
        b, context, elements = self._context.builder, self._context, [each.shape.element for each in self._outputs]
        place = Lanes(b).value(at)
        offset, *updates = (
            b.load(b.offset(column, place, type), type) for column, type in zip(self._columns, self._types)
        )
        with b.when(offset >= 0):
            addresses = [b.offset(output.pointer, offset, new.type) for output, new in zip(self._outputs, updates)]
            old = [b.load(address, new.type) for address, new in zip(addresses, updates)]
            arguments = list(map(formats.from_memory, [*old, *updates], elements * 2))
            results = context.nested.call(context.kernel.hero.calls[0], arguments)
            for address, result, element in zip(addresses, results, elements):
                b.store(address, formats.to_memory(result, element))
