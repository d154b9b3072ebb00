"""An API node's side of the fleet's queue: it posts jobs and waits for their entries."""

import asyncio
import time
from contextlib import suppress
from dataclasses import asdict

from hlokiln.errors import ServiceUnavailable
from service.cache import failures
from service.cache.cache import Cache
from service.cache.entry import CacheStatus, Entry
from service.cache.stores.base import StoreUnreachable, outlasting
from service.cache.stores.redis import RedisStore
from service.common import documents
from service.common.concurrency import SharedTasks, repeat
from service.common.settings import Settings
from service.compile import work
from service.compile.fleet import board, protocol
from service.compile.fleet.worker import FleetWorker
from service.compile.job import CompileJob, JobSummary, Priority, Progress
from service.compile.queue import CompileQueue, QueueLoad, WorkerNode
from service.compile.runner import JobRunner
from service.observe import logs

_POLL_SECONDS = 2
_POLLS_A_SECOND = 10  # This limit is for all jobs together, so that polling for a long queue does not slow down hits.
_LISTEN_SECONDS = 0.5


class FleetQueue(CompileQueue):
    """The queue of a node on Redis. If the node has workers of its own, they take jobs like any worker node."""

    def __init__(self, settings: Settings, store: RedisStore, cache: Cache, runner: JobRunner) -> None:
        super().__init__(cache, settings.max_queue)
        self._store = store
        self._board = board.Board(store)
        self._keys = runner.keys
        self._worker_wait_seconds = settings.worker_wait_seconds
        self._worker = FleetWorker(settings, store, cache, runner) if settings.workers else None
        self._wakeups: dict[str, asyncio.Queue[failures.Failure | None]] = {}
        """By key, the signals that wake the task that waits for a job. A signal may carry the failure of the job."""
        self._listener: SharedTasks[None] = SharedTasks()

    @property
    def generation(self) -> int:
        return self._store.link.generation

    async def start(self) -> None:
        self._listener.start("endings", lambda: repeat(self._listen, _LISTEN_SECONDS))
        if self._worker:
            self._worker.start()

    async def close(self) -> None:
        await super().close()
        await self._listener.close()
        if self._worker:
            await self._worker.close()

    async def load(self) -> QueueLoad:
        return QueueLoad(sum(each.workers for each in await self._heartbeats()), *await self._board.count())

    async def workers(self) -> list[WorkerNode]:
        heartbeats = sorted((await protocol.heartbeats(self._store)).items())
        return [WorkerNode(name, each.compiler, each.workers, each.tasks) for name, each in heartbeats]

    async def waiting(self, priority: Priority, count: int) -> list[JobSummary]:
        return [
            JobSummary(key, order.name, order.target, order.created)
            for key, document in (await self._board.waiting(priority, count)).items()
            if (order := documents.read(protocol.Order, document))
        ]

    async def progress(self, key: str) -> Progress | None:
        return await self._board.progress(key)

    def _promote(self, job: CompileJob) -> None:
        super()._promote(job)
        self._wake(job.key)  # The waiting task then posts the job again, with its new priority.

    async def _compile(self, job: CompileJob) -> tuple[Entry, CacheStatus]:
        if not await self.progress(job.key):
            await self.check_room(job.priority)
        self._wakeups[job.key] = asyncio.Queue()
        try:
            return await self._wait_for(job)
        finally:
            del self._wakeups[job.key]

    async def _wait_for(self, job: CompileJob) -> tuple[Entry, CacheStatus]:
        """Post the job and wait until it has ended.

        Every round posts the job again. That does no harm, and restores whatever Redis has lost in a failover.
        Once the job is posted, its requests wait through such an outage.
        """
        was_first, last_saw_workers = await self._post(job), time.monotonic()

        async def one_round() -> Entry | None:
            nonlocal was_first, last_saw_workers
            failure, seconds = None, max(_POLL_SECONDS, len(self._jobs) / _POLLS_A_SECOND)
            with suppress(TimeoutError):
                failure = await asyncio.wait_for(self._wakeups[job.key].get(), seconds)
            if entry := await self._cache.get(job.key, is_own_key=True):
                return entry
            if failure:
                raise failure.error()
            await failures.raise_remembered(self._cache.store, job.key)
            if await self._heartbeats():
                last_saw_workers = time.monotonic()
            elif time.monotonic() - last_saw_workers > self._worker_wait_seconds:
                raise ServiceUnavailable("the fleet has no compile workers of this node's compiler version")
            was_first |= await self._post(job)
            return None

        while not (entry := await outlasting(one_round)):
            pass
        return entry, "miss" if was_first else "joined"

    def _wake(self, key: str, failure: failures.Failure | None = None) -> None:
        if wakeups := self._wakeups.get(key):
            wakeups.put_nowait(failure)

    async def _heartbeats(self) -> list[protocol.Heartbeat]:
        """Return the heartbeats of the worker nodes that can run this node's jobs."""
        return [each for each in (await protocol.heartbeats(self._store)).values() if each.compiler == work.COMPILER]

    async def _post(self, job: CompileJob) -> bool:
        """Make sure that the job is on the board, and return whether this call was the fleet's first to post it."""
        is_first, has_module = await self._board.reserve(job.key)
        # A worker stores the entry before it removes the job, so this check sees a job that has just ended.
        if is_first and await self._cache.store.present([job.key]):
            await self._board.remove(job.key)
            self._wake(job.key)
            return False
        order = protocol.Order(
            name=job.name,
            target=job.target,
            options=asdict(job.options),
            request_id=logs.REQUEST_ID.get(),
            created=job.created,
        )
        try:
            if not has_module:
                await self._cache.keep_module(board.module(job.key), job.canonical, board.JOB_SECONDS)
            signed = self._keys.signed(protocol.order_subject(job.key), order.model_dump_json().encode())
            await self._board.add(job.key, signed, job.priority)
        except ServiceUnavailable as error:
            if is_first and not isinstance(error, StoreUnreachable):  # Removing would fail too.
                await self._board.remove(job.key)
            raise
        return is_first

    async def _listen(self) -> None:
        """Wake the waiting task whenever a worker announces that its job has ended."""
        async with self._store.link.client() as redis, redis.pubsub(ignore_subscribe_messages=True) as channel:
            generation = self.generation
            await channel.subscribe(protocol.channel(self._store))
            while generation == self.generation:
                if message := await channel.get_message(timeout=_LISTEN_SECONDS):
                    document = self._keys.verified(protocol.ENDING, message["data"])
                    if ended := documents.read(protocol.JobEnded, document):
                        self._wake(ended.key, ended.failure)
