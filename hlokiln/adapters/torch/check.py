"""`HLOKILN_CHECK=1`: runs each region's first call in PyTorch as well, and compares the results and the times."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from hlokiln.adapters.comparison import first_difference, needs_another_run
from hlokiln.adapters.torch.numpy_views import to_numpy
from hlokiln.embedded import tally


def compare(
    name: str, ours: Callable[..., list[Any]], theirs: Callable[..., list[Any]], arguments: Sequence[Any]
) -> None:
    (our_results, seconds), (their_results, their_seconds) = _run(ours, arguments), _run(theirs, arguments)
    tally.count_check(
        tally.Check(name, first_difference(our_results, their_results), seconds, "PyTorch", their_seconds)
    )


def _run(function: Callable[..., list[Any]], arguments: Sequence[Any]) -> tuple[list[NDArray[Any]], float]:
    times: list[float] = []
    while needs_another_run(times):
        start = time.perf_counter()
        results = function(arguments)
        times.append(time.perf_counter() - start)
    return [to_numpy(result) for result in results if isinstance(result, torch.Tensor)], min(times)
