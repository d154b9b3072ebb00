"""Unpacks a serialised `jax.export.Exported`, without JAX.

An export is a FlatBuffer. The numbers of its fields and of its element types come from JAX's `serialization.fbs`, which
only ever adds to them.
"""

import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

from flatbuffers import number_types
from flatbuffers.table import Table

from emitters.hlo.refusals import DYNAMIC_SHAPES, brief
from hlokiln.errors import MalformedModule, UnsupportedModule

_CALLING_CONVENTIONS = (9, 10)
# For each of the schema's element types in order, how an MLIR tensor type ends. The last three are PRNG keys.
_ELEMENTS = (
    *("i1", "i8", "i16", "i32", "i64", "ui8", "ui16", "ui32", "ui64", "f16", "f32", "f64", "complex<f32>"),
    *("complex<f64>", "bf16", "i4", "ui4", "f8E4M3B11FNUZ", "f8E4M3FN", "f8E4M3FNUZ", "f8E5M2", "f8E5M2FNUZ", "i1"),
    *("f8E4M3", "f8E3M4", "f8E8M0FNU", "f4E2M1FN", "2xui32", "4xui32", "4xui32"),
)


class _ExportField(IntEnum):
    IN_AVALS = 3
    PLATFORMS = 9
    ORDERED_EFFECTS = 10
    MODULE = 13
    CALLING_CONVENTION = 14
    KEPT_ARGUMENTS = 15
    UNIQUE_AVALS = 19
    IN_AVAL_INDICES = 22


class _AvalField(IntEnum):
    SHAPE = 1
    ELEMENT = 2


class JaxExport(NamedTuple):
    """What an export says about its module and about how to call it."""

    module: bytes
    """A portable artifact. Its `main` takes a platform's index if there are several, the tokens, and the arguments."""
    platforms: list[str]
    tokens: int
    arguments: int
    dropped: dict[int, str]
    """The MLIR type of each argument that the function never uses, by position. `main` does not take these."""


def parse_export(data: bytes) -> JaxExport:
    try:
        return _export(Table(data, int.from_bytes(data[:4], "little")))
    # The library checks no offset beforehand, so a bad one fails in whichever operation first uses it.
    except (struct.error, TypeError, IndexError, UnicodeDecodeError):
        raise MalformedModule("the bytes begin like a serialised jax.export, but are damaged or cut short") from None


def _export(root: Any) -> JaxExport:
    module = root.String(root.Pos + offset) if (offset := _offset(root, _ExportField.MODULE)) else b""
    if not module.startswith(b"ML\xefR"):
        raise IndexError
    convention = root.GetSlot(_slot(_ExportField.CALLING_CONVENTION), 0, number_types.Uint16Flags)
    if convention not in _CALLING_CONVENTIONS:
        known = " and ".join(map(str, _CALLING_CONVENTIONS))
        raise UnsupportedModule(f"the export has calling convention {convention}, but hlokiln knows only {known}")

    unique = _tables(root, _ExportField.UNIQUE_AVALS)
    indices = _numbers(root, _ExportField.IN_AVAL_INDICES, number_types.Uint32Flags)
    avals = [unique[index] for index in indices] or _tables(root, _ExportField.IN_AVALS)
    shapes = [_strings(aval, _AvalField.SHAPE) for aval in avals]
    for number, shape in enumerate(shapes):
        if not all(size.isascii() and size.isdigit() for size in shape):
            cause = f"argument {number} of the export has the symbolic shape ({brief(', '.join(shape))})"
            raise UnsupportedModule(f"{DYNAMIC_SHAPES}, but {cause}; export the function for concrete shapes")
    kept = set(_numbers(root, _ExportField.KEPT_ARGUMENTS, number_types.Uint16Flags))
    dropped = {number: _type(aval, shapes[number]) for number, aval in enumerate(avals) if number not in kept}
    tokens = len(_tables(root, _ExportField.ORDERED_EFFECTS))
    return JaxExport(module, _strings(root, _ExportField.PLATFORMS), tokens, len(avals), dropped)


def _type(aval: Any, shape: list[str]) -> str:
    element = aval.GetSlot(_slot(_AvalField.ELEMENT), 0, number_types.Uint8Flags)
    if element >= len(_ELEMENTS):
        raise UnsupportedModule(f"an argument of the export has the unknown element type {element}")
    return f"tensor<{'x'.join([*shape, _ELEMENTS[element]])}>"


def _slot(field: int) -> int:
    """Return where a table's vtable holds a field's offset. The vtable begins with two 16-bit sizes."""
    return 4 + 2 * field


def _offset(table: Any, field: int) -> int:
    return int(table.Offset(_slot(field)))


def _positions(table: Any, field: int, width: int = 4) -> Iterator[int]:
    """Yield the position in the buffer of each element of a vector."""
    if offset := _offset(table, field):
        start = table.Vector(offset)
        yield from range(start, start + width * table.VectorLen(offset), width)


def _numbers(table: Any, field: int, kind: Any) -> list[int]:
    return [table.Get(kind, position) for position in _positions(table, field, kind.bytewidth)]


def _strings(table: Any, field: int) -> list[str]:
    return [table.String(position).decode() for position in _positions(table, field)]


def _tables(table: Any, field: int) -> list[Any]:
    return [Table(table.Bytes, table.Indirect(position)) for position in _positions(table, field)]
