"""Parses MLIR with jaxlib's bindings, in a context that knows the dialects that frameworks lower to."""

from typing import Any

from jaxlib import _jax
from jaxlib.mlir import ir

# The modules in `jaxlib.mlir.dialects` register the same dialects, but first define a class for every operation.
from jaxlib.mlir._mlir_libs import _chlo, _jax_mlir_ext, _mlirHlo, _sdy, _stablehlo

from emitters.hlo.readers.stablehlo import diagnostics

_PORTABLE_PRODUCER = b"StableHLO_v"
"""A portable artifact names this producer, and its version, at the start of its bytecode."""


def parse(source: str | bytes) -> Any:
    """Return the verified `ir.Module` in MLIR's text or bytecode."""
    context = _new_context()
    if isinstance(source, str):
        try:
            return ir.Module.parse(source.encode(errors="replace"), context)
        except ir.MLIRError as error:
            raise diagnostics.syntax_error(error) from None
    if _PORTABLE_PRODUCER in source[:32]:
        return _jax.mlir.deserialize_portable_artifact(source, context)
    return ir.Module.parse(source, context)


def _new_context() -> Any:
    """Return a context for one module. A context never frees a constant, so sharing one would leak memory."""
    context, upstream = ir.Context(), ir.DialectRegistry()
    context.enable_multithreading(False)
    _jax_mlir_ext.register_dialects(upstream)
    context.append_dialect_registry(upstream)
    for dialect in (_chlo, _sdy, _stablehlo):
        dialect.register_dialect(context)
    _mlirHlo.register_mhlo_dialect(context)
    return context
