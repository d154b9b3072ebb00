"""The schedule of loop nests that visit every point once, in any order, as elementwise operations do.

Usually each thread takes one vector of up to 128 bits along the last axis, and neighbouring threads take neighbouring
vectors, so that accesses coalesce. A vector that is not aligned would take a request for each element, each touching
all the sectors, so then neighbouring threads take neighbouring elements. An input that is transposed has the
schedule of `transposes.py`.

If many points read the same elements, as every row does a bias, a thread takes several such vectors in *turns*, and
keeps what they share in registers.
"""

import math
from collections.abc import Container, Sequence
from dataclasses import replace

from emitters.gpu.context import GpuContext
from emitters.gpu.device import SECTOR_BYTES, VECTOR_BYTES, WARP
from emitters.gpu.grid import BLOCK_THREADS
from emitters.gpu.team import Team, only_below, vector_at
from emitters.gpu.transposes import tiled_loops, transposed_loads
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import ArrayShape
from emitters.indexing.algebra import Indices, delinearize, variables_for
from emitters.indexing.footprint import Footprint, LoopSpace, Probe
from emitters.indexing.index_maps import replace_position
from emitters.indexing.sizes import ceil_div
from emitters.kernel.ir.builder import Builder
from emitters.kernel.lanes import Lanes, index_below
from emitters.kernel.loops import NestBody

_MAX_LANES = 8
"""The most elements that one thread takes at a time."""
_ENOUGH_LOADS = 4
"""With this many loads in flight for each thread, even scalar ones keep the memory busy."""
_MAX_REREADS = 16
"""An array more than this many times smaller than a kernel's largest is taken to be reread from the cache."""
_MIN_RAGGED_EXTENT = 1 << 16
"""A flat loop of this many elements repays a second, scalar copy of its body, which lets the rest use wide vectors."""
_MOST_TURNS = 8
_MOST_UNROLLED_INSTRUCTIONS = 1024
"""Turns are unrolled, so that all their loads are in flight at once. Their HLO instructions total at most this."""
_TOLERATED_REREADS = 0.1
"""A thread takes no more turns once what it rereads is this share of what it must read and write anyway."""
_LEAST_OCCUPANCY = 0.1
"""Turns leave at least this share of the threads that the device holds, which is over six warps a multiprocessor."""


def map_loops(context: GpuContext, team: Team, domain: Sequence[int], probe: Probe, body: NestBody) -> None:
    """Emit loops in which `team` runs `body` once for every point of `domain`.

    `probe` tells what the body loads and stores at a point.
    """
    space = LoopSpace.of(domain, (), probe)

    def at_point(lanes: Lanes, coordinates: Indices) -> None:
        body(lanes, space.index(coordinates))

    def aligns(width: int) -> bool:
        return is_aligned(context, space.extents, lambda at: probe(space.index(at)), width)

    if team.spans_grid and team.size == BLOCK_THREADS and (tiling := transposed_loads(context, space)):
        tiled_loops(context, space.extents, *tiling, at_point)
        return
    *outer, extent = space.extents
    width = vector_width(context, team, space, extent)
    widest = vector_width(context, team, space, _MAX_LANES)
    if not outer and extent >= _MIN_RAGGED_EXTENT and widest > width and aligns(widest):
        _ragged_loop(context.builder, team, extent, widest, at_point)
        return
    if width == 1 or not aligns(width):
        _scalar_loop(context.builder, team, space, widest, at_point)
        return
    vectors = [*outer, extent // width]
    axis, turns = _turns(context, space, probe, vectors, width) if team.spans_grid else (0, 1)
    vectors[axis] //= turns
    if turns > 1 and math.prod(vectors) < team.capacity:
        team = Team.of_grid(context.grid, BLOCK_THREADS // 2)  # Smaller blocks spread more evenly.
    with team.each(math.prod(vectors)) as number:
        first = delinearize(number, vectors)
        lanes = Lanes.of(context.builder, width)
        places = [replace_position(first, axis, first[axis] + turn * vectors[axis]) for turn in range(turns)]
        points = [(*index, vector * width + lanes.index) for *index, vector in places]
        for point in points if turns > 1 else ():
            _load_early(context, lanes, probe(space.index(point)))
        for point in points:
            at_point(lanes, point)


def _load_early(context: GpuContext, lanes: Lanes, footprint: Footprint) -> None:
    """Emit a turn's loads now, for its body to reuse. ptxas would not move them ahead of an earlier turn's stores."""
    for source, position in zip(footprint.sources, footprint.loads):
        flat = replace(context.memory[source], shape=ArrayShape(source.array.element, (source.array.size,)))
        flat.read(lanes, (position,))


def _can_load_early(context: GpuContext, space: LoopSpace, probe: Probe) -> bool:
    """Return whether every load is from memory that does not change, in bounds, at a place that the point decides."""
    point = variables_for(space.extents)
    footprint, variables = probe(space.index(point)), [at.as_atom() for at in point]
    return all(
        context.memory[source].invariant_within is not None
        and 0 <= position.low <= position.high < source.array.size
        and all(atom in variables for atom, _ in position.terms)
        for source, position in zip(footprint.sources, footprint.loads)
    )


def _turns(context: GpuContext, space: LoopSpace, probe: Probe, vectors: Sequence[int], width: int) -> tuple[int, int]:
    """Return the axis along which the points share the most loads, and how many `vectors` a thread takes along it."""
    footprint, last = space.footprint, len(vectors) - 1
    most = min(_MOST_TURNS, int(math.prod(vectors) / (context.grid.capacity * _LEAST_OCCUPANCY)))
    if most < 2 or not _can_load_early(context, space, probe):
        return 0, 1
    most = min(most, _MOST_UNROLLED_INSTRUCTIONS // len(list(context.kernel.body())))
    loads = [  # Each load's position, and the bytes that a warp touches with it.
        (at, SECTOR_BYTES if at.stride(space.variables[last]) == 0 else WARP * width * source.array.element.size)
        for at, source in zip(footprint.loads, footprint.sources)
    ]
    shared = [sum(size for at, size in loads if at.stride(variable) == 0) for variable in space.variables]
    axis = shared.index(max(shared))
    stored = WARP * width * sum(output.array.element.size for output in context.kernel.outputs)
    tolerated = _TOLERATED_REREADS * (stored + sum(size for _, size in loads) - shared[axis])
    # Along the last axis, each turn must still give a warp neighbouring vectors.
    choices = [1, *(n for n in range(2, most + 1) if vectors[axis] % (n * WARP if axis == last else n) == 0)]
    return axis, next((turns for turns in choices if shared[axis] <= tolerated * turns), choices[-1])


def is_aligned(
    context: GpuContext, extents: Sequence[int], probe: Probe, width: int, ignored: Container[Instruction] = ()
) -> bool:
    """Return whether vectors of `width` along the last axis are aligned in every large array that they run along."""
    *outer, vector, lane = variables_for([*extents[:-1], extents[-1] // width, width])
    footprint, largest = probe((*outer, vector * width + lane)), _largest_array(context)
    loads = [
        position
        for position, source in zip(footprint.loads, footprint.sources)
        if _MAX_REREADS * source.array.size >= largest and source not in ignored
    ]
    for position in loads + footprint.stores:
        if (stride := position.stride(lane.as_atom())) in (1, -1):
            lowest = position - lane if stride == 1 else position + lane - (width - 1)
            if (lowest % width).high:
                return False
    return True


def _scalar_loop(b: Builder, team: Team, space: LoopSpace, width: int, body: NestBody) -> None:
    """Emit a loop in which neighbouring threads take neighbouring elements.

    One element for each thread may keep too few loads in flight. A thread then takes `width`, a whole team apart.
    """
    count = math.prod(space.extents)
    if width == 1 or len(space.footprint.loads) >= _ENOUGH_LOADS or team.size < WARP or count < width * team.capacity:
        with team.each(count) as number:
            body(Lanes(b), delinearize(number, space.extents))
        return
    lanes = Lanes.of(b, width)
    with team.rounds(ceil_div(count, team.size * width)) as round:
        first = round * (team.size * width) + team.member
        with only_below(b, first, count):
            number = first + lanes.index * team.size
            inside = lanes if number.high < count else lanes.where(lanes.value(number) < count)
            body(inside, delinearize(number, space.extents))


def _largest_array(context: GpuContext) -> int:
    return max((value.array.size for value in context.memory), default=0)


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
    arrays, largest = [value.array for value in context.memory], _largest_array(context)
    # A small array that is read over and over stays in the cache, so the size of its elements does not matter.
    widest = max((array.element.size for array in arrays if _MAX_REREADS * array.size >= largest), default=1)
    most = min(_MAX_LANES, VECTOR_BYTES // widest)
    return math.gcd(extent, most) if 2 * math.prod(space.extents) >= team.size * most else 1
