"""Vectorises a loop nest: chooses the axis that the lanes run along, and emits the loops around them.

A small cost model tries each axis. It charges every load and store by its stride across the lanes, from a plain vector
access up to a gather, and charges for the lanes that a ragged end leaves idle. The loops are then:

    for each index of the other axes, and each chunk of the lanes' axis, as tasks:
        for each vector of the chunk:
            body(lanes, index)

Three variations avoid gathers and scatters. Where an input is transposed, the body runs over a square of lanes by steps
of a second axis, and the input is loaded along that axis and transposed in registers. Where the last axis is very
short, as in an array of xyz points, the lanes run along the axis before it, the last is unrolled, and the results are
interleaved into whole vectors before they are stored. Or the lanes cover several short last axes at once, so
that a vector holds a few whole rows, such as small matrices, and each load is a constant shuffle.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from emitters.cpu.context import ENOUGH_TASKS, CpuContext, parallel_loop, task_count
from emitters.cpu.edges import loop_with_edges
from emitters.cpu.latency import vectors_side_by_side
from emitters.hlo.module import Instruction
from emitters.indexing.algebra import ZERO, Index, delinearize
from emitters.indexing.footprint import Footprint, LoopSpace, Probe
from emitters.indexing.index_maps import replace_position
from emitters.indexing.sizes import ceil_div, collapse_axes
from emitters.kernel.ir.builder import Value
from emitters.kernel.lanes import Interleaving, Lanes
from emitters.kernel.loops import NestBody, lanes_for, packed_loop, points, tile_loop, vector_loop
from emitters.kernel.memory import is_shuffled, vector_starts

_MAX_UNROLLED_POINTS = 16
"""The most points that a loop nest may have and still be unrolled into scalar code."""
_MAX_UNROLLED_COST = 256
"""The most machine operations that all the copies of an unrolled body may have together."""
_MIN_CHUNK_ELEMENTS = 1024
"""When the lanes' axis is cut into tasks, each task visits at least this many elements."""
_BLOCK_ELEMENTS, _TILED_BLOCK_ELEMENTS = 256, 1024
"""The length of a chunk whose cache lines the next step of an outer loop reads again. A tile reads less again."""
_MIN_BLOCKED_ELEMENTS = 1 << 15
_MIN_TILED_EXTENT = 8
"""An input that is contiguous for fewer elements than this is gathered rather than transposed."""
_SHORT_ROWS = range(5, 49)
"""A tile holds whole rows of these lengths. Shorter ones are shuffled."""
_FEWEST_SHORT_TILES = 4
"""A tile of short rows that overhangs its array is slow, so there must be several that do not."""
MAX_TILE_LANES = 16
"""The side of the largest square that is transposed in registers, in elements."""
_MAX_INTERLEAVED_EXTENT = 4
"""The longest last axis that is unrolled so that its stores can be interleaved."""
_MAX_STACKED_EXTENT = 9
"""The same, for an axis with a different piece of a `concatenate` at each position, or a body that only copies."""
_MAX_COPYING_COST = 1
_MAX_REPEATED_COST = 32
"""A body of at most this many operations is emitted twice for a row of two vectors, which then needs no loop."""
_MIN_PACKED_ELEMENTS = 128
"""Fewer elements than this are not packed into vectors across several axes."""
_STALL_COST = 16.0
_TILE_COST = 6
"""A vector's share of transposing a tile."""
_MIN_EDGED_STEPS = 6
_MIN_EDGED_ELEMENTS = 256
"""A smaller nest does not repay a second copy of its body for the steps between its edges."""
_LATENCY_BOUND_COSTS = range(12, 81)
"""A body of this many machine operations tends to wait on its own results, so it is given two vectors at a time."""


@dataclass(frozen=True)
class LaneChoice:
    """How a loop nest is vectorised: `width` lanes run along `axis`."""

    axis: int
    width: int
    tile_axis: int | None = None
    """The second axis of the transposed tiles, along which some loads are contiguous. None if there are none."""
    tile_steps: int = 1
    """How far a tile extends along that axis: as far as along the lanes, or over the whole of a short axis."""
    peel: bool = False
    """Whether a ragged end gets its own copy of the body. Shuffled accesses need a main loop with no mask."""
    interleaves: bool = False
    """Whether the last axis, which follows the lanes' axis, is unrolled so that stores can be interleaved."""
    packs: bool = False
    """Whether the lanes also cover all the axes after theirs, so that a vector holds a few whole rows of those."""


def choose_lanes(context: CpuContext, space: LoopSpace, cost: int, fold_cost: int = 0) -> LaneChoice:
    """Return the cheapest way to vectorise a body of `cost` machine operations. The innermost axis wins a tie.

    For a reduction, `fold_cost` is the operations that it takes to fold the lanes of its accumulators into one.
    """
    options = [_cost_along(context, space, axis, cost, fold_cost) for axis in reversed(range(len(space.extents)))]
    if not space.reduced:
        options += filter(None, (_cost_packed(context, space, axis, cost) for axis in range(len(space.extents) - 1)))
    _, cheapest = min(options, key=lambda option: option[0])
    return cheapest


def _cost_along(
    context: CpuContext, space: LoopSpace, axis: int, cost: int, fold_cost: int
) -> tuple[float, LaneChoice]:
    """Return the estimated operations for each element with the lanes along `axis`, and the choice that achieves it."""
    footprint, extent, variable = space.footprint, space.extents[axis], space.variables[axis]
    choice = LaneChoice(axis, lanes_for(extent, context.lanes_of(footprint.element_size)))
    if choice.width < extent < 2 * choice.width and cost <= _MAX_REPEATED_COST:
        choice = replace(choice, peel=True)
    is_map, last_extent = not space.reduced, space.extents[-1]
    longest = _MAX_STACKED_EXTENT if cost <= _MAX_COPYING_COST else _MAX_INTERLEAVED_EXTENT
    can_unroll_last = last_extent <= longest and last_extent * cost <= _MAX_UNROLLED_COST
    if is_map and axis == len(space.extents) - 2:
        if _stacks_last_axis(context, space):
            # Each copy of the body computes only its own piece, and the copies share what the pieces have in common.
            can_unroll_last, cost = True, ceil_div(cost, last_extent)
        choice = replace(choice, peel=can_unroll_last, interleaves=can_unroll_last)

    def tiled(position: Index, source: Instruction) -> LaneChoice | None:
        """Return the choice with a transposed tile that serves a load, if one can. A nest has only one such tile."""
        if space.is_reduced[axis] or choice.interleaves or choice.width < 4:
            return None
        width = min(choice.width, MAX_TILE_LANES)
        for at, (other, length) in enumerate(zip(space.variables, space.extents)):
            if position.stride(other) == 1 and choice.tile_axis in (None, at):
                is_short = length in _SHORT_ROWS and source.array.size >= _FEWEST_SHORT_TILES * width * length
                if is_short and (is_map or at == space.reduced[-1]):
                    return replace(choice, width=width, tile_axis=at, tile_steps=length)
                if is_map and length >= _MIN_TILED_EXTENT:
                    return replace(choice, width=width, tile_axis=at, tile_steps=width)
        return None

    # `total` counts the operations for one vector, starting with the loop's own and the body's arithmetic.
    total = 1.0 + cost
    store_cost_by_stride = {last_extent: last_extent, 1: 1} if choice.interleaves else {1: 1}
    scatter_cost = 2 * choice.width
    total += sum(store_cost_by_stride.get(at.stride(variable) or 0, scatter_cost) for at in footprint.stores)
    # An index that is used as a number, and is not linear across the lanes, takes vector divisions.
    total += sum(4 for at in footprint.computed if at.stride(variable) is None)
    for position, source in zip(footprint.loads, footprint.sources):
        stride = position.stride(variable)
        if stride in (0, 1):
            total += 0.5 + 0.5 * stride  # A broadcast, or a plain load.
            continue
        offsets = range(0, (stride or 1) * choice.width, stride or 1)
        shuffle_cost = _shuffle_cost(offsets) if stride and is_shuffled(offsets) else math.inf
        if stride and shuffle_cost > _TILE_COST and (with_tile := tiled(position, source)):
            total, choice = total + _TILE_COST, with_tile
        elif shuffle_cost < math.inf:
            total += shuffle_cost
            choice = replace(choice, peel=True)
        else:
            total += _gather_cost(footprint) * choice.width
    # A reduction along the lanes' axis ends by folding the lanes together, once for each result.
    across_lanes = fold_cost / space.reduced_size if space.is_reduced[axis] else 0
    return total * ceil_div(extent, choice.width) / extent + across_lanes, choice


def _shuffle_cost(offsets: Sequence[int]) -> float:
    """Return the estimated operations to load whole vectors and shuffle them. Distant ones share no cache lines."""
    starts = vector_starts(offsets)
    is_sparse = starts[-1] - starts[0] > 2 * len(starts) * len(offsets)
    return len(starts) * (3 if is_sparse else 1.5)


def _gather_cost(footprint: Footprint) -> float:
    """Return the estimated operations for each lane of a gather. No instruction gathers narrow types."""
    return 1.5 if footprint.element_size >= 4 else 3


def _stacks_last_axis(context: CpuContext, space: LoopSpace) -> bool:
    """Return whether the last axis is short, and is likely to choose among the pieces of a `concatenate`."""
    extent, is_tested = space.extents[-1], any(at.stride(space.variables[-1]) for at in space.footprint.computed)
    if extent > _MAX_STACKED_EXTENT or not is_tested:
        return False
    joins = (each for each in context.kernel.body() if each.opcode == "concatenate")
    return any(
        len(each.operands) == extent == math.prod(each.array.dims[each.attributes["dimensions"][0] :]) for each in joins
    )


def _cost_packed(context: CpuContext, space: LoopSpace, axis: int, cost: int) -> tuple[float, LaneChoice] | None:
    """Return what `_cost_along` does, for lanes that also cover the axes after `axis`. Return None if they cannot."""
    footprint, row = space.footprint, math.prod(space.extents[axis + 1 :])
    width = context.lanes_of(footprint.element_size)
    if row > width or space.extents[axis] * row < _MIN_PACKED_ELEMENTS:
        return None
    if width % row and not context.builder.machine.has_lane_masks:
        return None
    coordinates = np.array(np.unravel_index(range(width), (width, *space.extents[axis + 1 :])))

    def offsets(position: Index) -> list[int] | None:
        strides = [position.stride(variable) for variable in space.variables[axis:]]
        return None if None in strides else list(map(int, np.array(strides) @ coordinates))

    if any(offsets(at) != list(range(width)) for at in footprint.stores):
        return None
    # After a store under a mask, an update in place has to wait to load the next vector, which overlaps it.
    total = (_STALL_COST if width % row else 2.0) + cost + len(footprint.stores)
    total += sum(4 for at in footprint.computed if offsets(at) is None)
    for wanted in map(offsets, footprint.loads):
        if wanted and is_shuffled(wanted):
            total += _shuffle_cost(wanted)
        else:
            total += _gather_cost(footprint) * width
    return total / (width // row * row), LaneChoice(axis, width, packs=True)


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
    is_tiny = size <= _MAX_UNROLLED_POINTS and size * cost <= _MAX_UNROLLED_COST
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
