"""The GPU's schedule for `sort`: a bitonic sort, in place in the outputs.

A step of the network compares every element i with element i XOR mask, and puts the one that sorts first at the lower
position. Two sorted runs of h elements are merged by the steps with the masks 2h - 1, then h / 2, h / 4, ... 1. All
steps sort in the same direction. So if a row were padded to a power of two, the padding would stay at its end, and
instead of padding, the pairs that reach past the end are skipped.

A tile is as much of a row as one block holds in shared memory. A step whose mask is smaller than a tile stays within
tiles, so consecutive steps of that kind share a launch. The phases are:

    sort each tile                                               (_sort_tiles)
    for h = tile, 2 * tile, ... while h < the row's length:
        for each of the merge's masks that is at least a tile:
            one step, in global memory                           (_global_step)
        the merge's remaining steps, within each tile            (_merge_tiles)

Each element carries its original position, which breaks ties and so makes the sort stable.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from emitters.gpu.context import GpuContext, Phase
from emitters.gpu.device import WARP, assign, values_of
from emitters.gpu.grid import BLOCK_THREADS
from emitters.gpu.team import Team, only_below
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import S32, S64, ArrayShape
from emitters.indexing.algebra import Index, Indices, delinearize
from emitters.indexing.index_maps import replace_position
from emitters.indexing.sizes import ceil_div, ceil_power_of_two, collapse_axes, doublings, floor_power_of_two
from emitters.kernel.comparators import key_orders
from emitters.kernel.elements import formats
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import I32
from emitters.kernel.lanes import Lanes, index_below
from emitters.kernel.memory import Memory
from emitters.kernel.nested import evaluate
from emitters.planning.kernels import Kernel

MAX_TILE_LENGTH = 2048
"""The most elements in a tile."""
_MAX_TILE_BYTES = 32 << 10
"""The most shared memory that a tile takes, for all the operands and the positions together."""
_BANK_ROW_BYTES = 128

_Cells: TypeAlias = list[tuple[Memory, Indices]]
"""Where one element of the sort is: an index into each operand's array, and then into that of the positions."""


def sort_phases(kernel: Kernel) -> Iterator[Phase]:
    """Yield the launches of a sort, in order."""
    sort = _SortLayout(kernel.hero)
    yield Phase(_sort_tiles)
    for half in doublings(sort.tile, sort.length):
        yield from (Phase(_global_step, mask) for mask in merge_masks(half) if mask >= sort.tile)
        yield Phase(_merge_tiles)


def merge_masks(half: int) -> list[int]:
    """Return the masks of the steps that merge two sorted runs of `half` elements."""
    return [2 * half - 1, *reversed(doublings(1, half))]


class _SortLayout:
    """The sizes of a sort's rows and tiles, on which all of its phases agree."""

    def __init__(self, sort: Instruction) -> None:
        (self.axis,), self.dims = sort.attributes["dimensions"], sort.operands[0].array.dims
        self.length, self.rows = self.dims[self.axis], math.prod(self.dims) // self.dims[self.axis]
        self.position_element = S32 if self.length <= 1 << 30 else S64
        self.elements = [*(operand.array.element for operand in sort.operands), self.position_element]
        bytes_per_slot = sum(element.size for element in self.elements)
        self.max_tile = min(MAX_TILE_LENGTH, floor_power_of_two(_MAX_TILE_BYTES // bytes_per_slot))
        self.tile = max(2, min(self.max_tile, ceil_power_of_two(self.length)))

    def index(self, row: Index, position: Index) -> Indices:
        """Return the index into an operand of the element at `position` in `row`."""
        return replace_position(delinearize(row, collapse_axes(self.dims, [self.axis])), self.axis, position)

    def arrays(self, context: GpuContext) -> list[Memory]:
        """Return the arrays in global memory: the outputs, and the original positions if there are several phases."""
        arrays = [context.memory[value] for value in context.kernel.outputs]
        if self.length > self.tile:
            arrays += context.grid.persistent_arrays(ArrayShape(self.position_element, self.dims))
        return arrays


def _sort_tiles(context: GpuContext) -> None:
    """Emit the first phase, which computes the operands, sorts each tile and writes it to the outputs."""
    sort = _SortLayout(context.kernel.hero)
    type = formats.register_type(sort.position_element)

    def generate(index: Indices) -> list[Value]:
        position = Lanes(context.builder).value(index[sort.axis]).to(type)
        return [*context.emitter().values(context.kernel.hero.operands, index), position]

    masks = [mask for half in doublings(1, sort.tile) for mask in merge_masks(half)]
    _steps_in_tiles(context, sort, sort.arrays(context), generate, masks)


def _merge_tiles(context: GpuContext) -> None:
    """Emit the phase that ends a merge, with all the steps whose masks are smaller than a tile."""
    sort, scalar = _SortLayout(context.kernel.hero), Lanes(context.builder)
    arrays, masks = sort.arrays(context), doublings(1, sort.tile)[::-1]
    _steps_in_tiles(context, sort, arrays, lambda index: _read(scalar, _at(arrays, index)), masks)


def _steps_in_tiles(
    context: GpuContext,
    sort: _SortLayout,
    arrays: list[Memory],
    fetch: Callable[[Indices], list[Value]],
    masks: list[int],
) -> None:
    """Emit a phase that fetches tiles into shared memory, runs the steps for `masks`, and writes them to `arrays`.

    A block holds one tile of a long row, or several whole short rows.
    """
    b, grid, scalar, tile = context.builder, context.grid, Lanes(context.builder), sort.tile
    rows = max(1, min(min(sort.max_tile, 2 * BLOCK_THREADS) // tile, ceil_power_of_two(sort.rows)))
    slots, blocks = rows * tile, (ceil_div(sort.rows, rows), ceil_div(sort.length, tile))
    team = Team(grid, grid.threads_for(slots // 2))
    with grid.blocks(math.prod(blocks), team.size) as block:
        tiles = [grid.shared_array(element, slots) for element in sort.elements]
        row_block, tile_number = delinearize(block, blocks)

        def cells_of(slot: Index) -> _Cells:
            return _in_tiles(tiles, scalar.value(slot).to(I32))

        def if_filled(slot: Index, body: Callable[[Indices], None]) -> None:
            """Run `body` with the index of the element in `slot`, unless the slot is past the end of the array."""
            with (
                only_below(b, row_block * rows + slot // tile, sort.rows) as row,
                only_below(b, tile_number * tile + slot % tile, sort.length) as position,
            ):
                body(sort.index(row, position))

        with team.each(slots) as slot:
            if_filled(slot, lambda index: _write(scalar, cells_of(slot), fetch(index)))
        grid.barrier()
        # After the last step of a merge comes the first of a merge of runs twice as long.
        state = [b.variable(b.constant(I32, masks[0])) for _ in range(2)]
        with b.loop(0, len(masks), unroll=False):
            mask, first_of_merge = values_of(state)
            following = 2 * first_of_merge + 1
            pairs = (following, (mask & ~(mask >> 1)) >> 1), (following, first_of_merge)
            assign(state, [b.select(mask.eq(1), *pair) for pair in pairs])
            with team.each(slots // 2) as pair:
                low, high = _pair_positions(scalar.value(pair).to(I32), mask)
                cells = _in_tiles(tiles, low), _in_tiles(tiles, low, mask)
                if_filled(index_below(slots, high), lambda _: _order_pair(context, *cells))
            grid.barrier()
        with team.each(slots) as slot:
            if_filled(slot, lambda index: _write(scalar, _at(arrays, index), _read(scalar, cells_of(slot))))


def _swizzled(tile: Memory, slot: Value) -> Value:
    """Return where `slot` is in a tile. Every other row of the banks is stored backward, which avoids all conflicts.

    The lower positions of neighbouring pairs fill two rows of the banks, and all have a zero in one bit. Backward, that
    bit is a one, so the two rows use different banks. The same holds for the higher positions. Narrow elements need no
    such care, because those positions fit in one row. The swizzle of an XOR is the XOR of the swizzles.
    """
    row = _BANK_ROW_BYTES // tile.shape.element.size
    if row > WARP or row >= tile.size:
        return slot
    is_backward = (slot << (32 - row.bit_length())) >> 31  # All ones, or all zeros.
    return slot ^ (is_backward & (row - 1))


def _in_tiles(tiles: Sequence[Memory], slot: Value, mask: Value | None = None) -> _Cells:
    """Return the cells of `slot`, or of its partner in the step for `mask`."""
    places = (_swizzled(tile, slot) ^ (0 if mask is None else _swizzled(tile, mask)) for tile in tiles)
    return [(tile, (index_below(tile.size, place),)) for tile, place in zip(tiles, places)]


def _global_step(context: GpuContext) -> None:
    """Emit one step in global memory, with a thread for each pair. The mask is the phase's argument."""
    b, sort = context.builder, _SortLayout(context.kernel.hero)
    arrays, padded = sort.arrays(context), ceil_power_of_two(sort.length)
    type = formats.register_type(sort.position_element)
    count = sort.rows * padded // 2
    with Team.of_grid(context.grid, count).each(count) as number:
        row, pair = delinearize(number, (sort.rows, padded // 2))
        low, high = _pair_positions(Lanes(b).value(pair).to(type), context.argument.to(type))
        with only_below(b, index_below(padded, high), sort.length) as last:
            first = index_below(sort.length, low)
            _order_pair(context, _at(arrays, sort.index(row, first)), _at(arrays, sort.index(row, last)))


def _pair_positions(number: Value, mask: Value) -> tuple[Value, Value]:
    """Return the lower and the higher position of the pair numbered `number` in the step for `mask`.

    The lower position is `number` with a zero bit inserted at the mask's highest set bit.
    """
    top = mask & ~(mask >> 1)
    low = number + (number & -top)
    return low, low ^ mask


def _order_pair(context: GpuContext, low: _Cells, high: _Cells) -> None:
    """Swap the elements at `low` and `high` if they are out of order. The last array holds original positions."""
    scalar = Lanes(context.builder)
    first, second = _read(scalar, low), _read(scalar, high)
    # One call of the comparator is enough: the element that was originally later goes first only if it strictly
    # precedes the other. The pair is swapped if the element that goes first is now at `high`.
    second_is_later = second[-1] > first[-1]
    select = context.builder.select
    later = [select(second_is_later, y, x) for x, y in zip(first, second)]
    earlier = [select(second_is_later, x, y) for x, y in zip(first, second)]
    with context.builder.when(_precedes(context, later[:-1], earlier[:-1]).eq(second_is_later)):
        _write(scalar, low, second)
        _write(scalar, high, first)


def _precedes(context: GpuContext, left: Sequence[Value], right: Sequence[Value]) -> Value:
    """Return whether the comparator puts the elements `left` before the elements `right`."""
    (comparator,) = context.kernel.hero.calls
    if not (orders := key_orders(comparator)):
        return context.nested.call(comparator, [value for both in zip(left, right) for value in both])[0]
    # Compare the same integer keys as the CPU does, so that the two agree even where NaNs make `<` an invalid order.
    sides = [dict(zip(comparator.parameters[::2], values)) for values in (left, right)]
    result = None
    for by in reversed(orders):
        keys = (evaluate(context.builder, [by.key], known)[0] for known in sides)
        mine, theirs = (formats.order_key(key, by.key.array.element, by.total_order) for key in keys)
        decides = mine > theirs if by.descending else mine < theirs
        result = decides if result is None else decides | (mine.eq(theirs) & result)
    assert result is not None
    return result


def _at(arrays: Sequence[Memory], index: Indices) -> _Cells:
    return [(array, index) for array in arrays]


def _read(lanes: Lanes, cells: _Cells) -> list[Value]:
    return [array.read(lanes, index) for array, index in cells]


def _write(lanes: Lanes, cells: _Cells, values: Sequence[Value]) -> None:
    for (array, index), value in zip(cells, values):
        array.write(lanes, index, value)
