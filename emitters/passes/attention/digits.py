"""Follows the elements of an array through reshapes, transposes and broadcasts.

Each element is named by its row-major position in the array that a trace starts from. An `Order` says how another array
holds those elements: as a number in a mixed radix, whose digits are listed from major to minor. A reshape changes no
order. A transpose permutes the digits, and first splits any that straddle two dimensions.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from typing import NamedTuple, TypeAlias

from emitters.hlo.builder import HloArray
from emitters.hlo.module import Instruction


class Mismatch(Exception):
    """The graph is not of the form that is being looked for."""


def require(condition: object) -> None:
    if not condition:
        raise Mismatch


class Digit(NamedTuple):
    """A digit that takes `size` values, each of which moves the position by `stride`. A broadcast's stride is zero."""

    stride: int
    size: int


Order: TypeAlias = tuple[Digit, ...]


def joined(*parts: Iterable[Digit]) -> Order:
    """Return the digits of the `parts` in sequence, with neighbours merged, so that equal orders compare equal."""
    order: list[Digit] = []
    for digit in chain(*parts):
        if order and order[-1].stride == digit.stride * digit.size:
            order[-1] = Digit(digit.stride, order[-1].size * digit.size)
        elif digit.size > 1:
            order.append(digit)
    return tuple(order)


def as_set(*parts: Iterable[Digit]) -> Order:
    """Return the digits of the `parts` in a form that does not depend on their sequence."""
    return joined(sorted(chain(*parts), reverse=True))


def size_of(order: Order) -> int:
    return math.prod(digit.size for digit in order)


def by_axis(order: Order, dims: Sequence[int]) -> list[Order]:
    """Return the digits of each dimension of an array of `dims`."""
    remaining, axes = list(order), list[Order]()
    for extent in reversed(dims):
        axis: Order = ()
        while extent > 1:
            stride, size = remaining.pop()
            if size > extent:
                require(size % extent == 0)
                remaining.append(Digit(stride * extent, size // extent))
                size = extent
            require(extent % size == 0)
            axis, extent = (Digit(stride, size), *axis), extent // size
        axes.insert(0, axis)
    return axes


def after_view(view: Instruction, order: Order) -> Order:
    """Return the order of a reshape, a transpose or a broadcast whose operand has `order`."""
    source = view.operands[0].array
    if view.opcode == "reshape":
        return order
    axes, numbers = by_axis(order, source.dims), view.attributes["dimensions"]
    if view.opcode == "transpose":
        return joined(*(axes[number] for number in numbers))
    placed = dict(zip(numbers, axes))
    return joined(*(placed.get(number) or [Digit(0, size)] for number, size in enumerate(view.array.dims)))


def before_view(view: Instruction, order: Order) -> Order:
    """Return the order of the operand of a reshape or a transpose that has `order`."""
    if view.opcode == "reshape":
        return order
    placed = dict(zip(view.attributes["dimensions"], by_axis(order, view.array.dims)))
    return joined(*(placed[axis] for axis in sorted(placed)))


def refined(order: Order, *others: Order) -> Order:
    """Return `order` with its digits split wherever a digit of one of the `others` begins or ends."""
    cuts = sorted({cut for digit in chain(*others) for cut in (digit.stride, digit.stride * digit.size)})
    digits = []
    for stride, size in order:
        bounds = [stride * size, *(cut for cut in reversed(cuts) if stride < cut < stride * size), stride]
        for high, low in pairwise(bounds):
            require(high % low == 0)
            digits.append(Digit(low, high // low))
    return tuple(digits)


def is_among(digit: Digit, order: Order) -> bool:
    return any(stride <= digit.stride < stride * size for stride, size in order)


def repeated_along(order: Order, digits: Order) -> Order:
    """Return the order of an array that is laid out like `order`, but does not vary with the `digits`."""
    return joined(Digit(0, digit.size) if is_among(digit, digits) else digit for digit in refined(order, digits))


def rearranged(array: HloArray, order: Order, wanted: Order, dims: Sequence[int]) -> HloArray:
    """Return a view of `array`, which has `order`, in the order `wanted`. It repeats along the digits that it lacks."""
    have, want = refined(order, wanted), refined(wanted, order)
    require(set(have) <= set(want))
    kept = [digit for digit in want if digit in have]
    moved = array.reshape(digit.size for digit in have).transpose(map(have.index, kept))
    if len(kept) < len(want):
        moved = moved.broadcast([digit.size for digit in want], map(want.index, kept))
    return moved.reshape(dims)
