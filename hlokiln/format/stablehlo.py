"""Converts StableHLO to HLO, with jaxlib's converter. Importing this module imports jaxlib, but not JAX.

The adapters, the compiler's reader and `hlokiln warm` all convert here, so that they arrive at the same key.
"""

import math
import re

import numpy as np
from jaxlib import _jax

from hlokiln.errors import MalformedModule, TextPlace, UnsupportedModule

# An entry of MLIR's table of resources: a name, then in hexadecimal a 32-bit alignment and the tensor's bytes.
_RESOURCE = re.compile(r'("[^"]*+"|[\w.$-]++)\s*+:\s*+"0x[0-9A-Fa-f]{8}([0-9A-Fa-f]*+)"')
_USE_OF_RESOURCE = re.compile(
    r"dense_resource<(?P<name>[^<>]++)>"
    r"(?=\s*+:\s*+tensor<(?P<dimensions>(?:\d{1,18}x)*+)(?P<complex>complex<)?[a-z]++(?P<bits>\d{1,3}))"
)


def to_hlo(module: str | bytes) -> bytes:
    """Return a binary HloModuleProto for a module in MLIR's text or bytecode."""
    try:
        computation = _jax.mlir.mlir_module_to_xla_computation(module, use_tuple_args=False)
    except _jax.JaxRuntimeError as error:
        raise UnsupportedModule(f"the program cannot be converted to HLO: {error}") from error
    return bytes(computation.as_serialized_hlo_module_proto())


def with_resources_in_line(text: str) -> str:
    """Copy each tensor in MLIR's table of resources to its uses, since jaxlib's converter ignores that table.

    Every line keeps its number. A use of a resource that the table lacks is left as it is.
    """
    module, opening, rest = text.partition("{-#")
    if not opening:
        return text
    table, closing, after = rest.partition("#-}")
    resources = dict(_RESOURCE.findall(table))

    def literal(use: re.Match[str]) -> str:
        if (digits := resources.get(use["name"])) is None:
            return use[0]
        shape, bits = [int(size) for size in use["dimensions"].split("x")[:-1]], int(use["bits"])
        # MLIR would repeat a resource of one element to fill any shape, so the size has to be checked here.
        size = math.prod(shape) * -(-bits // 8) * (2 if use["complex"] else 1)
        if len(digits) != 2 * size:
            lines = use.string[: use.start()].split("\n")
            place = TextPlace(len(lines), len(lines[-1]) + 1)
            error = MalformedModule(f"{place}: the tensor takes {size} bytes, but its resource has {len(digits) // 2}")
            error.place = place
            raise error
        if bits == 1:  # A resource has a byte for each boolean, but some releases of MLIR read hexadecimal as bits.
            values = np.frombuffer(bytes.fromhex(digits), np.uint8).reshape(shape) != 0
            return f"dense<{str(values.tolist()).lower()}>"
        return f'dense<"0x{digits}">'

    emptied = opening + "\n" * table.count("\n") + closing
    return _USE_OF_RESOURCE.sub(literal, module + emptied + after)
