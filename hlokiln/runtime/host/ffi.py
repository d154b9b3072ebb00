"""Binds an artifact's imports to the FFI handlers that are registered with jaxlib: LAPACK's, and users' own.

All that does not change from call to call is laid out here, once. `ffi.ll` adds the buffers' addresses on each call.
"""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from ctypes import POINTER, c_int32, c_int64, c_void_p
from pathlib import Path
from typing import Any

import jax
from jaxlib import lapack, xla_client

from hlokiln.errors import ArtifactError
from hlokiln.format.imports import Import, ImportedArray
from hlokiln.runtime.host import ffi_attributes, python_calls, stateful_calls
from hlokiln.runtime.host.ffi_structures import (
    EXECUTE,
    FfiBuffer,
    FfiBuffers,
    FfiCallFrame,
    array_of,
    data_type,
)
from hlokiln.runtime.linker import Library

_BUFFER = 1  # The only `XLA_FFI_ArgType`.
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _BoundCall(ctypes.Structure):
    """An entry of the table of imports. `ffi.ll` describes its fields."""

    _fields_ = (
        ("call", c_void_p),
        ("handler", c_void_p),
        ("buffers", POINTER(FfiBuffer)),
        ("positions", POINTER(c_int64)),
        ("frame", FfiCallFrame),
    )


def bind(call: Import, *, has_callbacks: bool = False) -> ctypes.Structure:
    """Return the entry for `call` in a table of imports, or raise `ArtifactError` if this process cannot make it.

    `has_callbacks` says that the program will run inside an executable of XLA's that holds the module's callbacks.
    """
    handlers = _handlers(call.target, has_callbacks)
    arrays = [*call.operands, *call.results]
    try:
        attributes = ffi_attributes.parse(call.attributes)
    except ValueError as error:
        raise ArtifactError(f"the module's call to {call.target!r} cannot be made: {error}") from None
    if stateful_calls.has_hidden_handler(call.target, handlers):
        try:
            return python_calls.bind(call, stateful_calls.function_for(call))
        except jax.errors.JaxRuntimeError as error:
            raise ArtifactError(f"the library refuses the module's call to {call.target!r}: {error}") from None
    frame = FfiCallFrame(
        struct_size=FfiCallFrame.future.offset,  # The header leaves the last field out of the size.
        stage=EXECUTE,
        operands=_buffer_list(call.operands),
        results=_buffer_list(call.results),
        attributes=attributes,
    )
    # The program passes no address for a token, so a token's buffer takes the first address, and nobody reads it.
    numbers = iter(range(len(arrays)))
    positions = [0 if array.dtype == "token" else next(numbers) for array in arrays]
    return _BoundCall(
        call=_library().address("call_within_xla" if has_callbacks else "call_library"),
        handler=_capsule_pointer(handlers["execute"], None),
        buffers=array_of(FfiBuffer, [_buffer(array) for array in arrays]),
        positions=array_of(c_int64, positions),
        frame=frame,
    )


def _handlers(target: str, has_callbacks: bool) -> Mapping[str, Any]:
    """Return a capsule of the target's handler for each stage that jaxlib reveals."""
    jax.devices("cpu")  # JAX holds the targets back until its CPU back end has started.
    if target.startswith("lapack_"):
        lapack._lapack.initialize()  # JAX does this while it lowers a call, which this process may not have done.
    lacks_callback = target.startswith("xla_") and "python" in target and not has_callbacks
    registered = None if lacks_callback else xla_client.custom_call_targets("Host").get(target)
    if not isinstance(registered, dict):
        raise ArtifactError(
            f"the module calls {target!r}, which is not registered in this process as an FFI target for the CPU"
        )
    return registered


def _buffer(array: ImportedArray) -> FfiBuffer:
    dims = array_of(c_int64, array.shape)
    return FfiBuffer(ctypes.sizeof(FfiBuffer), dtype=data_type(array.dtype), rank=len(array.shape), dims=dims)


def _buffer_list(arrays: Sequence[ImportedArray]) -> FfiBuffers:
    return FfiBuffers(ctypes.sizeof(FfiBuffers), size=len(arrays), types=array_of(c_int32, [_BUFFER] * len(arrays)))


@functools.cache
def _library() -> Library:
    return Library.from_source(Path(__file__).with_suffix(".ll"), ["call_library", "call_within_xla"])
