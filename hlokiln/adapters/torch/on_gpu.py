"""Runs a GPU artifact on PyTorch's CUDA tensors, which cross over through DLPack and never visit the host.

PyTorch orders its current stream before the loader's as it hands a tensor over, and a call returns only when its
results are complete.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.export.passes import move_to_device_pass

from hlokiln.adapters.torch.numpy_views import from_numpy, to_numpy
from hlokiln.runtime.gpu.arrays import can_cross
from hlokiln.runtime.gpu.executable import GpuExecutable

_DEVICE_TYPE = "cuda"


def as_if_on_the_cpu(exported: Any) -> Any:
    """Remove the devices from an exported program. A module names none, and the model itself stays where it is."""
    exported.example_inputs = None
    return move_to_device_pass(exported, "cpu")


def run(executable: GpuExecutable, tensors: Sequence[Any], dtypes: Sequence[Any], seed: int | None) -> list[Any]:
    """Return the results, which have `dtypes`. They stay on the executable's GPU if any of the `tensors` is there."""
    _, number = executable.dlpack_device
    there = [tensor.device.type == _DEVICE_TYPE and (tensor.device.index or 0) == number for tensor in tensors]
    arguments = [
        tensor.detach().resolve_conj().resolve_neg().contiguous() if is_there and tensor.numel() else to_numpy(tensor)
        for tensor, is_there in zip(tensors, there)
    ]
    if not any(there):
        return list(map(from_numpy, executable(*arguments, seed=seed), dtypes))
    device = tensors[there.index(True)].device
    return [
        torch.from_dlpack(result)
        if can_cross(result.dtype, result.shape)
        else from_numpy(np.asarray(result), dtype).to(device)
        for result, dtype in zip(executable(*arguments, seed=seed, on_device=True), dtypes)
    ]
