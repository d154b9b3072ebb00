"""JAX's arrays as NumPy's and back, sharing their memory."""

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

_MEMORY = "_hlokiln_memory"  # On an array that we made: a weak reference to the NumPy array that it looks into.


def type_of(leaf: Any) -> Hashable:
    """All that a trace sees of an array, a scalar or a `ShapeDtypeStruct`."""
    if type(leaf) is np.ndarray:  # Making its abstract value would cost as much as a small kernel.
        return leaf.shape, dtypes.canonicalize_dtype(leaf.dtype), False
    aval = leaf.aval if type(leaf) is ArrayImpl else core.shaped_abstractify(leaf)
    return aval.shape, aval.dtype, aval.weak_type


def _is_key(aval: Any) -> bool:
    return bool(dtypes.issubdtype(aval.dtype, dtypes.prng_key))


def reader(aval: Any) -> Callable[[Any], NDArray[Any]]:
    """How an argument of this type becomes the module's parameter."""
    if _is_key(aval):
        return lambda key: np.asarray(key._base_array)
    if aval.dtype == dtypes.float0:
        return lambda _: np.zeros(aval.shape, np.bool_)
    return functools.partial(np.asarray, dtype=aval.dtype)


def maker(aval: Any) -> Callable[[NDArray[Any]], Any]:
    """How the module's result becomes a value of this type."""
    if aval.dtype == dtypes.float0:
        return lambda _: np.zeros(aval.shape, aval.dtype)
    stored, devices = core.physical_aval(aval), jax.local_devices(backend="cpu")[:1]
    sharding = sharding_impls.make_single_device_sharding(*devices)

    def make(result: NDArray[Any]) -> Any:
        # `jax.device_put` ends here too, at many times the cost, and it forgets that a type is weak.
        array = _jax.batched_device_put(stored, sharding, [result], devices, False, enable_x64=None)
        setattr(array, _MEMORY, weakref.ref(result))
        return array

    if _is_key(aval):
        return lambda result: jax.random.wrap_key_data(make(result), impl=aval.dtype._impl)
    return make


def donate(donated: Mapping[int, Any], parameters: list[NDArray[Any]]) -> None:
    """Delete the donated arrays, as JAX does, and leave writable just those parameters that nothing else can see.

    JAX's array may share its memory with the NumPy array that it was made from, or with a view that the caller took.
    Only for memory of our own can that be ruled out, by counting references. The rest is copied, once.
    """
    memories: dict[int, Any] = {number: getattr(leaf, _MEMORY, lambda: None) for number, leaf in donated.items()}
    for number, memory in memories.items():
        if memory() is not None:
            parameters[number] = memory()  # In place of a view, which would count as a reference.
    for leaf in donated.values():
        if isinstance(leaf, jax.Array):
            leaf.delete()
    _jax.collect_garbage()  # jaxlib puts off letting go of Python's objects.
    alone = _references([object()], 0)
    for number, memory in memories.items():
        if memory() is None or _references(parameters, number) > alone:
            parameters[number] = parameters[number].view()
            parameters[number].flags.writeable = False


def _references(holder: list[Any], number: int) -> int:
    return sys.getrefcount(holder[number])
