"""The vector schedule of a loop nest: which axis the lanes run along, and how the rest is tiled and shared out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from emitters.cpu.context import ENOUGH_TASKS, CpuContext, parallel_loop, task_count
from emitters.indexing.algebra import ZERO, Index, of_atom
from emitters.indexing.footprint import LoopSpace, Probe
from emitters.indexing.index_maps import replace_position
from emitters.indexing.sizes import ceil_div, collapse_axes
from emitters.kernel.ir.builder import Operand, Value
from emitters.kernel.lanes import Interleaving, Lanes, RuntimeSymbol, TransposedTile
from emitters.kernel.loops import NestBody, VectorBody, lanes_for, points, vector_loop
from emitters.kernel.memory import SHUFFLED_STRIDES

_MOST_UNROLLED_POINTS = 16
_MOST_UNROLLED_COST = 256  # Of all the copies of a body together.
_SHORTEST_CHUNK = 1024  # Elements.
_SHORTEST_TILED, _WIDEST_TILE = 8, 16
_MOST_STRANDS = 4
_LATENCY_BOUND_COSTS = range(12, 81)


@dataclass(frozen=True)
class Choice:
    axis: int
    width: int
    tile_axis: int | None = None
    """An axis that some loads are contiguous along when they are not along the lanes."""
    peel: bool = False
    """Whether loads are shuffled, which they can be only where there is no mask."""
    weaves: bool = False
    """Whether the last axis, which follows the lanes' own, is unrolled so that stores can be interleaved."""


def choose_lanes(context: CpuContext, space: LoopSpace, cost: int) -> Choice:
    """The choice with the fewest estimated operations for each element."""
    options = [_along(context, space, axis, cost) for axis in reversed(range(len(space.extents)))]
    return min(options, key=lambda option: option[0])[1]


def _along(context: CpuContext, space: LoopSpace, axis: int, cost: int) -> tuple[float, Choice]:
    """The best way to run the lanes along `axis`, after its operations for each element."""
    footprint, extent, variable = space.footprint, space.extents[axis], space.variables[axis]
    choice = Choice(axis, lanes_for(extent, context.lanes_of(footprint.element_size)))
    is_map, strands = not space.reduced, space.extents[-1]
    if is_map and axis == len(space.extents) - 2 and strands <= _MOST_STRANDS and strands * cost <= _MOST_UNROLLED_COST:
        choice = replace(choice, peel=True, weaves=True)

    def tile_axis(position: Index) -> int | None:
        """The axis of a tile that could serve a load. A loop has only one."""
        if not is_map or choice.weaves or choice.width < 4:
            return None
        axes = (at for at, other in enumerate(space.variables) if position.stride(other) == 1)
        found = next((at for at in axes if space.extents[at] >= _SHORTEST_TILED), None)
        return found if choice.tile_axis in (None, found) else None

    store_costs = {strands: strands, 1: 1} if choice.weaves else {1: 1}
    total = 1.0 + cost + sum(store_costs.get(at.stride(variable) or 0, 2 * choice.width) for at in footprint.stores)
    total += sum(4 for at in footprint.computed if at.stride(variable) is None)
    for position in footprint.loads:
        stride = position.stride(variable)
        if stride in (0, 1):
            total += 0.5 + 0.5 * stride
        elif stride in SHUFFLED_STRIDES and abs(stride) <= choice.width // 2:
            total += 1.5 * abs(stride)
            choice = replace(choice, peel=True)
        elif stride and (tiled := tile_axis(position)) is not None:
            total += 6
            choice = replace(choice, tile_axis=tiled, width=min(choice.width, _WIDEST_TILE))
        else:
            total += 1.5 * choice.width  # A gather.
    across_lanes = 16 / space.reduced_size if space.is_reduced[axis] else 0
    return total * ceil_div(extent, choice.width) / extent + across_lanes, choice


def map_loops(context: CpuContext, domain: Sequence[int], probe: Probe, cost: int, body: NestBody) -> int:
    """Run `body` once for every point of `domain`, in any order. Returns the number of tasks."""
    b = context.builder
    if is_unrolled(context, domain, cost):
        for point in points(domain):
            body(Lanes(b), point)
        return 1
    space = LoopSpace.of(domain, (), probe)
    choice = choose_lanes(context, space, cost)
    is_plain = choice == Choice(choice.axis, choice.width) and space.extents[choice.axis] >= 16 * choice.width
    if is_plain and cost in _LATENCY_BOUND_COSTS and b.machine.vector_bytes < 64:
        # Two chains at once fill the ports. With 512 bits there are fewer to fill, and it is not worth the code.
        choice = replace(choice, width=2 * choice.width)
    return lane_loops(context, space, choice, lambda lanes, at: body(lanes, space.index(at)))


def is_unrolled(context: CpuContext, domain: Sequence[int], cost: int) -> bool:
    size = math.prod(domain)
    return size == 1 or (
        context.unrolls_tiny_loops and size <= _MOST_UNROLLED_POINTS and size * cost <= _MOST_UNROLLED_COST
    )


def lane_loops(context: CpuContext, space: LoopSpace, choice: Choice, body: NestBody) -> int:
    """Loop over the axes of `space` that are not reduced, with the lanes innermost. The others' index is zero."""
    b, (axis, width) = context.builder, (choice.axis, choice.width)
    extent = space.extents[axis]
    outer = collapse_axes(space.extents, [axis, *space.reduced])
    if choice.weaves:
        outer[-1] = 1
    if choice.tile_axis is not None:
        outer[choice.tile_axis] = ceil_div(outer[choice.tile_axis], width)

    # With too few rows for the threads, the lanes' own axis is cut into chunks as well.
    vectors = chunk = ceil_div(extent, width)
    if context.task_range and math.prod(outer) < ENOUGH_TASKS // 4:
        elements_per_vector = width * space.reduced_size * (1 if choice.tile_axis is None else width)
        chunk = max(ceil_div(vectors * math.prod(outer), ENOUGH_TASKS), ceil_div(_SHORTEST_CHUNK, elements_per_vector))
    outer.append(ceil_div(vectors, chunk))

    with parallel_loop(context, outer) as (*index, part):
        some = None if outer[-1] == 1 else span(Lanes(b).value(part), chunk, vectors)

        def vector(lanes: Lanes, position: Index) -> None:
            at, tiled = replace_position(tuple(index), axis, position), choice.tile_axis
            if choice.weaves:
                woven = replace(lanes, interleaving=Interleaving(space.extents[-1]))
                for strand in range(space.extents[-1]):
                    body(woven, (*at[:-1], ZERO + strand))
                return
            if tiled is None:
                body(lanes, at)
                return
            first, rows = at[tiled] * width, space.extents[tiled]
            count = b.minimum(rows - lanes.value(first), width) if rows % width else width

            def step(inside: Lanes, offset: Index) -> None:
                body(inside, replace_position(at, tiled, first + offset))

            tile_loop(lanes, count, step)

        vector_loop(b, extent, width, vector, some, peel=choice.peel)
    return task_count(outer)


def tile_loop(lanes: Lanes, count: Operand, body: VectorBody) -> None:
    """Up to as many steps as there are lanes. Loads that run along the steps come from a transposed tile."""
    b = lanes.builder
    outside = b.region
    with b.loop(0, count, unroll=False) as counter:
        step = RuntimeSymbol(lanes.count, counter)
        body(replace(lanes, tile=TransposedTile(step, outside)), of_atom(step))


def span(part: Value, length: int, total: int) -> tuple[Value, Value]:
    """The bounds of one `part` of [0, total), which is cut into parts of `length`."""
    first = part * length
    if length >= total:
        return part.builder.constant(part.type, 0), part.builder.constant(part.type, total)
    return first, part.builder.minimum(first + length, total) if total % length else first + length
