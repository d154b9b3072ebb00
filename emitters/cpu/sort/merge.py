"""A merge sort, which finds the stable order of a row by calling its comparator."""

from collections.abc import Callable

from emitters.kernel.ir.builder import Builder, Value
from emitters.kernel.ir.types import I64, Type


def merge_order(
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
