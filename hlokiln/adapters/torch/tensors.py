"""What compiled code borrows from PyTorch: its threads, its random numbers and memory for results."""

import functools
import math
import sys
import threading
from collections.abc import Mapping
from typing import Any

import torch

from hlokiln.forks import PerProcess
from hlokiln.format.dtypes import DTYPE_NAMES
from hlokiln.runtime.bare import Team, team_in
from hlokiln.runtime.threads import pool_threads

_SMALLEST_REUSED_BYTES = 1 << 18
_MOST_OF_ONE_SIZE = 256
"""A program that collects its results would otherwise make each search for an idle one longer."""


@functools.cache
def pytorch_team() -> Team | None:
    """Return PyTorch's OpenMP runtime. On its threads, our kernels never compete with PyTorch's for the cores."""
    return team_in(torch._C.__file__) if torch.backends.openmp.is_available() else None


def threads() -> int:
    """Return the number of threads for a call, which follows `torch.set_num_threads`."""
    return pool_threads(torch.get_num_threads())


def new_seed() -> Any:
    """Return a tensor of 64 bits from PyTorch's generator, so that `torch.manual_seed` decides a module's numbers."""
    return torch.empty((), dtype=torch.int64, device="cpu").random_()


def allocator_for(entry: Mapping[str, Any]) -> Any:
    """Return a function that makes an uninitialised tensor for a result, from the result's entry in a manifest."""
    dtype, shape = getattr(torch, DTYPE_NAMES[entry["dtype"]]), entry["shape"]
    strides, step = [0] * len(shape), 1
    for axis in reversed(entry["major_to_minor"]):
        strides[axis], step = step, step * max(1, shape[axis])
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST_REUSED_BYTES:
        return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device="cpu")
    return lambda: _storages.get().tensor(size, dtype, shape, strides)


def holders(storage: Any) -> int:
    """Return the number of tensors that use a storage. A NumPy view and a DLPack capsule each hold one."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1  # The Python object counts too.


class _Storages:
    """The memory of large results, which is used again once the program has dropped them.

    The allocator returns such memory to the system, and faulting it back in takes longer than most kernels take to
    fill it. At most twice as many bytes are kept as the results that were ever alive at once.
    """

    def __init__(self) -> None:
        self._by_size: dict[int, list[Any]] = {}
        self._most_in_use = 0
        self._lock = threading.Lock()

    def tensor(self, size: int, dtype: Any, shape: list[int], strides: list[int]) -> Any:
        with self._lock:
            kept = self._by_size[size] = self._by_size.pop(size, [])  # The sizes stay in order of last use.
            position = next((position for position in range(len(kept)) if _is_idle(kept, position)), None)
            if position is not None and not _is_plain(kept[position], size):
                del kept[position]
                position = None
            if position is None:
                del kept[:-_MOST_OF_ONE_SIZE]
                self._trim(size)
                position = len(kept)
                kept.append(torch.UntypedStorage(size, device="cpu"))
            kept.append(kept.pop(position))  # The next search starts with those that have been in use longest.
            return torch.empty(0, dtype=dtype, device="cpu").set_(kept[-1], 0, shape, strides)

    def _trim(self, needed: int) -> None:
        idle = {size: [n for n in range(len(kept)) if _is_idle(kept, n)] for size, kept in self._by_size.items()}
        total = needed + sum(size * len(kept) for size, kept in self._by_size.items())
        self._most_in_use = max(self._most_in_use, total - sum(size * len(each) for size, each in idle.items()))
        for size, positions in idle.items():
            while positions and total > 2 * self._most_in_use:
                del self._by_size[size][positions.pop()]
                total -= size
            if size != needed and not self._by_size[size]:
                del self._by_size[size]


def _references(kept: list[Any], position: int) -> int:
    return sys.getrefcount(kept[position])


_IDLE_REFERENCES = _references([object()], 0)


def _is_idle(kept: list[Any], position: int) -> bool:
    return not holders(kept[position]) and _references(kept, position) == _IDLE_REFERENCES


def _is_plain(storage: Any, size: int) -> bool:
    """Return whether a storage is still as it was made: not resized, shared with another process or lent to NumPy."""
    return bool(storage.nbytes() == size and storage.resizable() and not storage.is_shared())


_storages = PerProcess(_Storages)
