"""Runs HLO text on XLA:CPU, which is the check on the reference evaluator itself."""

import jax
import numpy as np
from jax.extend.backend import get_backend
from jax.extend.mlir import hlo_to_stablehlo
from jaxlib import xla_client

try:
    from jaxlib._hlo import hlo_module_from_text
except ImportError:
    from jaxlib._jax import hlo_module_from_text


def run_on_xla(text, *arguments):
    """Return the flat results of a module whose parameters are all arrays."""
    backend = get_backend("cpu")
    devices = xla_client.DeviceList(tuple(backend.devices()[:1]))
    program = hlo_to_stablehlo(hlo_module_from_text(text).as_serialized_hlo_module_proto())
    with jax.enable_x64():
        executable = backend.compile_and_load(program, devices, xla_client.CompileOptions())
        results = executable.execute([jax.device_put(np.array(x, order="C"), devices[0]) for x in arguments])
        return tuple(np.asarray(result) for result in results)
