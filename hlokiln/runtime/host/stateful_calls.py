"""Makes a library call whose target keeps state.

Such a target has a second handler, which creates the state, and jaxlib does not reveal that one. So XLA is given a
module that is just this call, and the program runs that module as it would a callback, on copies of the arrays.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxlib import xla_client

from hlokiln.format.imports import Import, ImportedArray

_MLIR_TYPES = {"pred": "i1", "bf16": "bf16", "c64": "complex<f32>", "c128": "complex<f64>"}


def has_hidden_handler(target: str, handlers: Mapping[str, Any]) -> bool:
    """Return whether `handlers`, which jaxlib lists for `target`, are not all that it was registered with.

    XLA ignores a second registration that equals the first, and refuses any other.
    """
    try:
        xla_client.register_custom_call_target(target, handlers, "cpu", api_version=1)
    except jax.errors.JaxRuntimeError:
        return True
    return False


def function_for(call: Import) -> Callable[..., list[Any]]:
    """Return a function that makes `call`, or raise `JaxRuntimeError` if the library refuses to create its state."""
    device = jax.local_devices(backend="cpu")[0]
    devices = xla_client.DeviceList((device,))
    executable = device.client.compile_and_load(_module(call), devices, xla_client.CompileOptions())

    def run(*operands: Any) -> list[Any]:
        with jax.transfer_guard("allow"), jax.enable_x64(True):
            arrays = [jax.device_put(operand, device) for operand in operands if operand is not None]
            results = iter(executable.execute_sharded(arrays).disassemble_into_single_device_arrays())
            return [None if array.dtype == "token" else np.asarray(next(results)[0]) for array in call.results]

    return run


def _module(call: Import) -> str:
    """Return StableHLO whose `main` takes the call's operands and returns its results, apart from the tokens."""
    parameters = {f"%x{n}": _type(array) for n, array in enumerate(call.operands) if array.dtype != "token"}
    returned = {f"%y#{n}": _type(array) for n, array in enumerate(call.results) if array.dtype != "token"}
    operands = ["%token" if array.dtype == "token" else f"%x{n}" for n, array in enumerate(call.operands)]
    aliases = [
        f"#stablehlo.output_operand_alias<output_tuple_indices = {[result] if len(call.results) > 1 else []}, "
        f"operand_index = {operand}, operand_tuple_indices = []>"
        for result, operand in call.aliases
    ]
    target = "".join(f"\\{byte:02X}" for byte in call.target.encode())
    assignment = f"%y:{len(call.results)} =" if call.results else ""
    return f"""
        func.func public @main({", ".join(map(": ".join, parameters.items()))}) -> ({", ".join(returned.values())}) {{
          %token = stablehlo.create_token : !stablehlo.token
          {assignment} stablehlo.custom_call @"{target}"({", ".join(operands)}) {{
            api_version = 4 : i32, has_side_effect = true, backend_config = {call.attributes or "{}"},
            operand_layouts = [{_layouts(call.operands)}], result_layouts = [{_layouts(call.results)}],
            output_operand_aliases = [{", ".join(aliases)}]
          }} : ({", ".join(map(_type, call.operands))}) -> ({", ".join(map(_type, call.results))})
          "func.return"({", ".join(returned)}) : ({", ".join(returned.values())}) -> ()
        }}"""


def _type(array: ImportedArray) -> str:
    if array.dtype == "token":
        return "!stablehlo.token"
    element = _MLIR_TYPES.get(array.dtype) or {"s": "i", "u": "ui", "f": "f"}[array.dtype[0]] + array.dtype[1:].upper()
    return f"tensor<{'x'.join([*map(str, array.shape), element])}>"


def _layouts(arrays: Sequence[ImportedArray]) -> str:
    return ", ".join(f"dense<{[*reversed(x.major_to_minor)] or ''}> : tensor<{len(x.shape)}xindex>" for x in arrays)
