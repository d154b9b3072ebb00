"""Cuts a sum over the pixels of a batch into parts, which threads can share, and which bound its rounding error."""

import math

from emitters.hlo.builder import HloArray, constant
from emitters.passes.reductions import reduce_by


def part_counts(dims: tuple[int, ...], most: int) -> list[int]:
    """Return into how many equal parts to cut each of the leading `dims`, to make at most `most` parts in all."""
    counts: list[int] = []
    for size in dims:
        counts.append(max(count for count in range(1, max(1, min(size, most)) + 1) if size % count == 0))
        most //= counts[-1]
    return counts


def split_into_parts(array: HloArray, axis: int, counts: list[int]) -> HloArray:
    """Cut the axes from `axis` on into `counts` of parts, and put the axes that count the parts first."""
    end = axis + len(counts)
    halves = [half for size, count in zip(array.dims[axis:], counts) for half in (count, size // count)]
    split = array.reshape((*array.dims[:axis], *halves, *array.dims[end:]))
    counting = range(axis, axis + len(halves), 2)
    return split.transpose([*counting, *(at for at in range(split.rank) if at not in counting)])


def sum_of_parts(parts: HloArray, rank: int) -> HloArray:
    """Add up `parts`, which its first `rank` axes count."""
    stacked = parts.reshape((math.prod(parts.dims[:rank]), *parts.dims[rank:]))
    return reduce_by("add", stacked, constant(parts.element, 0), [0]) if stacked.dims[0] > 1 else stacked[0]
