"""The calling convention that every loader shares: how arrays are checked, and how they lie in memory."""

import secrets
from collections.abc import Mapping, Sequence, Sized
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hlokiln.format.dtypes import DTYPES
from hlokiln.runtime.memory import AlignedBuffer

_Array: TypeAlias = NDArray[Any]


class ArrayLayout:
    """One parameter or result, and how it lies in memory."""

    def __init__(self, entry: Mapping[str, Any]) -> None:
        self.dtype, self.shape = DTYPES[entry["dtype"]], tuple(entry["shape"])
        self.order: list[int] = entry["major_to_minor"]
        self.is_row_major = self.order == sorted(self.order)
        strides, self.nbytes = [0] * len(self.shape), self.dtype.itemsize
        for axis in reversed(self.order):
            strides[axis], self.nbytes = self.nbytes, self.nbytes * self.shape[axis]
        self.strides = tuple(strides)

    def checked(self, argument: ArrayLike, number: int) -> _Array:
        if isinstance(argument, bool | int | float | complex) and not isinstance(argument, np.generic):
            argument = self._from_python(argument, number)
        array = np.asarray(argument)
        self.check(array.dtype, array.shape, number)
        return array

    def check(self, dtype: np.dtype[Any], shape: tuple[int, ...], number: int) -> None:
        if dtype != self.dtype:
            raise TypeError(f"argument {number} has dtype {dtype}, expected {self.dtype}")
        if shape != self.shape:
            raise ValueError(f"argument {number} has shape {shape}, expected {self.shape}")

    def holds(self, array: _Array) -> bool:
        """Whether compiled code can read `array` where it lies."""
        flags = (array if self.is_row_major else array.transpose(self.order)).flags
        return flags.c_contiguous and flags.aligned

    def view(self, block: AlignedBuffer) -> _Array:
        return np.ndarray(self.shape, self.dtype, block.owner, block.offset, self.strides)

    def over(self, donor: _Array, layout: "ArrayLayout") -> _Array:
        """An array like this one in the memory of `donor`, which `layout` holds."""
        flat = donor.transpose(layout.order).reshape(-1).view(np.uint8)
        return np.ndarray(self.shape, self.dtype, flat, 0, self.strides)

    def copy(self, array: _Array, block: AlignedBuffer) -> _Array:
        copied = self.view(block)
        copied[...] = array
        return copied

    def _from_python(self, value: complex, number: int) -> _Array:
        """A Python number has no width of its own, so it may be rounded. It is never truncated or wrapped around."""
        zero = self.dtype.type(0).item() + 0  # An int, a float or a complex.
        if type(zero + value) is not type(zero):
            raise TypeError(f"argument {number} is the {type(value).__name__} {value}, expected {self.dtype}")
        array = np.array(value, self.dtype)
        if isinstance(zero, int) and array.item() != value:  # NumPy checks the range only of its own integers.
            raise OverflowError(f"argument {number} is {value}, which is out of bounds for {self.dtype}")
        return array


def check_count(arguments: Sized, parameters: Sized) -> None:
    if len(arguments) != len(parameters):
        raise TypeError(f"the module takes {len(parameters)} arrays, and was given {len(arguments)}")


def seed_array(seed: int | None) -> _Array:
    """The hidden last parameter of a module that draws random numbers."""
    return np.array(secrets.randbits(64) if seed is None else int(seed) % (1 << 64), np.uint64)


def unshared(addresses: Sequence[int], sizes: Sequence[int]) -> set[int]:
    """The numbers of the arrays that overlap no other, so that overwriting one changes no other argument."""
    order = sorted(range(len(addresses)), key=addresses.__getitem__)
    alone, reach, furthest = set(order), 0, -1
    for number in order:
        if addresses[number] < reach:
            alone -= {number, furthest}
        if (end := addresses[number] + sizes[number]) > reach:
            reach, furthest = end, number
    return alone
