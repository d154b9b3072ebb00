"""The schedule of `sort`, which is always stable. Each row is a task.

    for each row:
        order = the row's positions, in sorted order
        for each operand: output[i] = operand[order[i]]

Finding the order first means that only keys and positions move during the sort, however many operands there are. There
are three ways to find it. A comparator of the form `f(a) < f(b)` is replaced by unsigned integer keys, which are ranked
by counting in a short row and by a radix sort in a long row. Any other comparator is called from a merge sort.
"""

from collections.abc import Callable
from functools import partial

from emitters.cpu.context import CpuContext, parallel_loop, task_count
from emitters.cpu.radix import radix_order
from emitters.indexing.algebra import Index, Indices
from emitters.indexing.index_maps import replace_position
from emitters.indexing.sizes import collapse_axes
from emitters.kernel.comparators import KeyOrder, key_order
from emitters.kernel.elements import formats
from emitters.kernel.ir.builder import Builder, Value
from emitters.kernel.ir.types import I32, I64, UNSIGNED, Type
from emitters.kernel.lanes import Lanes, index_below
from emitters.kernel.loops import lanes_for, vector_loop
from emitters.kernel.nested import evaluate

_MAX_COUNTED_VECTORS = 12
"""A row whose keys fill at most this many vectors is ranked by counting, and a longer row by the radix sort."""


def emit_sort(context: CpuContext) -> int:
    """Emit a `sort`, and return the number of tasks."""
    b, sort = context.builder, context.kernel.hero
    (axis,), dims = sort.attributes["dimensions"], sort.operands[0].array.dims
    length, rows = dims[axis], collapse_axes(dims, [axis])
    position_type = I32 if length < 1 << 31 else I64
    width = lanes_for(length, context.lanes_of(4))
    order = context.scratch.take((length + width) * position_type.size)
    with parallel_loop(context, rows) as row:
        if by_keys := key_order(sort.calls[0]):
            _order_by_keys(context, by_keys, row, width, order, position_type)
        else:
            spare = context.scratch.take(length * position_type.size)
            order = _merge_order(b, length, order, spare, position_type, partial(_precedes, context, row))

        def gather(lanes: Lanes, at: Index) -> None:
            source = load_positions(lanes, order, position_type, at, length)
            values = context.emitter(lanes).values(sort.operands, replace_position(row, axis, source))
            for output, value in zip(context.kernel.outputs, values):
                context.memory[output].write(lanes, replace_position(row, axis, at), value)

        vector_loop(b, length, width, gather)
    return task_count(rows)


def load_positions(lanes: Lanes, array: Value, type: Type, at: Index, length: int) -> Index:
    """Load a vector of positions from `array` at `at`, and return it as an index that lies in [0, length)."""
    b = lanes.builder
    loaded = b.load(b.offset(array, lanes.start(at), type), type, lanes.count, lanes.mask)
    return lanes.as_index(loaded, length - 1)


def _precedes(context: CpuContext, row: Indices, left: Value, right: Value) -> Value:
    """Return whether the comparator puts the row's element at `left` before its element at `right`."""
    sort = context.kernel.hero
    (axis,), dims = sort.attributes["dimensions"], sort.operands[0].array.dims
    sides = [
        context.emitter().values(sort.operands, replace_position(row, axis, index_below(dims[axis], at)))
        for at in (left, right)
    ]
    return context.nested.call(sort.calls[0], [value for pair in zip(*sides) for value in pair])[0]


def _order_by_keys(
    context: CpuContext, by: KeyOrder, row: Indices, width: int, order: Value, position_type: Type
) -> None:
    """Compute the row's keys into scratch, and fill `order` with its positions in the order of those keys."""
    b, sort = context.builder, context.kernel.hero
    (axis,), element = sort.attributes["dimensions"], by.key.array.element
    length = sort.operands[0].array.dims[axis]
    key_type = UNSIGNED[max(position_type.bits, 8 * element.size)]
    keys = context.scratch.take((length + width) * key_type.size)

    def write_keys(lanes: Lanes, at: Index) -> None:
        values = context.emitter(lanes).values(sort.operands, replace_position(row, axis, at))
        (value,) = evaluate(b, [by.key], dict(zip(sort.calls[0].parameters[::2], values)))
        key = formats.order_key(value, element, by.total_order)
        key = b.splat((~key if by.descending else key).to(key_type), width)
        b.store(b.offset(keys, lanes.start(at), key_type), key)

    vector_loop(b, length, width, write_keys)
    if length > _MAX_COUNTED_VECTORS * context.lanes_of(key_type.size):
        radix_order(context, keys, key_type, 8 * element.size, length, order, position_type)
        return

    def rank_by_counting(lanes: Lanes, at: Index) -> None:
        """Rank each element by counting those that precede it. The work is quadratic, but has no branches."""
        mine = b.load(b.offset(keys, lanes.start(at), key_type), key_type, width)
        position, rank = lanes.value(at).to(I32), b.variable(b.constant(I32, 0, width))
        with b.loop(0, length) as other:
            theirs = b.load(b.offset(keys, other, key_type), key_type)
            goes_first = (theirs < mine) | (theirs.eq(mine) & (other.to(I32) < position))
            rank.set(b.select(goes_first, rank.get() + 1, rank.get()))
        b.store(b.offset(order, rank.get(), I32), position, lanes.mask)

    vector_loop(b, length, width, rank_by_counting)


def _merge_order(
    b: Builder, length: int, order: Value, spare: Value, type: Type, precedes: Callable[[Value, Value], Value]
) -> Value:
    """Merge-sort the positions bottom-up, back and forth between `order` and `spare`, and return the sorted array.

    Each merge takes every position of its two runs exactly once, so the result is a permutation even if the comparator
    is not a valid order.
    """
    with b.loop(0, length) as at:
        b.store(b.offset(order, at, type), at.to(type))
    levels = (length - 1).bit_length()
    with b.loop(0, levels) as level:
        is_even, run = (level & 1).eq(0), b.constant(I64, 1) << level
        source, target = b.select(is_even, order, spare), b.select(is_even, spare, order)
        with b.loop(0, (b.constant(I64, length - 1) >> (level + 1)) + 1) as pair:
            start = pair * run * 2
            middle, end = b.minimum(start + run, length), b.minimum(start + run * 2, length)
            left, right = b.variable(start), b.variable(middle)
            with b.loop(start, end) as at:
                i, j = left.get(), right.get()
                # A cursor whose run is used up may point past the row, so it is clamped. Its value is then ignored.
                first, second = (b.load(b.offset(source, b.minimum(k, length - 1), type), type) for k in (i, j))
                takes_second = (i >= middle) | ((j < end) & precedes(second, first))
                b.store(b.offset(target, at, type), b.select(takes_second, second, first))
                left.set(i + (~takes_second).to(I64))
                right.set(j + takes_second.to(I64))
    return spare if levels % 2 else order
