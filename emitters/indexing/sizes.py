"""Integer arithmetic on the sizes and dimensions that are known at compile time."""

from collections.abc import Container, Sequence

CACHE_LINE = 64
"""The bytes in a cache line, which is also the size of the widest vector."""


def ceil_div(total: int, size: int) -> int:
    """Return `total / size` rounded up: how many parts of `size` it takes to cover `total`."""
    return -(-total // size)


def aligned(size: int) -> int:
    """Return `size` rounded up to whole cache lines, so that what follows is aligned for any vector."""
    return ceil_div(size, CACHE_LINE) * CACHE_LINE


def ceil_power_of_two(number: int) -> int:
    """Return the least power of two that is at least `number`."""
    return 1 << max(0, number - 1).bit_length()


def floor_power_of_two(number: int) -> int:
    """Return the greatest power of two that is at most `number`, or 1 if there is none."""
    return 1 << (max(1, number).bit_length() - 1)


def doublings(first: int, end: int) -> list[int]:
    """Return `first`, `2 * first`, `4 * first` and so on, for as long as they are below `end`."""
    return [first << bit for bit in range((max(0, end - 1) // first).bit_length())]


def collapse_axes(dims: Sequence[int], axes: Container[int]) -> list[int]:
    """Return `dims` with the size of each of the `axes` set to 1."""
    return [1 if axis in axes else size for axis, size in enumerate(dims)]


def keep_axes(dims: Sequence[int], axes: Container[int]) -> list[int]:
    """Return `dims` with the size of every axis but the `axes` set to 1."""
    return [size if axis in axes else 1 for axis, size in enumerate(dims)]
