"""The process's thread pools: one for each version of the runtime, however many modules are loaded."""

import ctypes
import functools
import os

from hlokiln.format import abi
from hlokiln.runtime.cores import available_cores
from hlokiln.runtime.linker import Library
from hlokiln.runtime.memory import AlignedBuffer

_MOST_THREADS = 1024


class Runtime:
    """A loaded runtime object with its pool. Neither is ever freed, since the pool's threads never end."""

    def __init__(self, object_file: bytes) -> None:
        self._library = Library(object_file, abi.LAUNCH)
        self.launch = self._library.address(abi.LAUNCH)
        self.threads = pool_threads()
        self.pool = AlignedBuffer(abi.pool_size(self.threads))
        self._reset()
        for immortal in (self, self._library, self.pool):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(immortal))
        os.register_at_fork(after_in_child=self._reset)  # A child has none of the threads, and starts its own.

    def _reset(self) -> None:
        self.pool.bytes[:] = 0
        ctypes.c_int64.from_address(self.pool.address).value = self.threads


@functools.cache
def runtime_for(object_file: bytes) -> Runtime:
    return Runtime(object_file)


def pool_threads() -> int:
    """HLOKILN_THREADS, or else as many cores as the affinity mask and the container's CPU quota allow."""
    if chosen := os.environ.get("HLOKILN_THREADS"):
        if not chosen.isdecimal() or not 1 <= int(chosen) <= _MOST_THREADS:
            raise ValueError(f"HLOKILN_THREADS is {chosen!r}, not a number from 1 to {_MOST_THREADS}")
        return int(chosen)
    return min(available_cores(), _MOST_THREADS)
