"""Chooses the axis of a loop nest that the lanes run along.

A small cost model tries each axis. It charges every load and store by its stride across the lanes, from a plain vector
access up to a gather, and charges for the lanes that a ragged end leaves idle.

Three variations avoid gathers and scatters. Where an input is transposed, the body runs over a tile of lanes by steps
of a second axis, and the input is loaded along that axis and transposed in registers. Where the last axis is very
short, as in an array of xyz points, the lanes run along the axis before it, the last is unrolled, and the results are
interleaved into whole vectors before they are stored. Or the lanes cover several short last axes at once, so
that a vector holds a few whole rows, such as small matrices, and each load is a constant shuffle.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from emitters.cpu.context import CpuContext
from emitters.hlo.module import Instruction
from emitters.indexing.algebra import Index
from emitters.indexing.footprint import Footprint, LoopSpace
from emitters.indexing.sizes import ceil_div
from emitters.kernel.loops import lanes_for
from emitters.kernel.memory import is_shuffled, vector_starts

MAX_UNROLLED_COST = 256
"""The most machine operations that all the copies of an unrolled body may have together."""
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
    can_unroll_last = last_extent <= longest and last_extent * cost <= MAX_UNROLLED_COST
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
        offsets = range(0, stride * choice.width, stride) if stride else None
        shuffle_cost = _shuffle_cost(offsets) if offsets and is_shuffled(offsets) else math.inf
        if stride and shuffle_cost > _TILE_COST and (with_tile := tiled(position, source)):
            total, choice = total + _TILE_COST, with_tile
        elif shuffle_cost < math.inf:
            total, choice = total + shuffle_cost, replace(choice, peel=True)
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
