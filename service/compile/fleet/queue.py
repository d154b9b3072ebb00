"""An API node's side of the fleet's queue: it enqueues jobs and waits for their entries."""

import asyncio
import time
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict

from docket import Execution

from hlokiln.errors import ServiceUnavailable
from service.cache import failures
from service.cache.cache import Cache
from service.cache.entry import CacheStatus, Entry
from service.cache.stores.redis import PREFIX, REPLY_SECONDS, RedisStore, translated_errors
from service.common import documents
from service.common.concurrency import SharedTasks, repeat
from service.common.settings import Settings
from service.compile import work
from service.compile.fleet import protocol
from service.compile.fleet.worker import FleetWorker
from service.compile.job import PRIORITIES, CompileJob, JobSummary, Priority, Progress
from service.compile.queue import CompileQueue, QueueLoad, WorkerNode
from service.compile.runner import JobRunner
from service.observe import logs

_POLL_SECONDS = 2
_POLLS_A_SECOND = 10  # This limit is for all jobs together, so that polling for a long queue does not slow down hits.
_JOB_SECONDS = 24 * 3600
_CONCURRENT_ADDS = 16  # Past 100 connections, pydocket's pool raises an error instead of waiting.


class FleetQueue(CompileQueue):
    """The queue of a node on Redis. If the node has workers of its own, they take jobs like any worker node."""

    def __init__(self, settings: Settings, store: RedisStore, cache: Cache, runner: JobRunner) -> None:
        super().__init__(cache, settings.max_queue)
        self._store = store
        self._worker_wait_seconds = settings.worker_wait_seconds
        self._dockets = protocol.dockets(store)
        self._worker = FleetWorker(settings, store, cache, runner) if settings.workers else None
        self._adding = asyncio.Semaphore(_CONCURRENT_ADDS)
        self._wakeups: dict[str, asyncio.Queue[failures.Failure | None]] = {}
        """By key, the signals that wake the task that waits for a job. A signal may carry the failure of the job."""
        self._listener: SharedTasks[None] = SharedTasks()
        self._opened = AsyncExitStack()

    async def start(self) -> None:
        for docket in self._dockets.values():
            await self._opened.enter_async_context(docket)
            docket.register(_stand_in, [protocol.TASK_NAME])
        self._listener.start("endings", lambda: repeat(self._listen, 0.5))
        if self._worker:
            self._worker.start()

    async def close(self) -> None:
        await super().close()
        await self._listener.close()
        if self._worker:
            await self._worker.close()
        await self._opened.aclose()

    async def load(self) -> QueueLoad:
        heartbeats = await self._heartbeats()
        lengths = await self._store.send(*(("XLEN", self._dockets[each].stream_key) for each in PRIORITIES))
        running = sum(len(heartbeat.running) for heartbeat in heartbeats)
        # A stream's length includes its running jobs. Heartbeats give only the total of running jobs, so those are
        # subtracted from the interactive stream first, as its jobs run first.
        waiting, unassigned = {}, running
        for priority, length in zip(PRIORITIES, lengths):
            waiting[priority], unassigned = max(length - unassigned, 0), max(unassigned - length, 0)
        return QueueLoad(sum(heartbeat.workers for heartbeat in heartbeats), running - unassigned, waiting)

    async def workers(self) -> list[WorkerNode]:
        heartbeats = sorted((await protocol.heartbeats(self._store)).items())
        return [WorkerNode(name, each.compiler, each.workers, each.tasks) for name, each in heartbeats]

    async def waiting(self, priority: Priority, count: int) -> list[JobSummary]:
        docket, running = self._dockets[priority], {key for each in await self._heartbeats() for key in each.running}
        # The stream is read directly, because pydocket's snapshot makes a round trip for every job.
        (messages,) = await self._store.send(("XRANGE", docket.stream_key, "-", "+", "COUNT", count + len(running)))
        executions = [await Execution.from_message(docket, message, sync=False) for _, message in messages]
        jobs = [JobSummary(each.args[0], each.args[1], each.args[2], each.when.timestamp()) for each in executions]
        return [job for job in jobs if job.key not in running][:count]

    async def progress(self, key: str) -> Progress | None:
        claimed, queued = await self._store.send(("EXISTS", protocol.claim(key)), ("EXISTS", protocol.attempts(key)))
        return "running" if claimed else "queued" if queued else None

    def _promote(self, job: CompileJob) -> None:
        super()._promote(job)
        self._wake(job.key)  # The waiting task then adds the job to the interactive queue too.

    async def _compile(self, job: CompileJob) -> tuple[Entry, CacheStatus]:
        if not await self.progress(job.key):
            await self.check_room(job.priority)
        self._wakeups[job.key] = asyncio.Queue()
        try:
            return await self._wait_for(job)
        finally:
            del self._wakeups[job.key]

    async def _wait_for(self, job: CompileJob) -> tuple[Entry, CacheStatus]:
        """Enqueue the job and wait until it has ended.

        Every round enqueues the job again. That does no harm, and restores whatever Redis has lost in a restart.
        """
        was_first, last_saw_workers = False, time.monotonic()
        while True:
            was_first |= await self._enqueue(job)
            failure, seconds = None, max(_POLL_SECONDS, len(self._jobs) / _POLLS_A_SECOND)
            with suppress(TimeoutError):
                failure = await asyncio.wait_for(self._wakeups[job.key].get(), seconds)
            if entry := await self._cache.get(job.key, is_own_key=True):
                return entry, "miss" if was_first else "joined"
            if failure:
                raise failure.error()
            await failures.raise_remembered(self._cache.store, job.key)
            if await self._heartbeats():
                last_saw_workers = time.monotonic()
            elif time.monotonic() - last_saw_workers > self._worker_wait_seconds:
                raise ServiceUnavailable("the fleet has no compile workers of this node's compiler version")

    def _wake(self, key: str, failure: failures.Failure | None = None) -> None:
        if wakeups := self._wakeups.get(key):
            wakeups.put_nowait(failure)

    async def _heartbeats(self) -> list[protocol.Heartbeat]:
        """Return the heartbeats of the worker nodes that can run this node's jobs."""
        return [each for each in (await protocol.heartbeats(self._store)).values() if each.compiler == work.COMPILER]

    async def _enqueue(self, job: CompileJob) -> bool:
        """Make sure that the job is in the queue, and return whether this call was the first in the fleet to add it."""
        first, has_module = await self._store.send(
            ("SET", protocol.attempts(job.key), 0, "NX", "EX", _JOB_SECONDS),
            ("EXISTS", f"{PREFIX}:blob:{protocol.module(job.key)}"),
        )
        # A worker stores the entry before it removes the attempt counter, so this check sees a job that has just ended.
        if first and await self._cache.store.present([job.key]):
            await self._store.send(("UNLINK", protocol.attempts(job.key)))
            self._wake(job.key)
            return False
        try:
            if not has_module:
                await self._cache.keep_module(protocol.module(job.key), job.canonical, _JOB_SECONDS)
            with translated_errors():
                async with self._adding, asyncio.timeout(REPLY_SECONDS):
                    add = self._dockets[job.priority].add(protocol.TASK_NAME, key=job.key)
                    await add(job.key, job.name, job.target, asdict(job.options), logs.REQUEST_ID.get())
        except ServiceUnavailable:
            if first:
                await self._store.send(("UNLINK", protocol.attempts(job.key)))
            raise
        return bool(first)

    async def _listen(self) -> None:
        """Wake the waiting task whenever a worker announces that its job has ended."""
        with translated_errors():
            async with self._store.redis.pubsub(ignore_subscribe_messages=True) as channel:
                await channel.subscribe(protocol.channel(self._store))
                while True:
                    message = await channel.get_message(timeout=_POLL_SECONDS)
                    if message and (ended := documents.read(protocol.JobEnded, message["data"])):
                        self._wake(ended.key, ended.failure)


async def _stand_in(*arguments: object) -> None:
    """Do nothing. pydocket enqueues only tasks that have a registered function, even on a node that never runs one."""
