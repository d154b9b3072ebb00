"""Turns the attributes of a library call, which HLO keeps as the text of an MLIR dictionary, into the FFI's form."""

import ctypes
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from hlokiln.format.dtypes import DTYPES
from hlokiln.runtime.host.ffi_structures import FfiArray, FfiAttributes, FfiScalar, FfiString, array_of, data_type

_KINDS = {FfiArray: 1, FfiAttributes: 2, FfiScalar: 3, FfiString: 4}
"""The `XLA_FFI_AttrType` of each structure."""

_DENSE_ARRAYS = {
    ir.DenseI8ArrayAttr: "s8",
    ir.DenseI16ArrayAttr: "s16",
    ir.DenseI32ArrayAttr: "s32",
    ir.DenseI64ArrayAttr: "s64",
    ir.DenseF32ArrayAttr: "f32",
    ir.DenseF64ArrayAttr: "f64",
}


def parse(text: str) -> FfiAttributes:
    """Return the dictionary that `text` spells. It keeps alive all that it points to. Bad text raises `ValueError`."""
    with ir.Context():
        try:
            return _dictionary(ir.DictAttr(ir.Attribute.parse(text or "{}")))
        except ir.MLIRError as error:
            raise ValueError(f"its attributes are not an MLIR dictionary: {error}") from None


def _dictionary(attribute: Any) -> FfiAttributes:
    entries = sorted((attribute[n].name.encode(), attribute[n].attr) for n in range(len(attribute)))
    values = [_value(value) for _, value in entries]
    return FfiAttributes(
        struct_size=ctypes.sizeof(FfiAttributes),
        size=len(entries),
        types=array_of(ctypes.c_int32, [_KINDS[type(value)] for value in values]),
        names=array_of(ctypes.POINTER(FfiString), [ctypes.pointer(FfiString(name, len(name))) for name, _ in entries]),
        values=array_of(ctypes.c_void_p, [ctypes.cast(ctypes.pointer(value), ctypes.c_void_p) for value in values]),
    )


def _value(attribute: Any) -> FfiArray | FfiAttributes | FfiScalar | FfiString:
    match attribute:
        case ir.DictAttr():
            return _dictionary(attribute)
        case ir.StringAttr():
            return FfiString(attribute.value_bytes, len(attribute.value_bytes))
        case ir.BoolAttr():
            return FfiScalar(data_type("pred"), bytes([attribute.value]))
        case ir.IntegerAttr() | ir.FloatAttr():
            element = _element_type(attribute.type)
            return FfiScalar(data_type(element), np.array(attribute.value).astype(DTYPES[element]).tobytes())
        case ir.DenseElementsAttr():
            element, shape = _element_type(attribute.type.element_type), attribute.type.shape
            values = np.full(shape, attribute.get_splat_value().value) if attribute.is_splat else np.asarray(attribute)
            return _array(element, values)
    if type(attribute) in _DENSE_ARRAYS:
        return _array(_DENSE_ARRAYS[type(attribute)], np.array(list(attribute)))
    raise ValueError(f"the FFI has no form for the attribute {attribute}")


def _array(element: str, values: np.ndarray) -> FfiArray:
    return FfiArray(data_type(element), values.size, values.astype(DTYPES[element]).tobytes())


def _element_type(type: Any) -> str:
    """Return HLO's name for an MLIR type, in which `i32` is signed, `ui32` is unsigned and `i1` is a truth value."""
    if isinstance(type, ir.IntegerType):
        return "pred" if type.width == 1 else f"{'u' if type.is_unsigned else 's'}{type.width}"
    if str(type) not in ("f32", "f64"):
        raise ValueError(f"the FFI has no attributes of type {type}")
    return str(type)
