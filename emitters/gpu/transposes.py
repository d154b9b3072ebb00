"""The schedule of an elementwise loop with an input that is transposed, which goes through shared memory.

for each 32 x 32 square of the last axis and the input's contiguous axis, as a block:
    copy the input's square to a tile in shared memory, in vectors along the input's contiguous axis
    barrier
    run the body over the square in vectors along the last axis, reading that input from the tile
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

from emitters.gpu.context import GpuContext
from emitters.gpu.device import WARP, join, split
from emitters.gpu.grid import BLOCK_THREADS
from emitters.gpu.team import Team, only_below, vector_at
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import S32, ArrayShape
from emitters.indexing.algebra import ZERO, Index, Indices, delinearize, variables_for
from emitters.indexing.footprint import LoopSpace
from emitters.indexing.index_maps import replace_position
from emitters.indexing.sizes import ceil_div
from emitters.kernel.elements import formats
from emitters.kernel.ir.builder import Value
from emitters.kernel.lanes import Lanes
from emitters.kernel.loops import NestBody
from emitters.kernel.memory import Memory

_SquareVisit: TypeAlias = Callable[[Lanes, Indices, list[Index], Index], None]
"""Is given a vector's lanes and its index, and then its columns and its row within a square."""

_MAX_LANES = 4
_MIN_TILED_EXTENT = 16
"""Both axes of a transpose need this many elements, or too much of each square would be empty."""
_MAX_TILED_LOADS = 4
"""The most loads of one kernel that get a tile, which bounds the shared memory that it uses."""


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


def transposed_loads(context: GpuContext, space: LoopSpace) -> tuple[int, list[_LinearLoad]] | None:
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


def tiled_loops(
    context: GpuContext, extents: Sequence[int], axis: int, loads: list[_LinearLoad], body: NestBody
) -> None:
    """Emit the loops in which a block reads a square with its vectors along `axis`, and computes it along the last."""
    b, grid, scalar, last = context.builder, context.grid, Lanes(context.builder), len(extents) - 1
    squares = [ceil_div(extent, WARP) if at in (axis, last) else extent for at, extent in enumerate(extents)]
    arrays, team = dict(context.memory), Team(grid, BLOCK_THREADS)
    most = _MAX_LANES if all(load.source.array.element.size <= 4 for load in loads) else 1
    others = [size for load in loads for size in (load.start, *load.strides[:axis], *load.strides[axis + 1 :])]

    def sweep(square: Indices, fast: int, slow: int, width: int, visit: _SquareVisit) -> None:
        """Visit a square in vectors of `width` along the axis `fast`."""
        with team.each(WARP * WARP // width) as number:
            down, across = delinearize(number, (WARP, WARP // width))
            with (
                only_below(b, square[fast] * (WARP // width) + across, extents[fast] // width) as vector,
                only_below(b, square[slow] * WARP + down, extents[slow]) as y,
            ):
                lanes, x = vector_at(b, vector, width)
                at = replace_position(replace_position(square, fast, x), slow, y)
                visit(lanes, at, [across * width + lane for lane in range(width)], down)

    def fill(lanes: Lanes, at: Indices, across: list[Index], down: Index) -> None:
        for load, tile in zip(loads, tiles):
            source = arrays[load.source]
            vector = replace(source, shape=ArrayShape(source.shape.element, (source.size,))).read(
                lanes, (load.position(at),)
            )
            for column, value in zip(across, split(vector)):
                tile.write(scalar, (down, column), value.to(formats.register_type(tile.shape.element)))

    def compute(lanes: Lanes, at: Indices, across: list[Index], down: Index) -> None:
        known: dict[Instruction, dict[Index, Value]] = {}
        for load, tile in zip(loads, tiles):
            vector = join([tile.read(scalar, (row, down)) for row in across])
            type = formats.register_type(load.source.array.element)
            known.setdefault(load.source, {})[load.position(at)] = vector.to(type)
        for source, values in known.items():
            context.memory[source] = _PreloadedMemory(**vars(arrays[source]), known=values)
        body(lanes, at)

    with grid.blocks(math.prod(squares), BLOCK_THREADS) as block:
        # With a word for each element and an extra column, a column's elements lie in different banks.
        elements = [load.source.array.element for load in loads]
        tiles = [grid.shared_array(element if element.size >= 4 else S32, WARP, WARP + 1) for element in elements]
        sweep(delinearize(block, squares), axis, last, math.gcd(most, extents[axis], *others), fill)
        grid.barrier()
        sweep(delinearize(block, squares), last, axis, math.gcd(most, extents[last]), compute)
