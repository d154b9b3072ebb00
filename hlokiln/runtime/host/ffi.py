"""Binds an artifact's imports to the FFI handlers that are registered with jaxlib: LAPACK's, and users' own.

All that does not change from call to call is laid out here, once. `ffi.ll` adds the buffers' addresses on each call.
"""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from ctypes import POINTER, c_int32, c_int64, c_void_p
from pathlib import Path

import jax
from jaxlib import lapack, xla_client

from hlokiln.errors import ArtifactError
from hlokiln.format.imports import Import, ImportedArray
from hlokiln.runtime.host import ffi_attributes
from hlokiln.runtime.host.ffi_structures import (
    EXECUTE,
    INSTANTIATE,
    FfiBuffer,
    FfiBuffers,
    FfiCallFrame,
    array_of,
    data_type,
)
from hlokiln.runtime.host.structures import Host, take_failure
from hlokiln.runtime.linker import Library

_BUFFER = 1  # The only `XLA_FFI_ArgType`.
_CallLibrary = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_void_p, c_void_p)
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
        ("state", c_void_p),
        ("frame", FfiCallFrame),
    )


def bind(call: Import) -> ctypes.Structure:
    """Return the entry for `call` in a table of imports, or raise `ArtifactError` if this process cannot make it."""
    handlers = _handlers(call.target)
    arrays = [*call.operands, *call.results]
    try:
        attributes = ffi_attributes.parse(call.attributes)
    except ValueError as error:
        raise ArtifactError(f"the module's call to {call.target!r} cannot be made: {error}") from None
    frame = FfiCallFrame(
        struct_size=FfiCallFrame.future.offset,  # The header leaves the last field out of the size.
        operands=_buffer_list(call.operands),
        results=_buffer_list(call.results),
        attributes=attributes,
    )
    # The program passes no address for a token, so a token's buffer takes the first address, and nobody reads it.
    numbers = iter(range(len(arrays)))
    positions = [0 if array.dtype == "token" else next(numbers) for array in arrays]
    bound = _BoundCall(
        call=_call_library(),
        buffers=array_of(FfiBuffer, [_buffer(array) for array in arrays]),
        positions=array_of(c_int64, positions),
        frame=frame,
    )
    if "instantiate" in handlers:
        bound.handler, bound.frame.stage = handlers["instantiate"], INSTANTIATE
        no_addresses = (c_void_p * (len(arrays) + 1))()
        if failure := _CallLibrary(bound.call)(ctypes.byref(bound), no_addresses, ctypes.byref(Host())):
            raise ArtifactError(f"the library refuses the module's call to {call.target!r}: {take_failure(failure)[1]}")
    bound.handler, bound.frame.stage = handlers["execute"], EXECUTE
    return bound


def _handlers(target: str) -> Mapping[str, int]:
    """Return the address of the target's handler for each stage that it has."""
    jax.devices("cpu")  # JAX holds the targets back until its CPU back end has started.
    if target.startswith("lapack_"):
        lapack._lapack.initialize()  # JAX does this while it lowers a call, which this process may not have done.
    # These handlers belong to XLA's own Python callbacks, and use parts of XLA that are not in the FFI.
    is_internal = target.startswith("xla_") and "python" in target
    registered = None if is_internal else xla_client.custom_call_targets("Host").get(target)
    if not isinstance(registered, dict):
        raise ArtifactError(
            f"the module calls {target!r}, which is not registered in this process as an FFI target for the CPU"
        )
    return {stage: _capsule_pointer(capsule, None) for stage, capsule in registered.items()}


def _buffer(array: ImportedArray) -> FfiBuffer:
    dims = array_of(c_int64, array.shape)
    return FfiBuffer(ctypes.sizeof(FfiBuffer), dtype=data_type(array.dtype), rank=len(array.shape), dims=dims)


def _buffer_list(arrays: Sequence[ImportedArray]) -> FfiBuffers:
    return FfiBuffers(ctypes.sizeof(FfiBuffers), size=len(arrays), types=array_of(c_int32, [_BUFFER] * len(arrays)))


@functools.cache
def _call_library() -> int:
    return Library.from_source(Path(__file__).with_suffix(".ll"), ["call_library"]).address("call_library")
