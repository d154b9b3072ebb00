"""The loops of a `scatter` whose windows are single elements.

Such windows cannot be applied in lanes, since two of them may meet. But their offsets and values can be computed in
lanes, a *chunk* at a time, and a scalar loop then applies the chunk in order.

Two threads can share one such scatter by taking a half of the target each. Both compute every chunk, and keep only the
updates to their own half. Each element still gets its updates in order, so the result is that of a single thread.
"""

import math
from collections.abc import Sequence

from emitters.cpu.compress import compressed, count_true
from emitters.cpu.context import CpuContext, parallel_loop
from emitters.cpu.vectorize import part_bounds
from emitters.indexing.algebra import ZERO, Index, Indices, add_indices, delinearize, variables_for
from emitters.indexing.sizes import ceil_div
from emitters.kernel.elements import formats
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import I32, I64
from emitters.kernel.lanes import Lanes
from emitters.kernel.loops import loop_nest, packed_loop, vector_loop
from emitters.kernel.updates import ScatterBatches, ScatterWindow, scatter_window_dims
from emitters.planning.kernels import Kernel

_CHUNK_VECTORS = 16
_FEWEST_CHUNKED_ELEMENTS = 16
_LEAST_CHUNKED_COST = 18
"""An element's position and value take this many machine operations before a detour through the stack repays itself."""
_FEWEST_HALVED_ELEMENTS = 1 << 14
"""A scatter is shared by halves if it has this many updates, and its target this many elements."""


def is_chunked(kernel: Kernel, ordered_windows: int) -> bool:
    """Return whether a scatter's windows are single elements, which are worth computing in lanes."""
    is_costly = kernel.stages[0].cost >= _LEAST_CHUNKED_COST or any(each.opcode == "gather" for each in kernel.body())
    return ordered_windows >= _FEWEST_CHUNKED_ELEMENTS and is_costly and _has_single_elements(kernel)


def is_halved(context: CpuContext) -> bool:
    """Return whether two threads should share a scatter. Picking out their updates is quick only with AVX-512."""
    kernel, batches = context.kernel, ScatterBatches.of(context.kernel.hero)
    if not context.task_range or not context.builder.machine.has_avx512 or math.prod(batches.independent_dims) > 1:
        return False
    is_large = min(math.prod(batches.dims), kernel.outputs[0].array.size) >= _FEWEST_HALVED_ELEMENTS
    return is_large and _has_single_elements(kernel) and all(each.array.element.size >= 4 for each in kernel.outputs)


def _has_single_elements(kernel: Kernel) -> bool:
    """Return whether each window is one element, whose offset fits in 32 bits."""
    return math.prod(scatter_window_dims(kernel.hero)) == 1 and kernel.outputs[0].array.size < 1 << 31


def emit_halves(context: CpuContext) -> int:
    """Emit a scatter with a task for each half of its target, and return the number of tasks."""
    b, scatter, output = context.builder, context.kernel.hero, context.memory[context.kernel.outputs[0]]
    dims, width = ScatterBatches.of(scatter).dims, context.lanes_of(output.shape.element.size)
    vectors = ceil_div(output.size, width)

    def fill(lanes: Lanes, position: Index) -> None:
        at = delinearize(position, output.shape.dims)
        output.write(lanes, at, context.emitter(lanes).value(scatter.operands[0], at))

    with parallel_loop(context, [2]) as (half,):
        first, end = part_bounds(Lanes(b).value(half), ceil_div(vectors, 2), vectors)
        if "fills" in scatter.attributes:
            vector_loop(b, output.size, width, fill, (first, end))
        bounds = (first * width).to(I32), b.minimum(end * width, output.size).to(I32)
        apply_in_chunks(context, (ZERO,) * len(dims), dims, bounds)
    return 2


def apply_in_chunks(
    context: CpuContext, outer: Indices, dims: Sequence[int], bounds: tuple[Value, Value] | None = None
) -> None:
    """Apply, in order, the windows within `dims` of the window `outer`, or those whose offsets lie between `bounds`.

    The lanes take whole rows of as many last axes as fit in a vector. Chunks are cut along the `axis` before those.
    """
    b, width = context.builder, context.lanes_of(max(4, *(each.array.element.size for each in context.kernel.outputs)))
    axis = next(at for at in range(len(dims)) if math.prod(dims[at + 1 :]) <= width)
    row = math.prod(dims[axis + 1 :])
    advance, total = width // row * row, dims[axis] * row
    vectors = ceil_div(total, advance)
    with loop_nest(b, [*dims[:axis], ceil_div(vectors, _CHUNK_VECTORS)]) as (*leading, number):
        first, end = part_bounds(Lanes(b).value(number), _CHUNK_VECTORS, vectors)
        chunk, length = _Chunk(context, _CHUNK_VECTORS * width), b.variable(b.constant(I64, 0))

        def stage(lanes: Lanes, position: Index) -> None:
            values = chunk.computed(lanes, add_indices(outer, (*leading, *delinearize(position, dims[axis:]))))
            if bounds:
                is_kept = lanes.among((values[0] >= bounds[0]) & (values[0] < bounds[1]))
                values = [compressed(value, is_kept) for value in values]
            chunk.store(length.get(), values)
            length.set(length.get() + (count_true(is_kept) if bounds else advance))

        packed_loop(b, dims[axis], row, width, stage, (first, end))
        with b.loop(0, b.minimum(length.get(), total - first * advance)) as at:
            chunk.apply(at)


class _Chunk:
    """Up to `size` updates on the stack, each with its offset in the target. A negative offset marks one to skip."""

    def __init__(self, context: CpuContext, size: int) -> None:
        self._context, self._b = context, context.builder
        self._outputs = [context.memory[value] for value in context.kernel.outputs]
        self._elements = [output.shape.element for output in self._outputs]
        self._types = [I32, *map(formats.memory_type, self._elements)]
        self._columns = [context.builder.stack(size * type.size) for type in self._types]

    def computed(self, lanes: Lanes, batch: Indices) -> list[Value]:
        """Return the offset of each lane's window `batch`, and then its value for each result."""
        b, emitter = self._b, self._context.emitter(lanes)
        window = ScatterWindow(self._context, batch, emitter)
        source, target = window.place(variables_for(window.dims))
        offset = b.select(window.fits, lanes.value(self._outputs[0].position(target)).to(I32), -1)
        updates = map(formats.to_memory, emitter.values(window.updates, source), self._elements)
        return [b.splat(value, lanes.count) for value in (offset, *updates)]

    def store(self, at: Value, values: Sequence[Value]) -> None:
        for column, value in zip(self._columns, values):
            self._b.store(self._b.offset(column, at, value.type), value)

    def apply(self, at: Value) -> None:
        """Combine one update with the target."""
        b, context = self._b, self._context
        offset, *updates = (b.load(b.offset(each, at, type), type) for each, type in zip(self._columns, self._types))
        with b.when(offset >= 0):
            addresses = [b.offset(output.pointer, offset, new.type) for output, new in zip(self._outputs, updates)]
            old = [b.load(address, new.type) for address, new in zip(addresses, updates)]
            arguments = list(map(formats.from_memory, [*old, *updates], self._elements * 2))
            results = context.nested.call(context.kernel.hero.calls[0], arguments)
            for address, result, element in zip(addresses, results, self._elements):
                b.store(address, formats.to_memory(result, element))
