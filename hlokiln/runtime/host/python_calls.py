"""Binds an import to a Python function, which takes and returns NumPy arrays."""

import ctypes
import functools
import math
import traceback
from collections.abc import Callable, Sequence
from ctypes import c_void_p, py_object
from pathlib import Path
from types import TracebackType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlokiln.format.dtypes import DTYPES
from hlokiln.format.imports import Import, ImportedArray, elements_per_byte
from hlokiln.runtime.linker import Library


class PythonCall(ctypes.Structure):
    """An entry of the table of imports, for `python_calls.ll`."""

    _fields_ = (("call", c_void_p), ("function", py_object), ("describe", py_object))


def bind(call: Import, function: Callable[..., Sequence[Any]]) -> PythonCall:
    """Return an entry that calls `function` with the operands, and stores what it returns. A token is None."""
    operands, results = (
        [None if x.dtype == "token" else _StoredArray(x) for x in arrays] for arrays in (call.operands, call.results)
    )
    table = c_void_p * sum(array is not None for array in (*operands, *results))

    def run(table_address: int) -> None:
        addresses = iter(table.from_address(table_address))
        arguments = [array and array.read(next(addresses)) for array in operands]
        for array, value in zip(results, function(*arguments), strict=True):
            if array:
                array.write(next(addresses), value)

    return PythonCall(_call_python(), run, _describe)


class _StoredArray:
    """Converts between an array and the bytes that hold it in a call's operand or result."""

    def __init__(self, array: ImportedArray) -> None:
        self._dtype, self._size = DTYPES[array.dtype], math.prod(array.shape)
        self._stored_shape = [array.shape[axis] for axis in array.major_to_minor]
        self._order = tuple(map(array.major_to_minor.index, range(len(array.shape))))
        count = elements_per_byte(array.dtype)
        self._shifts = np.arange(0, 8, 8 // count, dtype=np.uint8) if count else None
        self._mask = (1 << 8 // (count or 1)) - 1
        self._bytes = ctypes.c_char * (-(-self._size // count) if count else self._size * self._dtype.itemsize)

    def read(self, address: int | None) -> NDArray[Any]:
        """Return a read-only copy. The function may keep it, while the program will reuse the memory."""
        memory: NDArray[Any] = self._memory(address)
        if self._shifts is not None:
            memory = (memory[:, None] >> self._shifts) & self._mask
        copy = self._logical(memory).copy()
        copy.flags.writeable = False
        return copy

    def write(self, address: int | None, value: Any) -> None:
        memory = self._memory(address)
        if self._shifts is None:
            self._logical(memory)[...] = value
        else:
            unpacked = np.zeros((memory.size, self._shifts.size), np.uint8)
            self._logical(unpacked)[...] = value
            memory[:] = np.bitwise_or.reduce((unpacked & self._mask) << self._shifts, axis=1)

    def _memory(self, address: int | None) -> NDArray[np.uint8]:
        return np.frombuffer(memoryview(self._bytes.from_address(address or 0)), np.uint8)

    def _logical(self, memory: NDArray[Any]) -> NDArray[Any]:
        return np.ndarray(self._stored_shape, self._dtype, memory).transpose(self._order)


def _describe(error: BaseException, frames: TracebackType | None = None) -> bytes:
    """Return the message of the failure that `error` becomes. It starts with XLA's words, which libraries look for."""
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    return f"CpuCallback error calling callback: {text}".replace("\0", "\\0").encode(errors="backslashreplace")


@functools.cache
def _call_python() -> int:
    return Library.from_source(Path(__file__).with_suffix(".ll"), ["call_python"]).address("call_python")
