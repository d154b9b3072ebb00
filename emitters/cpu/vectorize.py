"""Emits a vectorised loop nest, with its lanes along the axis that `lane_choice.py` picks.

The loops are:

    for each index of the other axes, and each chunk of the lanes' axis, as tasks:
        for each vector of the chunk:
            body(lanes, index)
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from emitters.cpu.context import ENOUGH_TASKS, CpuContext, parallel_loop, task_count
from emitters.cpu.edges import loop_with_edges
from emitters.cpu.lane_choice import MAX_UNROLLED_COST, LaneChoice, choose_lanes
from emitters.cpu.latency import vectors_side_by_side
from emitters.indexing.algebra import ZERO, Index, delinearize
from emitters.indexing.footprint import LoopSpace, Probe
from emitters.indexing.index_maps import replace_position
from emitters.indexing.sizes import ceil_div, collapse_axes
from emitters.kernel.ir.builder import Value
from emitters.kernel.lanes import Interleaving, Lanes
from emitters.kernel.loops import NestBody, packed_loop, points, tile_loop, vector_loop

_MAX_UNROLLED_POINTS = 16
"""The most points that a loop nest may have and still be unrolled into scalar code."""
_MIN_CHUNK_ELEMENTS = 1024
"""When the lanes' axis is cut into tasks, each task visits at least this many elements."""
_BLOCK_ELEMENTS, _TILED_BLOCK_ELEMENTS = 256, 1024
"""The length of a chunk whose cache lines the next step of an outer loop reads again. A tile reads less again."""
_MIN_BLOCKED_ELEMENTS = 1 << 15
_MIN_EDGED_STEPS = 6
_MIN_EDGED_ELEMENTS = 256
"""A smaller nest does not repay a second copy of its body for the steps between its edges."""
_LATENCY_BOUND_COSTS = range(12, 81)
"""A body of this many machine operations tends to wait on its own results, so it is given two vectors at a time."""


def map_loops(context: CpuContext, domain: Sequence[int], probe: Probe, cost: int, body: NestBody) -> int:
    """Emit loops that run `body` once for every point of `domain`, in any order, and return the number of tasks.

    `probe` tells what the body loads and stores at a point, and `cost` is its number of machine operations.
    """
    b = context.builder
    if is_unrolled(context, domain, cost):
        for point in points(domain):
            body(Lanes(b), point)
        return 1
    space = LoopSpace.of(domain, (), probe)
    choice = choose_lanes(context, space, cost)
    if choice == LaneChoice(choice.axis, choice.width):
        steps = space.extents[choice.axis] // choice.width
        vectors = vectors_side_by_side(context.kernel, space.footprint.element_size, cost) if steps >= 4 else 1
        if steps >= 16 and cost in _LATENCY_BOUND_COSTS and b.machine.vector_bytes < 64:
            # Two independent vectors keep the execution ports busy. A core has fewer ports for 512-bit vectors, so
            # there the gain is not worth twice the code.
            vectors = max(vectors, 2)
        choice = replace(choice, width=vectors * choice.width)
    return lane_loops(context, space, choice, lambda lanes, at: body(lanes, space.index(at)))


def is_unrolled(context: CpuContext, domain: Sequence[int], cost: int) -> bool:
    """Return whether a nest over `domain` becomes straight scalar code instead of loops."""
    size = math.prod(domain)
    is_tiny = size <= _MAX_UNROLLED_POINTS and size * cost <= MAX_UNROLLED_COST
    return size == 1 or (context.unrolls_tiny_loops and is_tiny)


def lane_loops(context: CpuContext, space: LoopSpace, choice: LaneChoice, body: NestBody) -> int:
    """Emit the loops over the axes of `space` that are not reduced, and return the number of tasks.

    The lanes' axis is innermost. The index that `body` receives is zero along the reduced axes.
    """
    b, axis, width = context.builder, choice.axis, choice.width
    extent, packed_dims = space.extents[axis], space.extents[axis + 1 :] if choice.packs else []
    outer = collapse_axes(space.extents, [*range(axis, axis + 1 + len(packed_dims)), *space.reduced])
    if choice.interleaves:
        outer[-1] = 1
    steps = choice.tile_steps
    if choice.tile_axis is not None:
        outer[choice.tile_axis] = ceil_div(outer[choice.tile_axis], steps)

    # If the other axes make too few tasks, the lanes' axis is cut into chunks of `chunk` vectors as well.
    vectors = chunk = ceil_div(extent, width // math.prod(packed_dims))
    if context.task_range and math.prod(outer) < ENOUGH_TASKS // 4:
        elements_per_vector = width * space.reduced_size * steps
        shortest_chunk = ceil_div(_MIN_CHUNK_ELEMENTS, elements_per_vector)
        chunk = max(shortest_chunk, ceil_div(vectors * math.prod(outer), ENOUGH_TASKS))
    # A strided load uses a part of each cache line. The axis that uses the rest then steps fastest, over short chunks.
    order = list(range(len(outer) + 1))
    if (neighbours := _neighbours_axis(space, choice, outer)) is not None:
        chunk = min(chunk, ceil_div(_BLOCK_ELEMENTS if choice.tile_axis is None else _TILED_BLOCK_ELEMENTS, width))
        order.append(order.pop(neighbours))
    outer.append(ceil_div(vectors, chunk))

    with parallel_loop(context, [outer[at] for at in order]) as ordered:
        *index, part = (ordered[order.index(at)] for at in range(len(outer)))
        chunk_vectors = None if outer[-1] == 1 else part_bounds(Lanes(b).value(part), chunk, vectors)

        def vector(lanes: Lanes, position: Index) -> None:
            if choice.packs:
                body(lanes, (*index[:axis], *delinearize(position, [extent, *packed_dims])))
                return
            at, tiled = replace_position(tuple(index), axis, position), choice.tile_axis
            if choice.interleaves:
                interleaved = replace(lanes, interleaving=Interleaving(space.extents[-1]))
                for last in range(space.extents[-1]):
                    body(interleaved, (*at[:-1], ZERO + last))
                return
            if tiled is None:
                body(lanes, at)
                return
            first, rows = at[tiled] * steps, space.extents[tiled]
            count = b.minimum(rows - lanes.value(first), steps) if rows % steps else steps

            def step(inside: Lanes, offset: Index) -> None:
                body(inside, replace_position(at, tiled, first + offset))

            tile_loop(lanes, count, step, steps, prefetches=math.prod(space.extents) >= _MIN_BLOCKED_ELEMENTS)

        if choice.packs:
            packed_loop(b, extent, math.prod(packed_dims), width, vector, chunk_vectors)
        elif has_edges(context, space, choice):
            loop_with_edges(b, extent, width, vector, chunk_vectors)
        else:
            vector_loop(b, extent, width, vector, chunk_vectors, peel=choice.peel)
    return task_count([outer[at] for at in order])


def _neighbours_axis(space: LoopSpace, choice: LaneChoice, outer: Sequence[int]) -> int | None:
    """Return an axis of the `outer` loops along which some load is contiguous that is strided across the lanes."""
    if space.reduced or choice.packs or choice.interleaves or math.prod(space.extents) < _MIN_BLOCKED_ELEMENTS:
        return None
    strided = [at for at in space.footprint.loads if (at.stride(space.variables[choice.axis]) or 0) > 1]
    axes = (axis for axis, extent in enumerate(outer) if extent > 1)
    return next((axis for axis in axes if any(at.stride(space.variables[axis]) == 1 for at in strided)), None)


def has_edges(context: CpuContext, space: LoopSpace, choice: LaneChoice) -> bool:
    """Return whether the body is likely to test the lanes' index, and has enough steps to repay `loop_with_edges`."""
    is_long = (
        space.extents[choice.axis] >= _MIN_EDGED_STEPS * choice.width
        and math.prod(space.extents) >= _MIN_EDGED_ELEMENTS
    )
    if not is_long or choice.interleaves or choice.tile_axis is not None:
        return False
    is_tested = any(at.stride(space.variables[choice.axis]) for at in space.footprint.computed)
    return is_tested and any(each.opcode in ("concatenate", "pad", "reduce-window") for each in context.kernel.body())


def part_bounds(part: Value, length: int, total: int) -> tuple[Value, Value]:
    """Return the bounds [first, end) of the part numbered `part`, when [0, total) is cut into parts of `length`."""
    b, first = part.builder, part * length
    if length >= total:
        return b.constant(part.type, 0), b.constant(part.type, total)
    end = first + length
    return first, b.minimum(end, total) if total % length else end
