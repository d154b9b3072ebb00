"""Binds the Python callbacks of a JAX module, which are behind `pure_callback`, `io_callback` and `debug.print`."""

import ctypes
import re
from collections.abc import Callable, Sequence
from typing import Any

from hlokiln import forks
from hlokiln.format.imports import Import
from hlokiln.runtime.host import python_calls
from hlokiln.runtime.program import Binder

_TARGETS = ("xla_ffi_python_cpu_callback", "xla_ffi_partitioned_python_cpu_callback")
_BUFFER_TARGET = "xla_buffer_python_cpu_callback"
_INDEX = re.compile(r"\bindex = (\d+)")


def binder(callbacks: Sequence[Callable[..., Any]]) -> Binder:
    """Return a function that binds each import that is one of `callbacks`, and leaves any other import alone."""

    def bind(call: Import) -> ctypes.Structure | None:
        index = _INDEX.search(call.attributes) if call.target in (*_TARGETS, _BUFFER_TARGET) else None
        if index is None or int(index[1]) >= len(callbacks):
            return None
        if call.target in _TARGETS:
            return python_calls.bind(call, callbacks[int(index[1])])
        with forks.postponed():
            from hlokiln.runtime.host import ffi
        # Only jaxlib's own handler can make a `buffer_callback`'s arguments. It finds the callback in the wrapper.
        return ffi.bind(call, has_callbacks=True)

    return bind
