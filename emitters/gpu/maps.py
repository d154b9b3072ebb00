"""Loops that visit every point once, in any order: a vector for each thread, or tiles where an input is transposed."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from emitters.gpu.context import Context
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

_MOST_LANES = 8
_MOST_REREADS = 16
_SHORTEST_RAGGED = 1 << 16  # To be worth a second copy of the body.
_SHORTEST_TILED = 16
_MOST_TILES = 4


def map_loops(context: Context, team: Team, domain: Sequence[int], probe: Probe, body: NestBody) -> None:
    space = LoopSpace.of(domain, (), probe)

    def at_point(lanes: Lanes, coordinates: Indices) -> None:
        body(lanes, space.index(coordinates))

    if team.spans_grid and team.size == BLOCK_THREADS and (tiling := _transposed_loads(context, space)):
        _tiled_loops(context, space.extents, *tiling, at_point)
        return
    *outer, extent = space.extents
    width = vector_width(context, team, space, extent)
    if not outer and extent >= _SHORTEST_RAGGED and (most := vector_width(context, team, space, _MOST_LANES)) > width:
        _ragged_loop(context.builder, team, extent, most, at_point)
        return
    with team.each(math.prod(space.extents) // width) as number:
        *index, vector = delinearize(number, [*outer, extent // width])
        lanes, position = vector_at(context.builder, vector, width)
        at_point(lanes, (*index, position))


def _ragged_loop(b: Builder, team: Team, extent: int, width: int, body: NestBody) -> None:
    """Whole vectors, and then a thread for each element that is left."""
    whole, rest = divmod(extent, width)
    with team.each(whole + rest) as number:
        with only_below(b, number, whole) as vector:
            lanes, position = vector_at(b, vector, width)
            body(lanes, (position,))
        with b.otherwise():
            body(Lanes(b), (index_below(rest, Lanes(b).value(number - whole)) + whole * width,))


def vector_width(context: Context, team: Team, space: LoopSpace, extent: int) -> int:
    """The lanes of a 128-bit access to the widest array. They divide `extent`, so every row of it starts aligned."""
    if context.grid.most_threads == 1:
        return 1
    arrays = [value.array for value in context.memory]
    # An array that is read over and over stays in the cache, so its width does not matter.
    largest = max((array.size for array in arrays), default=0)
    widest = max((array.element.size for array in arrays if _MOST_REREADS * array.size >= largest), default=1)
    most = min(_MOST_LANES, VECTOR_BYTES // widest)
    return math.gcd(extent, most) if 2 * math.prod(space.extents) >= team.size * most else 1


class _Load(NamedTuple):
    """One whose position is linear in the loops' counters."""

    source: Instruction
    start: int
    strides: tuple[int, ...]

    def position(self, coordinates: Indices) -> Index:
        return sum((at * stride for at, stride in zip(coordinates, self.strides)), ZERO + self.start)


@dataclass(frozen=True)
class _Preloaded(Memory):
    """An array of which some elements are at hand already."""

    known: Mapping[Index, Value] = field(default_factory=dict)

    def read(self, lanes: Lanes, index: Indices) -> Value:
        value = self.known.get(self.position(index))
        return super().read(lanes, index) if value is None else value


def _transposed_loads(context: Context, space: LoopSpace) -> tuple[int, list[_Load]] | None:
    """An axis other than the last, and the loads that are contiguous along it but would not coalesce."""
    along: dict[int, list[_Load]] = {}
    for source, position in zip(space.footprint.sources, space.footprint.loads):
        strides = tuple(position.stride(variable) or 0 for variable in space.variables)
        load = _Load(source, position.constant, strides)
        rebuilt = load.position(variables_for(space.extents))
        is_linear = (rebuilt.low, rebuilt.high) == (position.low, position.high)
        # A tile is loaded whole, so it cannot serve a load that a `pad` keeps inside its array.
        is_inside = position.low >= 0 and position.high < context.memory[source].size
        if is_linear and is_inside and 1 in strides and abs(strides[-1]) > 1:
            along.setdefault(strides.index(1), []).append(load)
    for axis, loads in along.items():
        if min(space.extents[axis], space.extents[-1]) >= _SHORTEST_TILED:
            return axis, loads[:_MOST_TILES]
    return None


def _tiled_loops(context: Context, extents: Sequence[int], axis: int, loads: list[_Load], body: NestBody) -> None:
    """A block reads a square with its warps along `axis`, and then computes it with its warps along the last."""
    b, grid, scalar, last = context.builder, context.grid, Lanes(context.builder), len(extents) - 1
    squares = [ceil_div(extent, WARP) if at in (axis, last) else extent for at, extent in enumerate(extents)]
    arrays, warps = dict(context.memory), BLOCK_THREADS // WARP

    def sweep(square: Indices, fast: int, slow: int, visit: Callable[[Indices, Index, Index], None]) -> None:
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
        context.memory.update({source: _Preloaded(**vars(arrays[source]), known=known[source]) for source in known})
        body(scalar, at)

    with grid.blocks(math.prod(squares), BLOCK_THREADS) as block:
        # With one more column, the elements of a column fall in different banks.
        tiles = [grid.tile(load.source.array.element, WARP, WARP + 1) for load in loads]
        sweep(delinearize(block, squares), axis, last, fill)
        grid.barrier()
        sweep(delinearize(block, squares), last, axis, compute)
