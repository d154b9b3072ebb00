"""Runs a GPU artifact on JAX's own GPU arrays, which cross over through DLPack and never visit the host.

JAX orders each argument before the loader's stream as it hands the argument over, and a call returns only when its
results are complete.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import core, dtypes, sharding_impls
from jaxlib import _jax

from hlokiln.adapters.jax import arrays
from hlokiln.runtime.gpu.arrays import can_cross
from hlokiln.runtime.gpu.executable import GpuExecutable

_PLATFORM = "gpu"


def device_of(executable: GpuExecutable) -> Any | None:
    """Return JAX's device for the GPU that holds `executable`, or None if JAX does not use that GPU."""
    _, number = executable.dlpack_device
    return next((d for d in jax.local_devices() if (d.platform, d.local_hardware_id) == (_PLATFORM, number)), None)


def runner(
    executable: GpuExecutable, device: Any, constants: Sequence[Any], jaxpr: Any, donated: Sequence[int]
) -> Callable[[Sequence[Any]], list[Any]]:
    """Return the function from a call's flat arguments to its flat results."""
    readers = [functools.partial(_read, aval, device, arrays.reader(aval)) for aval in jaxpr.in_avals]
    makers = [functools.partial(_make, aval, device) for aval in jaxpr.out_avals]
    weights = [_uploaded(array, device) for array in constants]

    def run(leaves: Sequence[Any]) -> list[Any]:
        # A donated array is copied on the device. JAX may have work queued that still reads it, so it is not written.
        results = executable(*weights, *(read(leaf) for read, leaf in zip(readers, leaves)), on_device=True)
        for number in donated:
            if isinstance(leaves[number], jax.Array):
                leaves[number].delete()
        return [make(result) for make, result in zip(makers, results)]

    return run


def _uploaded(array: Any, device: Any) -> Any:
    """Put a closed-over array on the device once, unless JAX would narrow its type or could not hand it over."""
    is_kept = can_cross(array.dtype, array.shape) and dtypes.canonicalize_dtype(array.dtype) == array.dtype
    return jax.device_put(array, device) if is_kept else array


def _read(aval: Any, device: Any, through_host: Callable[[Any], Any], leaf: Any) -> Any:
    array = leaf._base_array if arrays.is_key(aval) else leaf
    is_there = isinstance(array, jax.Array) and array.devices() == {device} and can_cross(array.dtype, array.shape)
    return array if is_there else through_host(leaf)


def _make(aval: Any, device: Any, result: Any) -> Any:
    if aval.dtype == dtypes.float0:
        return np.zeros(aval.shape, aval.dtype)
    array = jax.dlpack.from_dlpack(result) if can_cross(result.dtype, result.shape) else np.asarray(result)
    # This copies nothing that is on the device already. It restores what DLPack does not carry: that a type is weak.
    sharding = sharding_impls.make_single_device_sharding(device)
    array = _jax.batched_device_put(core.physical_aval(aval), sharding, [array], [device], False, enable_x64=None)
    return jax.random.wrap_key_data(array, impl=aval.dtype._impl) if arrays.is_key(aval) else array
