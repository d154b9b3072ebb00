"""Maximum and average pooling over one, two or three axes, with their gradients."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from emitters.aten.elements import limits
from emitters.aten.gathers import scatter, scatter_along, take
from emitters.aten.operators.reductions import keep_extreme, mean_over
from emitters.aten.table import Call, Function, along, aten, lowers, per_axis, replaced
from emitters.hlo.builder import (
    HloArray,
    constant,
    elementwise,
    full,
    iota,
    reduce_window,
    where,
    windows_along,
)
from emitters.hlo.module import WindowDimension
from emitters.hlo.shapes import S32, S64

Sizes = Sequence[int]
_MOST_WINDOWS_ASKED = 9


def _in_two_and_three_dimensions(name: str) -> Callable[[Function], Function]:
    """Enter a rule for the operators `name`, with 2d or 3d for its braces. It takes that number before the `Call`."""

    def enter(function: Function) -> Function:
        for count in (2, 3):
            lowers(getattr(aten, name.format(f"{count}d")))(functools.partial(function, count))
        return function

    return enter


def _window(
    x: HloArray, count: int, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> list[WindowDimension]:
    """Return a window over the last `count` axes. In `ceil_mode`, the last one may reach beyond the padding."""
    window = [WindowDimension(1)] * (x.rank - count)
    settings = (per_axis(each, count) for each in (kernel, stride or kernel, padding, dilation))
    for size, k, step, pad, spacing in zip(x.dims[-count:], *settings):
        reach = (k - 1) * spacing + 1
        last = (size + 2 * pad - reach + (step - 1) * ceil_mode) // step
        last -= ceil_mode and last * step >= size + pad
        window.append(WindowDimension(k, step, pad, max(pad, last * step + reach - size - pad), spacing))
        if windows_along(size, window[-1]) > last + 1:
            window[-1] = window[-1]._replace(high=last * step + reach - size - pad)
    return window


def _flat_positions(x: HloArray, count: int) -> HloArray:
    return iota(S32, [math.prod(x.dims[-count:])]).reshape(x.dims[-count:]).broadcast_to(x.dims)


@_in_two_and_three_dimensions("max_pool{}_with_indices")
def max_pool(
    count: int,
    call: Call,
    x: HloArray,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Sequence[HloArray | None]:
    window, least = _window(x, count, kernel, stride, padding, dilation, ceil_mode), limits(x.element)[0]
    (greatest,) = reduce_window([x], [least], window, functools.partial(elementwise, "maximum"))
    if not call.is_used(1):
        return [greatest, None]
    return [
        greatest,
        reduce_window([x, _flat_positions(x, count)], [least, limits(S32)[1]], window, keep_extreme("GT"))[1],
    ]


@_in_two_and_three_dimensions("max_pool{}_with_indices_backward")
def max_pool_backward(count: int, call: Call, grad: HloArray, x: HloArray, *settings: Any) -> HloArray:
    """Have each element ask the few windows that can reach it whether it was their maximum. That needs no scatter."""
    window, chosen = _window(x, count, *settings[:-1]), settings[-1].convert(S32)
    reaching = [-(-((w.size - 1) * w.window_dilation + 1) // w.stride) for w in window]
    if math.prod(reaching) > _MOST_WINDOWS_ASKED:
        return scatter_to_maxima(count, call, grad, x, chosen)
    position = _flat_positions(x, count)
    candidates = zip(*(_for_each_element(each, x.dims, window, reaching) for each in (chosen, grad.widen())))
    return functools.reduce(operator.add, (where(winner.eq(position), share, 0) for winner, share in candidates))


def _for_each_element(
    pooled: HloArray, dims: Sizes, window: Sequence[WindowDimension], reaching: Sizes
) -> Iterator[HloArray]:
    """Yield, for each element of the input, the value of each of the last few windows that start at or before it."""
    counts = [-(-(size + w.low) // w.stride) for size, w in zip(dims, window)]
    padding = [(few - 1, count - size, 0) for few, count, size in zip(reaching, counts, pooled.dims)]
    padded, pairs = pooled.pad(padding, constant(pooled.element, 0)), [(n, w.stride) for n, w in zip(counts, window)]
    for starts in itertools.product(*map(range, reaching)):
        shifted = padded[tuple(slice(start, start + count) for start, count in zip(starts, counts))]
        repeated = shifted.broadcast(sum(pairs, ()), range(0, 2 * len(dims), 2)).reshape(map(math.prod, pairs))
        yield repeated[tuple(slice(w.low, w.low + size) for size, w in zip(dims, window))]


@_in_two_and_three_dimensions("adaptive_max_pool{}_backward")
def scatter_to_maxima(count: int, call: Call, grad: HloArray, x: HloArray, chosen: HloArray) -> HloArray:
    def planes(array: HloArray) -> HloArray:
        return array.reshape((math.prod(array.dims[:-count]), math.prod(array.dims[-count:])))

    zeros = planes(full(call.opmath, x.dims, 0))
    return scatter_along(zeros, 1, planes(chosen), planes(grad.widen()), "add").reshape(x.dims)


def _sum_windows(x: HloArray, window: Sequence[WindowDimension]) -> HloArray:
    return reduce_window([x], [0], window, lambda a, b: a + b)[0]


def _averaged(
    sums: HloArray, x: HloArray, window: Sequence[WindowDimension], counts_padding: bool, divisor: int | None
) -> HloArray:
    """Divide the sum of each window over `x` by the number of elements that PyTorch counts in it."""
    if divisor:
        return sums / divisor
    counts = constant(S32, 1)
    for axis, (size, w) in enumerate(zip(x.dims, window)):
        first, end = (-w.low, size + w.low) if counts_padding else (0, size)
        if first <= -w.low and end >= size + w.high:
            counts = counts * w.size if w.size > 1 else counts
        else:
            start = iota(S32, (sums.dims[axis], *[1] * (x.rank - axis - 1))) * w.stride - w.low
            counts *= elementwise("minimum", start + w.size, end) - elementwise("maximum", start, first)
    return sums / counts.convert(sums.element)


@_in_two_and_three_dimensions("avg_pool{}")
def avg_pool(
    count: int,
    call: Call,
    x: HloArray,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> HloArray:
    window = _window(x, count, kernel, stride, padding, (1,), ceil_mode)
    return _averaged(_sum_windows(x.widen(), window), x, window, counts_padding, divisor)


@_in_two_and_three_dimensions("avg_pool{}_backward")
def avg_pool_backward(count: int, call: Call, grad: HloArray, x: HloArray, *settings: Any) -> HloArray:
    kernel, stride, padding, ceil_mode, counts_padding, divisor = settings
    window = _window(x, count, kernel, stride, padding, (1,), ceil_mode)
    shares = _averaged(grad.widen(), x, window, counts_padding, divisor)
    padding = [
        (w.size - 1 - w.low, size + w.low - (n - 1) * w.stride - 1, w.stride - 1)
        for size, n, w in zip(x.dims, grad.dims, window)
    ]
    return _sum_windows(shares.pad(padding, constant(shares.element, 0)), [WindowDimension(w.size) for w in window])


def _bins(size: int, count: int, trailing: int = 0) -> tuple[HloArray, HloArray]:
    """Return the positions in each of `count` adaptive bins, and a mask of them with `trailing` axes of size 1.

    A bin that is shorter than the longest repeats its last position, which the mask leaves out.
    """
    longest = max((-(-(at + 1) * size // count) - at * size // count for at in range(count)), default=1)
    number, step = (iota(S64, (count, longest), axis) for axis in (0, 1))
    position, last = number * size / count + step, ((number + 1) * size - 1) / count
    return elementwise("minimum", position, last), (position <= last).reshape((count, longest, *[1] * trailing))


@lowers(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def adaptive_avg_pool(call: Call, x: HloArray, output_size: Sizes) -> HloArray:
    x = x.widen()
    for axis, count in enumerate(output_size, x.rank - len(output_size)):
        if count and x.dims[axis] % count == 0:
            means = mean_over(x.reshape(replaced(x.dims, axis, count, x.dims[axis] // count)), [axis + 1])
        else:
            members, is_member = _bins(x.dims[axis], count, x.rank - axis - 1)
            means = where(is_member, take(x, axis, members), 0).sum(axis + 1) / is_member.convert(x.element).sum(1)
        x = along(means, axis + 1, 0)
    return x


@lowers(aten._adaptive_avg_pool2d_backward, aten._adaptive_avg_pool3d_backward)
def adaptive_avg_pool_backward(call: Call, grad: HloArray, x: HloArray) -> HloArray:
    grad = grad.widen()
    for axis, (size, count) in enumerate(zip(x.dims, grad.dims)):
        if size != count:
            members, is_member = _bins(size, count, x.rank - axis - 1)
            shares = grad.reshape(replaced(grad.dims, axis, count, 1)) / is_member.convert(grad.element).sum(1)
            zeros = full(grad.element, replaced(grad.dims, axis, size), 0)
            grad = scatter(zeros, [axis], [members], axis, where(is_member, shares, 0), "add")
    return grad


@lowers(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def adaptive_max_pool(call: Call, x: HloArray, output_size: Sizes) -> list[HloArray]:
    arrays, initial = [x, _flat_positions(x, len(output_size))], [limits(x.element)[0], limits(S32)[1]]
    for axis, count in enumerate(output_size, x.rank - len(output_size)):
        members = _bins(x.dims[axis], count)[0]
        window = [WindowDimension(members.dims[1] if other == axis + 1 else 1) for other in range(x.rank + 1)]
        greatest = reduce_window([take(each, axis, members) for each in arrays], initial, window, keep_extreme("GT"))
        arrays = [along(each, axis + 1, 0) for each in greatest]
    return arrays
