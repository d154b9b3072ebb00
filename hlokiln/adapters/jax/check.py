"""`HLOKILN_CHECK=1`: runs each function's first call on XLA as well, and compares the results and the times."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from hlokiln.adapters.jax import seam
from hlokiln.embedded import tally
from hlokiln.format import imports
from hlokiln.runtime.artifact import Artifact

_MOST_RUNS = 5
_ENOUGH_SECONDS = 0.2
"""A function is run up to `_MOST_RUNS` times, or until it has taken this long, and its quickest run counts."""


class _Unchecked(NamedTuple):
    executable: Any
    """Held so that its `id` stays its own."""
    name: str
    compile_with_xla: Callable[[], Any]


_unchecked: dict[int, _Unchecked] = {}


def is_repeatable(call: seam.CompileCall, artifact: Artifact) -> bool:
    """Return whether running a module again has no effect that anyone could see, and gives the same results."""
    has_effects = any(each.has_side_effect for each in imports.of_manifest(artifact.manifest))
    return not (call.callbacks or has_effects or artifact.manifest["takes_seed"])


def on_first_call(executable: Any, call: seam.CompileCall, name: str) -> None:
    seam.watch_first_calls(_check)
    _unchecked[id(executable)] = _Unchecked(executable, name, call.compile_with_xla)


def _check(executable: Any, arguments: Callable[[], Sequence[Any]]) -> None:
    if unchecked := _unchecked.pop(id(executable), None):
        arrays = arguments()
        if len(arrays) != len(executable.get_parameter_layouts()):
            return  # The function takes a token that orders effects, which JAX adds later.
        ours, seconds = _run(executable, arrays)
        theirs, xla_seconds = _run(unchecked.compile_with_xla(), arrays)
        differences = (f"result {n}: {text}" for n, pair in enumerate(zip(ours, theirs)) if (text := difference(*pair)))
        tally.count_check(tally.Check(unchecked.name, next(differences, None), seconds, xla_seconds))


def _run(executable: Any, arrays: Sequence[Any]) -> tuple[list[NDArray[Any]], float]:
    """Return an executable's results and its best time. Each run gets copies, since it may be donated its arguments."""
    times: list[float] = []
    while len(times) < _MOST_RUNS and sum(times) < _ENOUGH_SECONDS:
        with jax.transfer_guard("allow"):
            copies = [jax.device_put(array, may_alias=False).block_until_ready() for array in arrays]
        start = time.perf_counter()
        shards = executable.execute_sharded(copies).disassemble_into_single_device_arrays()
        results = [shard.block_until_ready() for (shard,) in shards]
        times.append(time.perf_counter() - start)
    return [np.array(result._single_device_array_to_np_array_did_copy()[0]) for result in results], min(times)


def difference(ours: NDArray[Any], theirs: NDArray[Any]) -> str | None:
    """Describe how two results differ, unless rounding explains it.

    Sums may be reordered, so an element's error scales with the largest element, and not with its own size. Half of the
    type's digits must agree on that scale. Integers and truth values must be equal.
    """
    if jax.dtypes.issubdtype(ours.dtype, np.inexact):
        tolerance = math.sqrt(jax.dtypes.finfo(ours.dtype).eps)
        wide = np.complex128 if ours.dtype.kind == "c" else np.float64
        ours, theirs = ours.astype(wide), theirs.astype(wide)
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        is_wrong = ~np.isclose(ours, theirs, rtol=0, atol=tolerance * scale, equal_nan=True)
    else:
        is_wrong = np.asarray(ours != theirs)
    if not is_wrong.any():
        return None
    at = tuple(map(int, np.argwhere(is_wrong)[0]))
    first = f"at {list(at)} hlokiln has {ours[at]} and XLA has {theirs[at]}"
    return f"{is_wrong.sum()} of {is_wrong.size} elements differ; {first}"
