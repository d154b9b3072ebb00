"""HLO's element types, and the NumPy dtypes that hold them. A type narrower than 8 bits takes a whole byte.

NumPy lacks bf16 and the narrower types, so those come from `ml_dtypes`. Some releases of that package take seconds to
import, so it is imported only when the dtype of such a type is asked for.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hlokiln import forks

_IN_NUMPY = {
    "pred": "bool",
    **{f"s{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"c{bits}": f"complex{bits}" for bits in (64, 128)},
}
_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_IN_ML_DTYPES = {
    **{f"s{bits}": f"int{bits}" for bits in (2, 4)},
    **{f"u{bits}": f"uint{bits}" for bits in (2, 4)},
    "f4e2m1fn": "float4_e2m1fn",
    **{f"f6{encoding}": f"float6_{encoding}" for encoding in ("e2m3fn", "e3m2fn")},
    **{f"f8{encoding}": f"float8_{encoding}" for encoding in _FLOAT8},
    "bf16": "bfloat16",
}

DTYPE_NAMES = _IN_NUMPY | _IN_ML_DTYPES
"""For each element type, the `name` of its dtype."""


class _Dtypes(Mapping[str, np.dtype[Any]]):
    """A mapping whose values are made on demand. Listing or testing its keys imports nothing."""

    def __getitem__(self, element: str) -> np.dtype[Any]:
        return _dtype(element)

    def __contains__(self, element: object) -> bool:
        return element in DTYPE_NAMES

    def __iter__(self) -> Iterator[str]:
        return iter(DTYPE_NAMES)

    def __len__(self) -> int:
        return len(DTYPE_NAMES)


DTYPES: Mapping[str, np.dtype[Any]] = _Dtypes()
"""For each element type, such as "f32" or "bf16", its dtype."""


def itemsize(element: str) -> int:
    """Return the number of bytes that one element takes, without importing `ml_dtypes`."""
    if element in _IN_ML_DTYPES:
        return 2 if element == "bf16" else 1
    return _dtype(element).itemsize


def finfo(element: str) -> Any:
    """Return what `numpy.finfo` would, for any floating-point element type."""
    return _package(element).finfo(_dtype(element))


@functools.cache
def _dtype(element: str) -> np.dtype[Any]:
    name = DTYPE_NAMES[element]
    dtype: np.dtype[Any] = np.dtype(getattr(_package(element), name))
    return dtype


@functools.cache
def _package(element: str) -> Any:
    if element in _IN_NUMPY:
        return np
    with forks.postponed():
        import ml_dtypes
    return ml_dtypes
