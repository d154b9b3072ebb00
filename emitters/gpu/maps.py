"""The schedule of loop nests that visit every point once, in any order, as elementwise operations do.

Usually each thread takes one vector of up to 128 bits along the last axis, and neighbouring threads take neighbouring
vectors, so that accesses coalesce. That fails for an input that is transposed, so such an input goes through shared
memory:

    for each 32 x 32 square of the last axis and the input's contiguous axis, as a block:
        copy the input's square to a tile in shared memory, with each warp along the input's contiguous axis
        barrier
        run the body over the square with each warp along the last axis, reading that input from the tile
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from emitters.gpu.context import GpuContext
from emitters.gpu.device import VECTOR_BYTES, WARP
from emitters.gpu.grid import BLOCK_THREADS
from emitters.gpu.team import Team, only_below, vector_at
from emitters.hlo.module import Instruction
from emitters.indexing.algebra import ZERO, Index, Indices, delinearize, variables_for
from emitters.indexing.footprint import LoopSpace, Probe
from emitters.indexing.index_maps import replace_position
from emitters.indexing.sizes import ceil_div
from emitters.kernel.elements import formats
from emitters.kernel.ir.builder import Builder, Value
from emitters.kernel.lanes import Lanes, index_below
from emitters.kernel.loops import NestBody, counted_loop
from emitters.kernel.memory import Memory

_MAX_LANES = 8
"""The most elements that one thread takes at a time."""
_MAX_REREADS = 16
"""An array more than this many times smaller than a kernel's largest is taken to be reread from the cache."""
_MIN_RAGGED_EXTENT = 1 << 16
"""A flat loop of this many elements repays a second, scalar copy of its body, which lets the rest use wide vectors."""
_MIN_TILED_EXTENT = 16
"""Both axes of a transpose need this many elements, or too much of each square would be empty."""
_MAX_TILED_LOADS = 4
"""The most loads of one kernel that get a tile, which bounds the shared memory that it uses."""


def map_loops(context: GpuContext, team: Team, domain: Sequence[int], probe: Probe, body: NestBody) -> None:
    """Emit loops in which `team` runs `body` once for every point of `domain`.

    `probe` tells what the body loads and stores at a point.
    """
    space = LoopSpace.of(domain, (), probe)

    def at_point(lanes: Lanes, coordinates: Indices) -> None:
        body(lanes, space.index(coordinates))

    if team.spans_grid and team.size == BLOCK_THREADS and (tiling := _transposed_loads(context, space)):
        _tiled_loops(context, space.extents, *tiling, at_point)
        return
    *outer, extent = space.extents
    width = vector_width(context, team, space, extent)
    widest = vector_width(context, team, space, _MAX_LANES)
    if not outer and extent >= _MIN_RAGGED_EXTENT and widest > width:
        _ragged_loop(context.builder, team, extent, widest, at_point)
        return
    with team.each(math.prod(space.extents) // width) as number:
        *index, vector = delinearize(number, [*outer, extent // width])
        lanes, position = vector_at(context.builder, vector, width)
        at_point(lanes, (*index, position))


def _ragged_loop(b: Builder, team: Team, extent: int, width: int, body: NestBody) -> None:
    """Emit a flat loop with a thread for each whole vector, and then a thread for each element that is left over."""
    whole, rest = divmod(extent, width)
    with team.each(whole + rest) as number:
        with only_below(b, number, whole) as vector:
            lanes, position = vector_at(b, vector, width)
            body(lanes, (position,))
        with b.otherwise():
            leftover = index_below(rest, Lanes(b).value(number - whole))
            body(Lanes(b), (leftover + whole * width,))


def vector_width(context: GpuContext, team: Team, space: LoopSpace, extent: int) -> int:
    """Return how many elements each thread should take along an axis of `extent`.

    That is as many as make a 128-bit access to the array with the widest elements, reduced until they divide `extent`,
    so that every row starts aligned. It is 1 if vectors would leave more than half of the team idle.
    """
    if context.grid.max_block_threads == 1:
        return 1
    arrays = [value.array for value in context.memory]
    # A small array that is read over and over stays in the cache, so the size of its elements does not matter.
    largest = max((array.size for array in arrays), default=0)
    widest = max((array.element.size for array in arrays if _MAX_REREADS * array.size >= largest), default=1)
    most = min(_MAX_LANES, VECTOR_BYTES // widest)
    return math.gcd(extent, most) if 2 * math.prod(space.extents) >= team.size * most else 1


class _LinearLoad(NamedTuple):
    """A load from `source` whose position is `start` plus each loop's counter times its stride, in elements."""

    source: Instruction
    start: int
    strides: tuple[int, ...]

    def position(self, coordinates: Indices) -> Index:
        return sum((at * stride for at, stride in zip(coordinates, self.strides)), ZERO + self.start)


@dataclass(frozen=True)
class _PreloadedMemory(Memory):
    """An array whose elements at the `known` positions have already been read from a tile."""

    known: Mapping[Index, Value] = field(default_factory=dict)

    def read(self, lanes: Lanes, index: Indices) -> Value:
        value = self.known.get(self.position(index))
        return super().read(lanes, index) if value is None else value


def _transposed_loads(context: GpuContext, space: LoopSpace) -> tuple[int, list[_LinearLoad]] | None:
    """Return an axis other than the last, and the loads that are contiguous along it and so would not coalesce.

    Return None if no load is worth a tile.
    """
    along: dict[int, list[_LinearLoad]] = {}
    for source, position in zip(space.footprint.sources, space.footprint.loads):
        strides = tuple(position.stride(variable) or 0 for variable in space.variables)
        load = _LinearLoad(source, position.constant, strides)
        rebuilt = load.position(variables_for(space.extents))
        is_linear = (rebuilt.low, rebuilt.high) == (position.low, position.high)
        # A tile is filled without the body's own masks, so it cannot serve a load that only a `pad` keeps in bounds.
        is_inside = position.low >= 0 and position.high < context.memory[source].size
        if is_linear and is_inside and 1 in strides and abs(strides[-1]) > 1:
            along.setdefault(strides.index(1), []).append(load)
    for axis, loads in along.items():
        if min(space.extents[axis], space.extents[-1]) >= _MIN_TILED_EXTENT:
            return axis, loads[:_MAX_TILED_LOADS]
    return None


def _tiled_loops(
    context: GpuContext, extents: Sequence[int], axis: int, loads: list[_LinearLoad], body: NestBody
) -> None:
    """Emit the loops in which a block reads a square with its warps along `axis`, and computes it along the last."""
    b, grid, scalar, last = context.builder, context.grid, Lanes(context.builder), len(extents) - 1
    squares = [ceil_div(extent, WARP) if at in (axis, last) else extent for at, extent in enumerate(extents)]
    arrays, warps = dict(context.memory), BLOCK_THREADS // WARP

    def sweep(square: Indices, fast: int, slow: int, visit: Callable[[Indices, Index, Index], None]) -> None:
        """Visit a square with each warp along the axis `fast`, and the block's warps stepping along `slow`."""
        across = grid.thread % WARP
        with only_below(b, square[fast] * WARP + across, extents[fast]) as x, counted_loop(b, WARP // warps) as step:
            down = step * warps + grid.thread // WARP
            with only_below(b, square[slow] * WARP + down, extents[slow]) as y:
                visit(replace_position(replace_position(square, fast, x), slow, y), across, down)

    def fill(at: Indices, across: Index, down: Index) -> None:
        for load, tile in zip(loads, tiles):
            element = load.source.array.element
            stored = b.load(arrays[load.source].address(scalar, load.position(at)), formats.memory_type(element))
            tile.write(scalar, (down, across), formats.from_memory(stored, element))

    def compute(at: Indices, across: Index, down: Index) -> None:
        known: dict[Instruction, dict[Index, Value]] = {}
        for load, tile in zip(loads, tiles):
            known.setdefault(load.source, {})[load.position(at)] = tile.read(scalar, (across, down))
        for source, values in known.items():
            context.memory[source] = _PreloadedMemory(**vars(arrays[source]), known=values)
        body(scalar, at)

    with grid.blocks(math.prod(squares), BLOCK_THREADS) as block:
        # The extra column puts the elements of each column in different banks of shared memory.
        tiles = [grid.shared_array(load.source.array.element, WARP, WARP + 1) for load in loads]
        sweep(delinearize(block, squares), axis, last, fill)
        grid.barrier()
        sweep(delinearize(block, squares), last, axis, compute)
