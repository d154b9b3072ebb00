"""Converts a module that JAX has lowered to HLO. Importing this module imports jaxlib, but not JAX."""

import functools
from collections.abc import Mapping
from typing import Any

from hlokiln import forks
from hlokiln.format import stablehlo

_EDITED_FIELDS = {
    "Module": ("host_program_shape",),
    "Signature": ("result",),
    "Shape": ("tuple_shapes", "layout"),
    "Layout": (),
}


def to_hlo(module: str | bytes) -> bytes:
    """Return a binary HloModuleProto, with row-major results, for a module in MLIR's text or bytecode.

    jaxlib's converter gives the result of a transpose the layout that makes it free. JAX's arrays are row-major, so
    XLA would then transpose that result itself, more slowly than hlokiln and with no fusion.
    """
    proto = _classes()["Module"].FromString(stablehlo.to_hlo(module))
    proto.host_program_shape.result = _row_major(proto.host_program_shape.result)
    return bytes(proto.SerializeToString())


def _row_major(encoded: bytes) -> bytes:
    shape = _classes()["Shape"].FromString(encoded)
    shape.ClearField("layout")
    shape.tuple_shapes[:] = [_row_major(element) for element in shape.tuple_shapes]
    return bytes(shape.SerializeToString())


@functools.cache
def _classes() -> Mapping[str, Any]:
    with forks.postponed():  # A program whose modules are all in the disk cache never pays for importing protobuf.
        from hlokiln.format import schema

    return schema.partial_classes(_EDITED_FIELDS)
