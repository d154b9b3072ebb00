"""Reads a flat array by sizes and strides, as `torch.as_strided` does."""

import math
from collections.abc import Sequence

from emitters.aten.gathers import take
from emitters.hlo.builder import HloArray, full, iota
from emitters.hlo.shapes import S64


def strided(flat: HloArray, sizes: Sequence[int], strides: Sequence[int], offset: int = 0) -> HloArray:
    """Return the array whose element at `index` is `flat[offset + dot(index, strides)]`.

    Unless its axes interleave, it is made of slices, reshapes, a transpose and a broadcast, which cost nothing.
    """
    if 0 in sizes:
        return full(flat.element, sizes, 0)
    moving = sorted((axis for axis, size in enumerate(sizes) if size > 1 and strides[axis]), key=lambda a: -strides[a])
    walks = [(sizes[axis], strides[axis]) for axis in moving]
    if all(stride >= _span(walks[at + 1 :]) for at, (_, stride) in enumerate(walks)):
        walked = _nested(flat[offset:], walks)
    else:
        walked = take(flat, 0, positions([size for size, _ in walks], [stride for _, stride in walks], offset))
    in_order = walked.transpose(sorted(range(len(moving)), key=moving.__getitem__))
    return in_order.reshape(size if axis in moving else 1 for axis, size in enumerate(sizes)).broadcast_to(sizes)


def positions(sizes: Sequence[int], strides: Sequence[int], offset: int) -> HloArray:
    """Return the place in the flat array of each element of a strided one."""
    return sum((iota(S64, sizes, axis) * stride for axis, stride in enumerate(strides)), full(S64, sizes, offset))


def _span(walks: Sequence[tuple[int, int]]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in walks)


def _nested(x: HloArray, walks: Sequence[tuple[int, int]]) -> HloArray:
    """Split the last axis by each size and stride in turn. Each stride is at least the span of those after it."""
    if math.prod(size for size, _ in walks) == _span(walks):
        return x[: _span(walks)].reshape(size for size, _ in walks)
    for size, stride in walks:
        # The last row may end before a whole stride does. The padding that completes it is never read.
        outer = x.dims[:-1]
        x = x[..., : size * stride].pad_to((*outer, size * stride)).reshape((*outer, size, stride))
    return x[..., 0]
