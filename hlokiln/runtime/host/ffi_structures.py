"""The structures of XLA's `c_api.h` from which a call frame is made. They have not changed since FFI version 0.1."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

from hlokiln.format import schema

EXECUTE = 3
"""The `XLA_FFI_ExecutionStage` at which a handler does its work."""

_HEADER = (("struct_size", c_size_t), ("extension_start", c_void_p))


def data_type(name: str) -> int:
    """Return the `XLA_FFI_DataType` of an element type. It has the same numbers as HLO's `PrimitiveType`."""
    return schema.ENUMS["PrimitiveType"].index(name.upper())


def array_of(type: Any, values: Sequence[Any]) -> Any:
    return (type * len(values))(*values)


class FfiBuffer(ctypes.Structure):
    _fields_ = (*_HEADER, ("dtype", c_int32), ("data", c_void_p), ("rank", c_int64), ("dims", POINTER(c_int64)))


class FfiBuffers(ctypes.Structure):
    """`XLA_FFI_Args` or `XLA_FFI_Rets`."""

    _fields_ = (*_HEADER, ("size", c_int64), ("types", POINTER(c_int32)), ("buffers", c_void_p))


class FfiString(ctypes.Structure):
    """`XLA_FFI_ByteSpan`."""

    _fields_ = (("data", c_char_p), ("size", c_size_t))


class FfiScalar(ctypes.Structure):
    _fields_ = (("dtype", c_int32), ("value", c_char_p))


class FfiArray(ctypes.Structure):
    _fields_ = (("dtype", c_int32), ("size", c_size_t), ("data", c_char_p))


class FfiAttributes(ctypes.Structure):
    """`XLA_FFI_Attrs`: a dictionary, sorted by name."""

    _fields_ = (
        *_HEADER,
        ("size", c_int64),
        ("types", POINTER(c_int32)),
        ("names", POINTER(POINTER(FfiString))),
        ("values", POINTER(c_void_p)),
    )


class FfiCallFrame(ctypes.Structure):
    _fields_ = (
        *_HEADER,
        ("api", c_void_p),
        ("context", c_void_p),
        ("stage", c_int32),
        ("operands", FfiBuffers),
        ("results", FfiBuffers),
        ("attributes", FfiAttributes),
        ("future", c_void_p),
    )
