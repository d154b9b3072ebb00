"""Binds the Python callbacks of a JAX module, which are behind `pure_callback`, `io_callback` and `debug.print`."""

import ctypes
import re
import traceback
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlokiln.format.dtypes import DTYPES
from hlokiln.format.imports import Import, ImportedArray
from hlokiln.runtime.host.structures import Code, new_failure

_TARGETS = ("xla_ffi_python_cpu_callback", "xla_ffi_partitioned_python_cpu_callback")
_INDEX = re.compile(r"\bindex = (\d+)")
_Function = ctypes.CFUNCTYPE(c_void_p, c_void_p, POINTER(c_void_p), c_void_p)


class _BoundCallback(ctypes.Structure):
    """An entry of the table of imports."""

    _fields_ = (("call", _Function),)


def binder(callbacks: Sequence[Callable[..., Any]]) -> Callable[[Import], ctypes.Structure | None]:
    """Return a function that binds each import that is one of `callbacks`, and leaves any other import alone."""

    def bind(call: Import) -> ctypes.Structure | None:
        index = _INDEX.search(call.attributes) if call.target in _TARGETS else None
        if index is None or int(index[1]) >= len(callbacks):
            return None
        callback = callbacks[int(index[1])]
        return _BoundCallback(_Function(lambda _, addresses, __: _run(callback, call, addresses)))

    return bind


def _run(callback: Callable[..., Any], call: Import, addresses: Any) -> int | None:
    """Call `callback` on the buffers at `addresses`, and return the failure that its exception becomes, if any."""
    try:
        remaining = iter(addresses[: sum(array.dtype != "token" for array in (*call.operands, *call.results))])
        # The callback may keep its arguments, and the program will reuse their memory.
        arguments = [None if x.dtype == "token" else _frozen_copy(_view(x, next(remaining))) for x in call.operands]
        for array, value in zip(call.results, callback(*arguments), strict=True):
            if array.dtype != "token":
                _view(array, next(remaining))[...] = value
    except BaseException as error:
        # These are XLA's words, which libraries look for. JAX raises the failure as a `JaxRuntimeError`.
        text = "".join(traceback.format_exception(error)).rstrip()
        return new_failure(Code.INTERNAL, f"CpuCallback error calling callback: {text}")
    return None


def _view(array: ImportedArray, address: int | None) -> NDArray[Any]:
    dtype, stored_shape = DTYPES[array.dtype], [array.shape[axis] for axis in array.major_to_minor]
    memory = (ctypes.c_char * (dtype.itemsize * int(np.prod(stored_shape)))).from_address(address or 0)
    stored: NDArray[Any] = np.ndarray(stored_shape, dtype, memoryview(memory))
    return stored.transpose(np.argsort(array.major_to_minor))


def _frozen_copy(view: NDArray[Any]) -> NDArray[Any]:
    copy = view.copy()
    copy.flags.writeable = False
    return copy
