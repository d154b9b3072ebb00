"""How `HLOKILN_CHECK=1` compares hlokiln with a framework's own way of running a function, which is called its peer."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

_MOST_RUNS = 5
_ENOUGH_SECONDS = 0.2


def needs_another_run(times: Sequence[float]) -> bool:
    """Return whether a function that has taken these times should be timed again. Its quickest run counts."""
    return len(times) < _MOST_RUNS and sum(times) < _ENOUGH_SECONDS


def first_difference(ours: Iterable[NDArray[Any]], theirs: Iterable[NDArray[Any]]) -> str | None:
    """Describe the first of a function's results that differs by more than rounding, if one does."""
    return next(
        (f"result {n}: {text}" for n, pair in enumerate(zip(ours, theirs)) if (text := difference(*pair))), None
    )


def difference(ours: NDArray[Any], theirs: NDArray[Any]) -> str | None:
    """Describe how two results differ, unless rounding explains it.

    Sums may be reordered, so an element's error scales with the largest element, and not with its own size. Half of the
    type's digits must agree on that scale. Integers and truth values must be equal.
    """
    if "float" in ours.dtype.name or ours.dtype.kind == "c":
        tolerance = math.sqrt(ml_dtypes.finfo(ours.dtype).eps)  # type: ignore[no-untyped-call]
        wide = np.complex128 if ours.dtype.kind == "c" else np.float64
        ours, theirs = ours.astype(wide), theirs.astype(wide)
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        is_wrong = ~np.isclose(ours, theirs, rtol=0, atol=tolerance * scale, equal_nan=True)
    else:
        is_wrong = np.asarray(ours != theirs)
    if not is_wrong.any():
        return None
    at = tuple(map(int, np.argwhere(is_wrong)[0]))
    first = f"at {list(at)} hlokiln has {ours[at]} and its peer has {theirs[at]}"
    return f"{is_wrong.sum()} of {is_wrong.size} elements differ; {first}"
