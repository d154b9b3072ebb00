"""The process's thread pools: one for each version of the runtime, however many modules are loaded."""

import ctypes
import functools
import math
import os
from pathlib import Path

from hlokiln import abi
from hlokiln.blocks import Block
from hlokiln.linker import Library

_MOST_THREADS = 1024


class Runtime:
    """A loaded runtime object with its pool. Neither is ever freed, since the pool's threads never end."""

    def __init__(self, object_file: bytes) -> None:
        self._library = Library(object_file, abi.LAUNCH)
        self.launch = self._library.address(abi.LAUNCH)
        self.threads = usable_cores()
        self.pool = Block(abi.pool_size(self.threads))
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


def usable_cores() -> int:
    """HLOKILN_THREADS, or else as many cores as the affinity mask and the container's CPU quota allow."""
    if chosen := os.environ.get("HLOKILN_THREADS"):
        if not chosen.isdecimal() or not 1 <= int(chosen) <= _MOST_THREADS:
            raise ValueError(f"HLOKILN_THREADS is {chosen!r}, not a number from 1 to {_MOST_THREADS}")
        return int(chosen)
    quotas = cpu_quotas(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"))
    return min(len(os.sched_getaffinity(0)), *quotas, _MOST_THREADS)


def cpu_quotas(mount: Path, membership: Path) -> list[int]:
    """The quota, in whole cores, of this process's control group and of each one above it."""
    groups = [Path(line.split(":", 2)[2].lstrip("/")) for line in _words(membership) if line.count(":") >= 2]
    quotas = []
    for folder in {Path(), *groups, *(above for group in groups for above in group.parents)}:
        controller = mount / "cpu" / folder
        version_1 = _words(controller / "cpu.cfs_quota_us") + _words(controller / "cpu.cfs_period_us")
        for words in (version_1, _words(mount / folder / "cpu.max")):
            match words:
                case [quota, period] if quota.isdecimal():  # No limit is "-1" or "max".
                    quotas.append(max(1, math.ceil(int(quota) / int(period))))
    return quotas


def _words(path: Path) -> list[str]:
    return path.read_text().split() if os.access(path, os.R_OK) else []
