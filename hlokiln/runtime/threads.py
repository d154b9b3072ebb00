"""The process's thread pools.

Every CPU artifact carries the pool's code as its `runtime` section. A process loads each distinct version of that
section once, so all the modules from one compiler share one set of threads.
"""

import ctypes
import os

from hlokiln.format import abi
from hlokiln.runtime.cores import available_cores
from hlokiln.runtime.linker import Library
from hlokiln.runtime.memory import AlignedBuffer

_MOST_THREADS = 1024


class Runtime:
    """A loaded `runtime` section, and the state of its pool. The threads start with the first parallel kernel."""

    def __init__(self, object_file: bytes) -> None:
        self._library = Library(object_file, abi.LAUNCH)
        self.launch = self._library.address(abi.LAUNCH)
        self.threads = pool_threads()
        self.pool = AlignedBuffer(abi.pool_size(self.threads))
        self._reset()
        # The threads never end, so their code and state must outlive even the interpreter's shutdown.
        for immortal in (self, self._library, self.pool):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(immortal))
        # A forked child has none of the threads. From the initial state, its first parallel kernel starts new ones.
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.pool.bytes[:] = 0
        ctypes.c_int64.from_address(self.pool.address).value = self.threads


_runtimes: dict[bytes, Runtime] = {}


def runtime_for(object_file: bytes) -> Runtime:
    """Return the process's one `Runtime` for this `runtime` section, even if two threads are first to ask at once."""
    return _runtimes.get(object_file) or _runtimes.setdefault(object_file, Runtime(object_file))


def pool_threads(default: int | None = None) -> int:
    """Return the size of a thread pool: HLOKILN_THREADS if that is set, or else `default` or the available cores."""
    if chosen := os.environ.get("HLOKILN_THREADS"):
        if not chosen.isdecimal() or not 1 <= int(chosen) <= _MOST_THREADS:
            raise ValueError(f"HLOKILN_THREADS is {chosen!r}, not a number from 1 to {_MOST_THREADS}")
        return int(chosen)
    return min(default or available_cores(), _MOST_THREADS)
