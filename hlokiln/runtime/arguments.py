"""What the CPU and GPU loaders both do with arguments: check them, lay them out, and find those that overlap."""

import secrets
from collections.abc import Mapping, Sequence, Sized
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hlokiln.format.dtypes import DTYPES
from hlokiln.runtime.memory import AlignedBuffer

_Array: TypeAlias = NDArray[Any]


class ArrayLayout:
    """The type, shape and memory order of one parameter or result, made from its entry in the manifest."""

    def __init__(self, entry: Mapping[str, Any]) -> None:
        self.dtype, self.shape = DTYPES[entry["dtype"]], tuple(entry["shape"])
        self.order: list[int] = entry["major_to_minor"]
        """The axes, from the one with the largest stride to the one with the smallest."""
        self.is_row_major = self.order == sorted(self.order)
        strides, self.nbytes = [0] * len(self.shape), self.dtype.itemsize
        for axis in reversed(self.order):
            strides[axis], self.nbytes = self.nbytes, self.nbytes * self.shape[axis]
        self.strides = tuple(strides)

    def checked(self, argument: ArrayLike, number: int) -> _Array:
        """Return argument `number` as a NumPy array of any strides, or raise if its type or shape is wrong."""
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
        """Return whether `array` already has this layout, so that compiled code can read it with no copy."""
        flags = (array if self.is_row_major else array.transpose(self.order)).flags
        return flags.c_contiguous and flags.aligned

    def view(self, buffer: AlignedBuffer) -> _Array:
        """Return an array of this layout in the memory of `buffer`."""
        return np.ndarray(self.shape, self.dtype, buffer.owner, buffer.offset, self.strides)

    def over(self, donor: _Array, layout: "ArrayLayout") -> _Array:
        """Return an array of this layout in the memory of `donor`, whose own layout is `layout`."""
        flat = donor.transpose(layout.order).reshape(-1).view(np.uint8)
        return np.ndarray(self.shape, self.dtype, flat, 0, self.strides)

    def copy(self, array: _Array, buffer: AlignedBuffer) -> _Array:
        """Copy `array` into `buffer` in this layout, and return the copy."""
        copied = self.view(buffer)
        copied[...] = array
        return copied

    def _from_python(self, value: complex, number: int) -> _Array:
        """Convert a Python number to this type. It may be rounded, but it is never truncated or wrapped around."""
        zero = self.dtype.type(0).item() + 0  # Python's int, float or complex, whichever suits this type.
        if type(zero + value) is not type(zero):
            raise TypeError(f"argument {number} is the {type(value).__name__} {value}, expected {self.dtype}")
        array = np.array(value, self.dtype)
        if isinstance(zero, int) and array.item() != value:  # NumPy checks no range for pred, s4 and the like.
            raise OverflowError(f"argument {number} is {value}, which is out of bounds for {self.dtype}")
        return array


def check_count(arguments: Sized, parameters: Sized) -> None:
    if len(arguments) != len(parameters):
        raise TypeError(f"the module takes {len(parameters)} arrays, and was given {len(arguments)}")


def seed_array(seed: int | None) -> _Array:
    """Return the hidden last argument of a module that draws random numbers. With no `seed`, it is itself random."""
    return np.array(secrets.randbits(64) if seed is None else int(seed) % (1 << 64), np.uint64)


def unshared(addresses: Sequence[int], sizes: Sequence[int]) -> set[int]:
    """Return the indices of the arrays that overlap no other. Only those can safely be updated in place."""
    order = sorted(range(len(addresses)), key=addresses.__getitem__)
    # In order of address, `reach` is the highest end so far, and `furthest` is the array that ends there.
    alone, reach, furthest = set(order), 0, -1
    for number in order:
        if addresses[number] < reach:
            alone -= {number, furthest}
        if (end := addresses[number] + sizes[number]) > reach:
            reach, furthest = end, number
    return alone
