"""Converts JAX arrays to NumPy arrays and back, without copying their memory."""

import functools
import sys
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import numpy as np
from jax._src import core, dtypes, sharding_impls
from jax._src.array import ArrayImpl
from jaxlib import _jax
from numpy.typing import NDArray

# On each JAX array that `maker` made, this attribute is a weak reference to the NumPy array whose memory it shares.
_MEMORY = "_hlokiln_memory"


def type_of(leaf: Any) -> Hashable:
    """Return what a trace can see of an array, a scalar or a `ShapeDtypeStruct`: its shape, dtype and weakness."""
    if type(leaf) is np.ndarray:  # Asking JAX for the abstract value would take as long as a small kernel.
        return leaf.shape, dtypes.canonicalize_dtype(leaf.dtype), False
    aval = leaf.aval if type(leaf) is ArrayImpl else core.shaped_abstractify(leaf)
    return aval.shape, aval.dtype, aval.weak_type


def is_key(aval: Any) -> bool:
    return bool(dtypes.issubdtype(aval.dtype, dtypes.prng_key))


def reader(aval: Any) -> Callable[[Any], NDArray[Any]]:
    """Return the function that converts an argument of this abstract type to the NumPy array that the module takes."""
    if is_key(aval):
        return lambda key: np.asarray(key._base_array)
    if aval.dtype == dtypes.float0:
        return lambda _: np.zeros(aval.shape, np.bool_)
    return functools.partial(np.asarray, dtype=aval.dtype)


def maker(aval: Any) -> Callable[[NDArray[Any]], Any]:
    """Return the function that converts one of the module's results to a JAX value of this abstract type."""
    if aval.dtype == dtypes.float0:
        return lambda _: np.zeros(aval.shape, aval.dtype)
    stored, devices = core.physical_aval(aval), jax.local_devices(backend="cpu")[:1]
    sharding = sharding_impls.make_single_device_sharding(*devices)

    def make(result: NDArray[Any]) -> Any:
        # `jax.device_put` ends in this same call, but costs many times as much and forgets that a type is weak.
        array = _jax.batched_device_put(stored, sharding, [result], devices, False, enable_x64=None)
        setattr(array, _MEMORY, weakref.ref(result))
        return array

    if is_key(aval):
        return lambda result: jax.random.wrap_key_data(make(result), impl=aval.dtype._impl)
    return make


def donate(donated: Mapping[int, Any], parameters: list[NDArray[Any]]) -> None:
    """Delete the donated arrays, as JAX does, and leave writable only those `parameters` that nothing else can see.

    A JAX array may share its memory with the NumPy array that it was made from, or with a view that the caller took.
    That can be ruled out only for a result of an earlier call, by counting the references to its memory. Any other
    donated parameter is made read-only here, so the executable copies it instead of updating it in place.
    """
    memories: dict[int, Any] = {number: getattr(leaf, _MEMORY, lambda: None) for number, leaf in donated.items()}
    for number, memory in memories.items():
        if memory() is not None:
            parameters[number] = memory()  # This replaces a view, which would count as a reference.
    for leaf in donated.values():
        if isinstance(leaf, jax.Array):
            leaf.delete()
    _jax.collect_garbage()  # jaxlib defers releasing the Python objects that a deleted array held.
    alone = _references([object()], 0)  # This is the count for an object that only the list refers to.
    for number, memory in memories.items():
        if memory() is None or _references(parameters, number) > alone:
            parameters[number] = parameters[number].view()
            parameters[number].flags.writeable = False


def _references(holder: list[Any], number: int) -> int:
    return sys.getrefcount(holder[number])
