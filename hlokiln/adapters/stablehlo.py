"""Converts StableHLO to HLO, with jaxlib's converter."""

from jaxlib import _jax

from hlokiln.errors import UnsupportedModule


def to_hlo(module: str | bytes) -> bytes:
    """Return a binary HloModuleProto for a module in MLIR's text or bytecode."""
    try:
        computation = _jax.mlir.mlir_module_to_xla_computation(module, use_tuple_args=False)
    except _jax.JaxRuntimeError as error:
        raise UnsupportedModule(f"the program cannot be converted to HLO: {error}") from error
    return bytes(computation.as_serialized_hlo_module_proto())
