"""Bitonic sort, in place.

A step compares every element i with element i XOR mask, and puts the one that goes first at the lower place. Runs
of 2h are merged by the masks 2h - 1, then h / 2, h / 4, ... 1. All steps sort the same way, so the elements that a
length lacks of a power of two would stay at the end, and pairs that reach them are skipped. Masks below the size of
a tile stay within one, so each run of them is one launch in shared memory; every other mask is a launch of its own.

Each element carries its first position, which settles ties: the sort is stable.
"""

import math
from collections.abc import Callable, Iterator, Sequence

from emitters.gpu.context import Context, Pass
from emitters.gpu.grid import BLOCK_THREADS
from emitters.gpu.team import Team, only_below
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import S32, S64, ArrayShape
from emitters.indexing.algebra import Index, Indices, delinearize
from emitters.indexing.index_maps import replace_position
from emitters.indexing.sizes import ceil_div, ceil_power_of_two, collapse_axes, doublings, floor_power_of_two
from emitters.kernel.comparators import key_order
from emitters.kernel.elements import formats
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import I32
from emitters.kernel.lanes import Lanes, index_below
from emitters.kernel.memory import Memory
from emitters.kernel.nested import evaluate
from emitters.planning.kernels import Kernel

LONGEST_TILE = 2048
_TILE_BYTES = 32 << 10


def sort_passes(kernel: Kernel) -> Iterator[Pass]:
    sort = _Sort(kernel.hero)
    yield Pass(_sort_tiles)
    for half in doublings(sort.tile, sort.length):
        yield from (Pass(_global_step, mask) for mask in _merge_masks(half) if mask >= sort.tile)
        yield Pass(_merge_tiles)


def _merge_masks(half: int) -> list[int]:
    return [2 * half - 1, *reversed(doublings(1, half))]


class _Sort:
    def __init__(self, sort: Instruction) -> None:
        (self.axis,), self.dims = sort.attributes["dimensions"], sort.operands[0].array.dims
        self.length, self.rows = self.dims[self.axis], math.prod(self.dims) // self.dims[self.axis]
        self.position_element = S32 if self.length <= 1 << 30 else S64
        self.elements = [*(operand.array.element for operand in sort.operands), self.position_element]
        self.room = min(LONGEST_TILE, floor_power_of_two(_TILE_BYTES // sum(element.size for element in self.elements)))
        self.tile = max(2, min(self.room, ceil_power_of_two(self.length)))

    def index(self, row: Index, position: Index) -> Indices:
        return replace_position(delinearize(row, collapse_axes(self.dims, [self.axis])), self.axis, position)

    def arrays(self, context: Context) -> list[Memory]:
        """The outputs, and the positions too if they have to last between launches."""
        arrays = [context.memory[value] for value in context.kernel.outputs]
        if self.length > self.tile:
            shape = ArrayShape(self.position_element, self.dims)
            arrays.append(Memory(context.grid.lasting(shape.nbytes), shape, shape.size))
        return arrays


def _sort_tiles(context: Context) -> None:
    sort = _Sort(context.kernel.hero)
    type = formats.register_type(sort.position_element)

    def generate(index: Indices) -> list[Value]:
        position = Lanes(context.builder).value(index[sort.axis]).to(type)
        return [*context.emitter().values(context.kernel.hero.operands, index), position]

    masks = [mask for half in doublings(1, sort.tile) for mask in _merge_masks(half)]
    _steps_in_tiles(context, sort, sort.arrays(context), generate, masks)


def _merge_tiles(context: Context) -> None:
    sort, scalar = _Sort(context.kernel.hero), Lanes(context.builder)
    arrays, masks = sort.arrays(context), doublings(1, sort.tile)[::-1]
    _steps_in_tiles(context, sort, arrays, lambda index: [array.read(scalar, index) for array in arrays], masks)


def _steps_in_tiles(
    context: Context, sort: _Sort, arrays: list[Memory], fetch: Callable[[Indices], list[Value]], masks: list[int]
) -> None:
    """A block holds one tile of a long row, or several short rows."""
    b, grid, scalar, tile = context.builder, context.grid, Lanes(context.builder), sort.tile
    rows = max(1, min(min(sort.room, 2 * BLOCK_THREADS) // tile, ceil_power_of_two(sort.rows)))
    slots, blocks = rows * tile, (ceil_div(sort.rows, rows), ceil_div(sort.length, tile))
    team = Team(grid, grid.threads_for(slots // 2))
    with grid.blocks(math.prod(blocks), team.size) as block:
        held = [grid.tile(element, slots) for element in sort.elements]
        row_block, tile_number = delinearize(block, blocks)

        def if_filled(slot: Index, body: Callable[[Indices], None]) -> None:
            with (
                only_below(b, row_block * rows + slot // tile, sort.rows) as row,
                only_below(b, tile_number * tile + slot % tile, sort.length) as position,
            ):
                body(sort.index(row, position))

        with team.each(slots) as slot:
            if_filled(slot, lambda index: _write(scalar, held, (slot,), fetch(index)))
        grid.barrier()
        with b.loop(0, len(masks), unroll=False) as step:
            mask = b.load_invariant(b.offset(b.table(I32, masks), step, I32), I32)
            with team.each(slots // 2) as pair:
                low, high = (index_below(slots, value) for value in _pair(scalar.value(pair), mask))
                if_filled(high, lambda _: _compare_and_swap(context, held, (low,), (high,)))
            grid.barrier()
        with team.each(slots) as slot:
            if_filled(slot, lambda index: _write(scalar, arrays, index, [each.read(scalar, (slot,)) for each in held]))


def _global_step(context: Context) -> None:
    b, sort = context.builder, _Sort(context.kernel.hero)
    arrays, padded, type = (
        sort.arrays(context),
        ceil_power_of_two(sort.length),
        formats.register_type(sort.position_element),
    )
    count = sort.rows * padded // 2
    with Team.of_grid(context.grid, count).each(count) as number:
        row, pair = delinearize(number, (sort.rows, padded // 2))
        low, high = _pair(Lanes(b).value(pair).to(type), context.argument.to(type))
        with only_below(b, index_below(padded, high), sort.length) as last:
            _compare_and_swap(context, arrays, sort.index(row, index_below(sort.length, low)), sort.index(row, last))


def _pair(number: Value, mask: Value) -> tuple[Value, Value]:
    """The lower place is `number` with a zero put in at the mask's top bit."""
    top = mask & ~(mask >> 1)
    low = number + (number & -top)
    return low, low ^ mask


def _compare_and_swap(context: Context, arrays: Sequence[Memory], low: Indices, high: Indices) -> None:
    scalar = Lanes(context.builder)
    first, second = ([array.read(scalar, index) for array in arrays] for index in (low, high))
    # The comparator need only be asked about the one that started later: on a tie, it goes last.
    is_later = second[-1] > first[-1]
    select = context.builder.select
    later, earlier = ([select(is_later, x, y) for x, y in zip(*pair)] for pair in ((second, first), (first, second)))
    with context.builder.when(_precedes(context, later[:-1], earlier[:-1]).eq(is_later)):
        _write(scalar, arrays, low, second)
        _write(scalar, arrays, high, first)


def _precedes(context: Context, left: Sequence[Value], right: Sequence[Value]) -> Value:
    (comparator,) = context.kernel.hero.calls
    if not (by := key_order(comparator)):
        return context.nested.call(comparator, [value for both in zip(left, right) for value in both])[0]
    # As on the CPU, so that the two agree even where NaNs make `<` no order at all.
    keys = (evaluate(context.builder, [by.key], dict(zip(comparator.parameters[::2], x)))[0] for x in (left, right))
    mine, theirs = (formats.order_key(key, by.key.array.element, by.total_order) for key in keys)
    return mine > theirs if by.descending else mine < theirs


def _write(lanes: Lanes, arrays: Sequence[Memory], index: Indices, values: Sequence[Value]) -> None:
    for array, value in zip(arrays, values):
        array.write(lanes, index, value)
