"""A pool of worker processes. A crash or a time-out costs one process and its job, and affects no other job."""

import asyncio
import logging
import multiprocessing
import multiprocessing.forkserver
import os
import resource
import signal
import sys
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path
from typing import TypeVar

from pebble import ProcessExpired, ProcessPool

from hlokiln.errors import CompileFailed, ServiceUnavailable
from service.common.concurrency import SharedTasks

Argument = TypeVar("Argument")
Result = TypeVar("Result")

_log = logging.getLogger(__name__)

_ATTEMPTS = 2  # One death may be an outside `kill`. A second on the same job is blamed on the job.
_ORPHAN_SECONDS = 5
_RESTART_SECONDS = 1


def start_fork_server(preload: list[str]) -> None:
    """Start the process that workers fork from, without waiting for it. It imports `preload` once for all workers."""
    # The fork server is a new interpreter, which must find each module where this process finds it. It runs as
    # `python -c`, which would otherwise put the working directory first on its path.
    os.environ.update(PYTHONPATH=os.pathsep.join(sys.path), PYTHONSAFEPATH="1")
    multiprocessing.set_forkserver_preload(preload)
    multiprocessing.forkserver.ensure_running()


class WorkerPool:
    """Runs functions in `size` processes, with limits on time and memory. Each process calls `prepare` when it starts.

    Each process is a pebble pool of its own. The processes of one pebble pool share a pipe and its lock, so killing a
    process that is idle or in the middle of a message would break the jobs of the others too.
    """

    def __init__(self, role: str, size: int, prepare: Callable[[], None], seconds: float, memory_bytes: int) -> None:
        self.role = role
        self.size = size
        self._prepare = prepare
        self._seconds = seconds
        self._memory_bytes = memory_bytes
        self._jobs = 0
        self._running: dict[ProcessPool, str] = {}
        # The process that worked last is used next, because it has the warmest caches.
        self._idle: asyncio.LifoQueue[ProcessPool] = asyncio.LifoQueue()
        self._retired: dict[ProcessPool, asyncio.Event] = {}
        self._has_been_warm: set[int] = set()
        self._keepers: SharedTasks[None] = SharedTasks()

    @property
    def warm(self) -> bool:
        """Whether every process has been ready at least once."""
        return len(self._has_been_warm) == self.size

    @property
    def running(self) -> list[str]:
        """The labels of the jobs that are running."""
        return list(self._running.values())

    @property
    def waiting(self) -> int:
        return self._jobs - len(self._running)

    def start(self) -> None:
        for place in range(self.size):
            self._keepers.start(str(place), partial(self._keep_filled, place))

    async def close(self) -> None:
        await self._keepers.close()

    async def run(self, label: str, function: Callable[[Argument], Result], argument: Argument) -> Result:
        """Return `function(argument)`, computed in a worker. If the worker dies, the call is tried once more."""
        self._jobs += 1
        try:
            deaths = 0
            # Finding a process that died while idle does not count as an attempt, and that can happen once per process.
            for _ in range(self.size + _ATTEMPTS):
                try:
                    return await self._attempt(label, function, argument)
                except BrokenProcessPool:
                    _log.warning("an idle %s worker died", self.role)
                except ProcessExpired as death:
                    cause = signal.strsignal(-death.exitcode) if death.exitcode < 0 else f"status {death.exitcode}"
                    _log.warning("%s worker %s died on %s: %s", self.role, death.pid, label, cause)
                    deaths += 1
                    if deaths == _ATTEMPTS:
                        raise CompileFailed(f"{deaths} {self.role} workers died on this module ({cause})") from None
            raise ServiceUnavailable(f"the {self.role} workers keep dying")
        finally:
            self._jobs -= 1

    async def _attempt(self, label: str, function: Callable[[Argument], Result], argument: Argument) -> Result:
        worker = await self._idle.get()
        self._running[worker] = label
        reusable = True
        try:
            if not worker.active:
                raise BrokenProcessPool
            async with asyncio.timeout(self._seconds):
                return await asyncio.wrap_future(worker.schedule(_call, (function, argument, self._seconds)))
        except TimeoutError:
            reusable = False
            raise CompileFailed(f"the {self.role} stage ran past its limit of {self._seconds:g} seconds") from None
        except MemoryError:
            reusable = False
            raise CompileFailed(f"the {self.role} stage ran past its limit of {self._memory_bytes} bytes") from None
        except (BrokenProcessPool, ProcessExpired, asyncio.CancelledError):
            reusable = False
            raise
        finally:
            del self._running[worker]
            if reusable:
                self._idle.put_nowait(worker)
            else:
                self._retired[worker].set()

    async def _keep_filled(self, place: int) -> None:
        """Keep one place in the pool filled: start a process, offer it once warm, and replace it when it retires."""
        while True:
            worker = ProcessPool(1, context=multiprocessing.get_context("forkserver"))
            self._retired[worker] = asyncio.Event()
            try:
                # The first call starts the process, and blocks until the fork server has finished its imports.
                started = await asyncio.to_thread(worker.schedule, _initialize, (self._prepare, self._memory_bytes))
                _log.info("%s worker %d is warm", self.role, await asyncio.wrap_future(started))
                self._has_been_warm.add(place)
                self._idle.put_nowait(worker)
                await self._retired[worker].wait()
            except Exception:
                _log.exception("a %s worker failed to start", self.role)
                await asyncio.sleep(_RESTART_SECONDS)
            finally:
                await asyncio.to_thread(_stop, worker)
                del self._retired[worker]


def _stop(worker: ProcessPool) -> None:
    worker.stop()  # type: ignore[no-untyped-call]
    worker.join()


def _initialize(prepare: Callable[[], None], memory_bytes: int) -> int:
    # pebble handles SIGTERM in Python, and a Python handler cannot run while LLVM is busy.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    prepare()
    # The limit applies to address space, so it is added to what the loaded libraries have already reserved.
    limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + memory_bytes
    _, ceiling = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (limit if ceiling < 0 else min(limit, ceiling), ceiling))
    return os.getpid()


def _call(function: Callable[[Argument], Result], argument: Argument, seconds: float) -> Result:
    # The parent normally enforces the time limit. This alarm ends a hung job if the parent has been killed.
    signal.setitimer(signal.ITIMER_REAL, seconds + _ORPHAN_SECONDS)
    try:
        return function(argument)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
