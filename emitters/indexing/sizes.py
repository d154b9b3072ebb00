"""Arithmetic on the sizes that are known while compiling."""

from collections.abc import Container, Sequence

CACHE_LINE = 64


def ceil_div(total: int, size: int) -> int:
    """How many parts of `size` cover `total`."""
    return -(-total // size)


def aligned(size: int) -> int:
    """`size` in whole cache lines, which is also enough for any vector."""
    return ceil_div(size, CACHE_LINE) * CACHE_LINE


def ceil_power_of_two(number: int) -> int:
    """The least power of two that is at least `number`."""
    return 1 << max(0, number - 1).bit_length()


def floor_power_of_two(number: int) -> int:
    """The greatest power of two that is at most `number`, or one."""
    return 1 << (max(1, number).bit_length() - 1)


def doublings(first: int, end: int) -> list[int]:
    """`first`, twice that, and so on, while below `end`."""
    return [first << bit for bit in range((max(0, end - 1) // first).bit_length())]


def collapse_axes(dims: Sequence[int], axes: Container[int]) -> list[int]:
    """`dims` with a one for each of the `axes`."""
    return [1 if axis in axes else size for axis, size in enumerate(dims)]


def keep_axes(dims: Sequence[int], axes: Container[int]) -> list[int]:
    """`dims` with a one for all but the `axes`."""
    return [size if axis in axes else 1 for axis, size in enumerate(dims)]
