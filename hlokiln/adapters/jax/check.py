"""`HLOKILN_CHECK=1`: runs each function's first call on XLA as well, and compares the results and the times."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from hlokiln.adapters.comparison import first_difference, needs_another_run
from hlokiln.adapters.jax import seam
from hlokiln.embedded import tally
from hlokiln.format import imports
from hlokiln.runtime.artifact import Artifact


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
        tally.count_check(tally.Check(unchecked.name, first_difference(ours, theirs), seconds, "XLA", xla_seconds))


def _run(executable: Any, arrays: Sequence[Any]) -> tuple[list[NDArray[Any]], float]:
    """Return an executable's results and its best time. Each run gets copies, since it may be donated its arguments."""
    times: list[float] = []
    while needs_another_run(times):
        with jax.transfer_guard("allow"):
            copies = [jax.device_put(array, may_alias=False).block_until_ready() for array in arrays]
        start = time.perf_counter()
        shards = executable.execute_sharded(copies).disassemble_into_single_device_arrays()
        results = [shard.block_until_ready() for (shard,) in shards]
        times.append(time.perf_counter() - start)
    return [np.array(result._single_device_array_to_np_array_did_copy()[0]) for result in results], min(times)
