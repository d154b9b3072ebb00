"""The queue of jobs. It compiles each key once, however many requests ask for that key."""

import logging
import socket
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import NamedTuple

from hlokiln.errors import QueueFull, ServiceUnavailable
from service.cache import failures
from service.cache.cache import Cache
from service.cache.entry import CacheStatus, Entry
from service.cache.stores.signed import UntrustedEntry
from service.common.concurrency import SharedTasks
from service.compile import work
from service.compile.job import PRIORITIES, CompileJob, JobSummary, Priority, Progress
from service.compile.runner import JobRunner

_log = logging.getLogger(__name__)


class QueueLoad(NamedTuple):
    """The numbers of worker processes, of running jobs, and of waiting jobs at each priority."""

    workers: int
    running: int
    waiting: dict[Priority, int]


class WorkerNode(NamedTuple):
    """A node that has worker processes, and the jobs that they are running."""

    name: str
    compiler: str
    processes: int
    jobs: list[JobSummary]


def after_joining(status: CacheStatus) -> CacheStatus:
    """Return the status of a request that waited for another request, which ended with `status`."""
    return "joined" if status == "miss" else status


class CompileQueue(ABC):
    """What the local queue and the fleet's queue have in common: sharing jobs between requests, and the size limit."""

    def __init__(self, cache: Cache, max_waiting: int) -> None:
        self._cache = cache
        self._max_waiting = max_waiting
        self._jobs: dict[str, CompileJob] = {}
        """The jobs that this node is waiting for, by key."""
        self._waits: SharedTasks[tuple[Entry, CacheStatus]] = SharedTasks()

    @property
    def generation(self) -> int:
        """A number that changes whenever the store may have lost its latest writes, as it does in a failover."""
        return 0

    async def obtain(self, job: CompileJob) -> tuple[Entry, CacheStatus]:
        """Return the entry for the job's key: from the cache, from an equal job in progress, or by running this job."""
        first = self._jobs.setdefault(job.key, job)
        if job.priority == "interactive" != first.priority:
            self._promote(first)
        entry, status = await self._waits.share(job.key, lambda: self._find_or_compile(first))
        return entry, status if first is job else after_joining(status)

    async def check_room(self, priority: Priority, promised: int = 0) -> None:
        """Raise QueueFull unless one more job fits.

        `promised` counts asynchronous requests that were accepted but whose jobs may not have reached the queue yet.
        Each priority has its own limit, so that warming cannot shut out a request that someone is waiting for.
        """
        load = await self.load()
        # Periodic sampling alone would miss a short burst.
        self._cache.gauge("queued", sum(load.waiting.values()))
        if max(load.waiting[priority] + load.running, promised) >= max(load.workers, 1) + self._max_waiting:
            raise QueueFull(f"the compile queue is full, at {self._max_waiting} waiting jobs")

    @abstractmethod
    async def start(self) -> None: ...

    async def close(self) -> None:
        await self._waits.close()

    @abstractmethod
    async def load(self) -> QueueLoad: ...

    @abstractmethod
    async def workers(self) -> list[WorkerNode]:
        """Return the live nodes that have workers, whatever their compiler version."""

    @abstractmethod
    async def waiting(self, priority: Priority, count: int) -> list[JobSummary]:
        """Return the first `count` jobs that wait at this priority."""

    @abstractmethod
    async def progress(self, key: str) -> Progress | None:
        """Return whether the key's job is queued or running, or None if there is no such job."""

    @abstractmethod
    async def _compile(self, job: CompileJob) -> tuple[Entry, CacheStatus]:
        """Have a worker run the job, and return its entry."""

    def _promote(self, job: CompileJob) -> None:
        """Move a warming job ahead, because an interactive request now waits for it."""
        job.priority = "interactive"

    async def _find_or_compile(self, job: CompileJob) -> tuple[Entry, CacheStatus]:
        try:
            # The lookup is inside the shared task. If it came before, an equal job could end just after the lookup
            # missed, and the key would be compiled twice.
            with suppress(UntrustedEntry):
                if entry := await self._cache.get(job.key, is_own_key=True):
                    return entry, "hit"
            await failures.raise_remembered(self._cache.store, job.key)
            return await self._compile(job)
        finally:
            del self._jobs[job.key]


class LocalQueue(CompileQueue):
    """The queue of a node without Redis. It lives in the node's memory, and feeds the node's own workers."""

    def __init__(self, cache: Cache, max_waiting: int, runner: JobRunner) -> None:
        super().__init__(cache, max_waiting)
        self._runner = runner
        self._admitted: dict[str, Progress] = {}

    async def start(self) -> None:
        self._runner.pool.start()

    async def close(self) -> None:
        await super().close()
        await self._runner.close()

    async def load(self) -> QueueLoad:
        queued = [job.priority for job in self._queued()]
        waiting = {priority: queued.count(priority) for priority in PRIORITIES}
        return QueueLoad(self._runner.pool.size, len(self._admitted) - len(queued), waiting)

    async def workers(self) -> list[WorkerNode]:
        size, jobs = self._runner.pool.size, list(self._runner.running.values())
        return [WorkerNode(socket.gethostname(), work.COMPILER, size, jobs)] if size else []

    async def waiting(self, priority: Priority, count: int) -> list[JobSummary]:
        return [job.summary(since=job.created) for job in self._queued() if job.priority == priority][:count]

    async def progress(self, key: str) -> Progress | None:
        return self._admitted.get(key)

    def _queued(self) -> list[CompileJob]:
        return [self._jobs[key] for key, progress in self._admitted.items() if progress == "queued"]

    async def _compile(self, job: CompileJob) -> tuple[Entry, CacheStatus]:
        if not self._runner.pool.size:
            raise ServiceUnavailable("this node has no compile workers, and serves only what is cached")
        await self.check_room(job.priority)
        self._admitted[job.key] = "queued"
        try:
            async with self._runner.slots.acquire(lambda: job.priority == "interactive"):
                self._admitted[job.key] = "running"
                entry = await self._runner.run(job)
        finally:
            del self._admitted[job.key]
        try:
            await self._cache.put(entry)
        except ServiceUnavailable as error:  # The artifact exists, so the request can be answered without the store.
            _log.warning("could not store %s: %s", job.key, error)
        return entry, "miss"
