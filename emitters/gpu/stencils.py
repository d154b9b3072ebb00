"""The schedule of a loop nest that reads an input at several nearby offsets, as a stencil does.

    for each tile of the last two axes, on one block:
        copy to shared memory the tile of each such input, with a halo around it
        run the body for each point of the tile

The copies are whole, aligned vectors whatever the offsets are. A thread that needs a misaligned vector picks it out of
two aligned ones.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from emitters.gpu.context import GpuContext
from emitters.gpu.device import SECTOR_BYTES, VECTOR_BYTES
from emitters.gpu.grid import BLOCK_THREADS
from emitters.gpu.maps import is_aligned, vector_width
from emitters.gpu.team import Team, only_below, vector_at
from emitters.gpu.transposes import transposed_loads
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import ArrayShape
from emitters.indexing.algebra import ZERO, Index, Indices, delinearize, variables_for
from emitters.indexing.footprint import LoopSpace, Probe
from emitters.indexing.sizes import ceil_div
from emitters.kernel.ir.builder import Value
from emitters.kernel.lanes import Lanes
from emitters.kernel.memory import Memory

_COLUMNS = 128
_HEIGHTS = 32, 16, 8
"""A tile has the first of these numbers of rows that leaves a block for every multiprocessor, or else the last."""
_FEWEST_OFFSETS = 3
_MOST_HALO_ROWS, _MOST_HALO_COLUMNS = 4, 16
_MOST_TILE_BYTES = 40 << 10


@dataclass(frozen=True)
class Halo:
    """How a loop nest reads one input: at its coordinates times `strides`, plus each of several offsets."""

    array: ArrayShape
    strides: tuple[int, ...]
    places: Mapping[int, tuple[int, int]]
    """Each offset as whole rows and further columns."""

    @property
    def vector(self) -> int:
        return VECTOR_BYTES // self.array.element.size

    def rows(self, height: int) -> range:
        """Return the rows that a tile reads, counted from its corner."""
        rows = [row for row, _ in self.places.values()]
        return range(min(rows), max(rows) + height)

    def columns(self) -> range:
        """Return the columns that a tile reads, counted from its corner and widened to whole sectors."""
        columns, sector = [column for _, column in self.places.values()], SECTOR_BYTES // self.array.element.size
        return range(min(columns) // sector * sector, ceil_div(max(columns) + _COLUMNS, sector) * sector)

    def tile_bytes(self, height: int) -> int:
        return len(self.rows(height)) * len(self.columns()) * self.array.element.size


def find_halos(context: GpuContext, space: LoopSpace, probe: Probe) -> dict[Instruction, Halo]:
    """Return the inputs that are worth copying in tiles, as many as fit in shared memory."""
    if len(space.extents) < 2 or space.extents[-2] < _HEIGHTS[-1] or 2 * space.extents[-1] <= _COLUMNS:
        return {}
    point, offsets = variables_for(space.extents), defaultdict(set)
    footprint = probe(space.index(point))
    for source, position in zip(footprint.sources, footprint.loads):
        strides = tuple(position.stride(at.as_atom()) or 0 for at in point)
        if (offset := position - _dot(point, strides)).low == offset.high and strides[-1] == 1 and strides[-2] > 0:
            offsets[source, strides].add(offset.low)
    halos: dict[Instruction, Halo] = {}
    for (source, strides), found in offsets.items():
        halo = Halo(source.array, strides, _nearby(sorted(found), strides[-2]))
        is_whole_vectors = all(size % halo.vector == 0 for size in (source.array.size, *strides[:-1]))
        is_worth = len(halo.places) >= _FEWEST_OFFSETS and source in context.kernel.inputs and is_whole_vectors
        if is_worth and _fits(context, [*halos.values(), halo], _HEIGHTS[-1]):
            halos.setdefault(source, halo)
    return {} if halos and transposed_loads(context, space) else halos


def _nearby(offsets: Sequence[int], pitch: int) -> dict[int, tuple[int, int]]:
    """Return the row and the column of each offset that is near the middle one. Rows are `pitch` apart."""
    middle = statistics.median_low(offsets)
    rows = {offset: round((offset - middle) / pitch) for offset in offsets}
    return {
        offset: (row, offset - row * pitch)
        for offset, row in rows.items()
        if abs(row) <= _MOST_HALO_ROWS and abs(offset - row * pitch - middle) <= _MOST_HALO_COLUMNS
    }


def _fits(context: GpuContext, halos: Sequence[Halo], height: int) -> bool:
    return context.builder.function.shared_bytes + sum(halo.tile_bytes(height) for halo in halos) <= _MOST_TILE_BYTES


def _dot(point: Sequence[Index], strides: Sequence[int]) -> Index:
    return sum((at * stride for at, stride in zip(point, strides)), ZERO)


def stencil_loops(
    context: GpuContext,
    space: LoopSpace,
    probe: Probe,
    halos: Mapping[Instruction, Halo],
    body: Callable[[GpuContext, Lanes, Indices], None],
) -> None:
    """Emit loops that run `body` at every point of `space`, in a context that reads the `halos` from their tiles."""
    b, grid, team = context.grid.builder, context.grid, Team(context.grid, BLOCK_THREADS)
    *outer, rows, columns = space.extents

    def tiles_for(height: int) -> list[int]:
        return [*outer, ceil_div(rows, height), ceil_div(columns, _COLUMNS)]

    fitting = (height for height in _HEIGHTS if height <= rows and _fits(context, [*halos.values()], height))
    height = next((each for each in fitting if math.prod(tiles_for(each)) >= b.machine.multiprocessors), _HEIGHTS[-1])
    width = math.gcd(vector_width(context, team, space, columns), *(halo.vector for halo in halos.values()))
    if width > 1 and not is_aligned(context, space.extents, lambda at: probe(space.index(at)), width, halos):
        width = 1
    with grid.blocks(math.prod(tiles_for(height)), team.size) as block:
        *batch, down, across = delinearize(block, tiles_for(height))
        top, left = down * height, across * _COLUMNS
        tiles = {x: _copy_tile(team, context.memory[x], halo, (*batch, top, left), height) for x, halo in halos.items()}
        b.commit_copies()
        b.wait_for_copies()
        grid.barrier()
        with team.each(height * _COLUMNS // width) as number:
            row, vector = delinearize(number, (height, _COLUMNS // width))
            with (
                only_below(b, top + row, rows) as at_row,
                only_below(b, left // width + vector, columns // width) as at_vector,
            ):
                lanes, at_column = vector_at(b, at_vector, width)
                point, memory = (*batch, at_row, at_column), dict(context.memory)
                for x, halo in halos.items():
                    around = _Neighbourhood(halo, tiles[x], lanes, _dot(point, halo.strides), row, vector * width)
                    memory[x] = _Tiled(**vars(memory[x]), around=around)
                body(replace(context, memory=memory), lanes, space.index(point))


def _copy_tile(team: Team, source: Memory, halo: Halo, corner: Indices, height: int) -> Memory:
    """Start to copy the tile at `corner`, apart from what lies outside the array, and return the copy."""
    b, rows, columns = team.grid.builder, halo.rows(height), halo.columns()
    tile, scalar = team.grid.shared_array(source.shape.element, len(rows), len(columns)), Lanes(b)
    with team.each(tile.size // halo.vector) as number:
        row, vector = delinearize(number, (len(rows), len(columns) // halo.vector))
        position = _dot(corner, halo.strides) + (row + rows.start) * halo.strides[-2]
        position += vector * halo.vector + columns.start
        with b.when((scalar.value(position) >= 0) & (scalar.value(position) < source.size)):
            b.copy_async(tile.address(scalar, number * halo.vector), source.address(scalar, position), VECTOR_BYTES)
    return replace(tile, invariant_within=b.region)


@dataclass(frozen=True)
class _Neighbourhood:
    """The part of a tile around one thread's point, which has `position` in the array and is at `row` and `column`."""

    halo: Halo
    tile: Memory
    lanes: Lanes
    position: Index
    row: Index
    column: Index

    def read(self, offset: int) -> Value:
        lanes, (down, across) = self.lanes, self.halo.places[offset]
        row = self.row + down - self.halo.rows(1).start
        vectors, skipped = divmod(across - self.halo.columns().start, lanes.count)
        column = self.column + vectors * lanes.count + (lanes.index if lanes.count > 1 else 0)
        first = self.tile.read(lanes, (row, column))
        if not skipped:
            return first
        second = self.tile.read(lanes, (row, column + lanes.count))
        return lanes.builder.shuffle(first, list(range(skipped, skipped + lanes.count)), second)


@dataclass(frozen=True)
class _Tiled(Memory):
    """An array in global memory whose elements `around` the current point are read from shared memory instead."""

    around: _Neighbourhood = field(kw_only=True)

    def read(self, lanes: Lanes, index: Indices) -> Value:
        offset = self.position(index) - self.around.position
        if offset.low == offset.high and offset.low in self.around.halo.places:
            return self.around.read(offset.low)
        return super().read(lanes, index)
