"""Tensors as NumPy arrays and back, in the same memory."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hlokiln.format.dtypes import DTYPES

# PyTorch cannot hand tensors of these types to NumPy, so they cross over as integers of the same width.
_NARROW_FLOATS = {torch.bfloat16: "bf16", torch.float8_e4m3fn: "f8e4m3fn", torch.float8_e5m2: "f8e5m2"}


def to_numpy(tensor: Any) -> NDArray[Any]:
    if tensor.dtype not in _NARROW_FLOATS:
        return np.asarray(tensor.numpy(force=True))
    bits = tensor.detach().view(torch.int16 if tensor.element_size() == 2 else torch.int8).numpy(force=True)
    return np.asarray(bits.view(DTYPES[_NARROW_FLOATS[tensor.dtype]]))


def from_numpy(array: NDArray[Any], dtype: Any) -> Any:
    return torch.from_numpy(array.view(f"i{array.itemsize}") if dtype in _NARROW_FLOATS else array).view(dtype)
