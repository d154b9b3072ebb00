"""The schedule of a *lanewise* `matmul`: a batch of inner products, with a different one in each lane.

A depthwise convolution is such a batch, and so is the gradient of its filter. The lanes run along the last dimension of
the batch, the channels. A register tile takes a few neighbouring results along the dimensions before that, so that
their sums do not wait for each other and share the loads that their windows have in common:

    for each tile and each chunk of the channels, as tasks:
        for each vector of the chunk:
            for each step of k, with a short last dimension unrolled:
                for each point of the tile: sums[point] += left[point, step] * right[point, step]
            for each point of the tile: apply the epilogue to sums[point], and store the results
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack

from emitters.cpu.context import ENOUGH_TASKS, CpuContext, parallel_loop, task_count
from emitters.cpu.vectorize import part_bounds
from emitters.hlo.module import Instruction
from emitters.indexing.algebra import ZERO, Index, Indices, add_indices, linearize
from emitters.indexing.index_maps import VIEWS, replace_position
from emitters.indexing.sizes import ceil_div
from emitters.kernel.elements import formats
from emitters.kernel.ir.builder import Value
from emitters.kernel.lanes import Lanes, index_below
from emitters.kernel.loops import counted_loop, lanes_for, loop_nest, points, vector_loop
from emitters.kernel.stage import StageBody

_SUMS = 8
"""This many vectors of sums keep two multipliers busy, and leave registers for a row of the filter."""
_MOST_UNROLLED_STEPS = 7
_SHORTEST_CHUNK = 128
"""A task takes at least this many channels, which are a few whole cache lines."""


def emit_lanewise(context: CpuContext) -> int:
    """Emit a lanewise `matmul` with its epilogue, and return the number of tasks."""
    return _LanewiseSchedule(context).emit()


class _LanewiseSchedule:
    def __init__(self, context: CpuContext) -> None:
        self._context, self._b, hero = context, context.builder, context.kernel.hero
        *self._dims, self._channels = hero.array.dims
        self._k_dims = hero.operands[0].array.dims[hero.array.rank :]
        self._type = formats.memory_type(hero.array.element)
        self._unrolled = self._k_dims[-1] if self._k_dims[-1] <= _MOST_UNROLLED_STEPS else 1
        lanes = lanes_for(self._channels, context.lanes_of(self._type.size))
        vectors = self._tile_vectors(hero.operands[1])
        while vectors > 1 and self._channels % (vectors * lanes):
            vectors //= 2
        self._width, self._tile = vectors * lanes, _tile_dims(self._dims, _SUMS // vectors)
        self._sums = context.scratch.take(math.prod(self._tile) * self._width * self._type.size)

    def _tile_vectors(self, image: Instruction) -> int:
        """Return how many vectors of channels a tile should have at each of its points.

        More vectors share the tests and the addresses of their loads. More points share the loads themselves, if their
        windows overlap enough.
        """
        if self._unrolled == 1:  # The points then share only the left operand.
            return 2 if self._dims[-1] <= _SUMS // 2 else 1
        origin = (ZERO,) * image.array.rank
        neighbour = replace_position(origin, len(self._dims) - 1, ZERO + 1)
        stride = math.dist(_offset(image, neighbour), _offset(image, origin))
        return 1 if self._unrolled >= 4 * stride else 2 if self._unrolled >= 2 * stride else 4

    def emit(self) -> int:
        b, vectors = self._b, ceil_div(self._channels, self._width)
        tiles = list(map(ceil_div, self._dims, self._tile))
        chunk = max(ceil_div(_SHORTEST_CHUNK, self._width), ceil_div(vectors * math.prod(tiles), ENOUGH_TASKS))
        tasks = [*tiles, ceil_div(vectors, chunk)]
        with parallel_loop(self._context, tasks) as (*tile, part):
            corner = tuple(map(self._corner, tile, self._tile, self._dims))

            def vector(lanes: Lanes, channel: Index) -> None:
                self._multiply(lanes, corner, channel)
                self._finish(lanes, tile, corner, channel)

            steps = part_bounds(Lanes(b).value(part), chunk, vectors) if tasks[-1] > 1 else None
            vector_loop(b, self._channels, self._width, vector, steps)
        return task_count(tasks)

    def _corner(self, number: Index, length: int, extent: int) -> Index:
        """Return where a tile starts along one dimension. The last is moved back to fit, so that it needs no mask."""
        if extent % length == 0:
            return number * length
        return index_below(extent - length + 1, self._b.minimum(Lanes(self._b).value(number * length), extent - length))

    def _multiply(self, lanes: Lanes, corner: Indices, channel: Index) -> None:
        """Compute a tile's sums, and store them in scratch."""
        b, (lhs, rhs), k_dims = self._b, self._context.kernel.hero.operands, self._k_dims
        sums = {point: b.variable(b.constant(self._type, 0, lanes.count)) for point in points(self._tile)}
        with loop_nest(b, (*k_dims[:-1], k_dims[-1] // self._unrolled)) as (*outer, last):
            emitter = self._context.emitter(lanes)
            terms = [
                (point, (*add_indices(corner, point), channel, *outer, last + step))
                for point in sums
                for step in range(self._unrolled)
            ]
            # All the products with one element of the image come together, so that it takes a register only briefly.
            for point, index in sorted(terms, key=lambda term: _offset(rhs, term[1])):
                x, y, total = emitter.value(lhs, index), emitter.value(rhs, index), sums[point].get()
                sums[point].set(b.muladd(x, y, total) if b.unit.allow_contraction else x * y + total)
        for point in sums:
            b.store(self._sum_address(point), sums[point].get())

    def _sum_address(self, point: Sequence[Index]) -> Value:
        return self._b.offset(self._sums, Lanes(self._b).value(linearize(point, self._tile) * self._width), self._type)

    def _finish(self, lanes: Lanes, tile: Sequence[Index], corner: Indices, channel: Index) -> None:
        """Run the kernel's stage at each point of a tile, except those that it shares with the tile before."""
        b, context, point = self._b, self._context, list[Index]()
        with ExitStack() as loops:
            for number, start, length in zip(tile, corner, self._tile):
                shared = number * length - start
                first = 0 if shared == ZERO else lanes.value(shared)
                point.append(loops.enter_context(counted_loop(b, length, first)))
            emitter = context.emitter(lanes)
            emitter.held[context.kernel.hero] = b.load(self._sum_address(point), self._type, lanes.count)
            StageBody(context, context.kernel.stages[0]).point(emitter, (*add_indices(corner, point), channel))


def _tile_dims(dims: Sequence[int], most: int) -> list[int]:
    """Return the extents of a register tile of at most `most` points. It spans several axes if the last are short."""
    tile = [1] * len(dims)
    for axis in reversed(range(len(dims))):
        tile[axis] = ceil_div(dims[axis], ceil_div(dims[axis], most // math.prod(tile)))
    return tile


def _offset(value: Instruction, index: Indices) -> list[int]:
    """Return the constant part of the position that `value[index]` has in the array of which `value` is a view."""
    while value.opcode in VIEWS:
        value, index = value.operands[0], VIEWS[value.opcode](value, index)
    return [at.constant for at in index]
