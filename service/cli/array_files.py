"""Reads and writes NumPy files for `hlokiln run`.

The file format has no names for the types of ml_dtypes, such as bfloat16, so their elements are stored as raw bytes.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlokiln.format.dtypes import DTYPES

_USER_DEFINED = 2  # The value of `dtype.isbuiltin` for a type that another package has added to NumPy.


def load(path: Path, parameter: Mapping[str, Any]) -> NDArray[Any]:
    """Read the argument for one parameter, and check it against the parameter's type and shape."""
    try:
        with path.open("rb") as file:
            array: NDArray[Any] = np.lib.format.read_array(file, allow_pickle=False)
    except ValueError as error:
        raise ValueError(f"{path} is not a usable .npy file: {error}") from error
    dtype, shape = DTYPES[parameter["dtype"]], tuple(parameter["shape"])
    if (array.dtype, array.shape) != (_storable(dtype), shape):
        raise ValueError(f"{path} holds {array.dtype} of shape {array.shape}, not {dtype} of shape {shape}")
    return array.view(dtype)


def save(path: Path, arrays: Sequence[NDArray[Any]]) -> None:
    with path.open("wb") as file:
        np.savez(file, *(array.view(_storable(array.dtype)) for array in arrays))


def _storable(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(f"V{dtype.itemsize}") if dtype.isbuiltin == _USER_DEFINED else dtype
