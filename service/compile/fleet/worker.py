"""A worker node's side of the fleet's queue: it takes jobs, and makes sure that each is compiled only once."""

import asyncio
import logging
import secrets
import signal
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from functools import partial

from docket import Docket, Worker
from redis.exceptions import LockError

from emitters.options import Options
from hlokiln.errors import CompileFailed, Error, ServiceUnavailable
from service.cache import failures
from service.cache.cache import Cache
from service.cache.kernels.sharing import Location
from service.cache.stores.redis import RedisStore, translated_errors
from service.common.concurrency import SharedTasks, repeat
from service.common.settings import WorkerSettings
from service.compile import work
from service.compile.fleet import protocol
from service.compile.job import CompileJob, Priority
from service.compile.runner import JobRunner
from service.observe import logs

_log = logging.getLogger(__name__)

_ATTEMPTS = 3
_LEASE_SECONDS = 3
# A claim is shorter than the lease, so a dead node's claim has expired by the time its job is delivered again.
_CLAIM_SECONDS = 2
_HEARTBEAT_SECONDS = 0.5
_GIVE_WAY_SECONDS = 0.1


class FleetWorker:
    """Takes jobs from both queues, runs them on this node's processes, and sends heartbeats."""

    def __init__(self, settings: WorkerSettings, store: RedisStore, cache: Cache, runner: JobRunner) -> None:
        self._name = f"{socket.gethostname()}-{secrets.token_hex(4)}"
        self._drain_seconds = settings.drain_seconds
        self._store = store
        self._cache = cache
        self._runner = runner
        self._dockets = protocol.dockets(store)
        self._draining = False
        self._background: SharedTasks[None] = SharedTasks()
        self._compiles: SharedTasks[None] = SharedTasks()

    def start(self) -> None:
        self._runner.pool.start()
        self._background.start("heartbeat", lambda: repeat(self._beat, _HEARTBEAT_SECONDS))
        for priority, docket in self._dockets.items():
            self._background.start(priority, partial(repeat, partial(self._consume, docket, priority), 1))

    async def close(self) -> None:
        """Stop taking jobs, and finish the running ones. Any others go to another node when their leases end."""
        self._draining = True
        self._background.cancel()
        await self._compiles.close(self._drain_seconds)
        await self._background.close(seconds=2)  # pydocket is acknowledging the jobs that have just finished.
        with suppress(ServiceUnavailable):
            await self._store.send(("HDEL", protocol.WORKERS, self._name))
        await self._runner.close()

    async def _beat(self) -> None:
        ((now, _),) = await self._store.send(("TIME",))
        pool, jobs = self._runner.pool, list(self._runner.running.values())
        heartbeat = protocol.Heartbeat(
            compiler=work.COMPILER, workers=pool.size, running=pool.running, tasks=jobs, heard=now
        )
        await self._store.send(("HSET", protocol.WORKERS, self._name, heartbeat.model_dump_json()))

    async def _consume(self, docket: Docket, priority: Priority) -> None:
        async def task(key: str, name: str, target: str, options: dict[str, bool], request_id: str) -> None:
            logs.REQUEST_ID.set(request_id)
            make_job = partial(CompileJob, key, name, target=target, options=Options.parse(options))
            await self._compiles.share(f"{priority}/{key}", lambda: self._run_job(key, make_job, priority))

        while not self._runner.pool.warm:
            await asyncio.sleep(0.02)
        docket.register(task, [protocol.TASK_NAME])
        worker = Worker(
            docket,
            self._name,
            concurrency=self._runner.pool.size,
            redelivery_timeout=timedelta(seconds=_LEASE_SECONDS),
            reconnection_delay=timedelta(seconds=0.5),
            scheduling_resolution=timedelta(seconds=10),  # No job is scheduled for later.
            schedule_automatic_tasks=False,
        )
        with translated_errors():
            async with docket, worker:
                await worker.run_forever()

    async def _run_job(self, key: str, make_job: partial[CompileJob], priority: Priority) -> None:
        """Run a job unless another node has claimed it, and then announce how it ended."""
        failure = None
        try:
            async with self._slot(priority), self._claim(key) as claimed:
                if self._draining:
                    raise asyncio.CancelledError  # pydocket leaves a cancelled task to another node.
                if not claimed or not await self._compile(key, make_job):
                    return
        except Exception as error:
            _log.warning("the compile of %s failed: %s", key, error, exc_info=not isinstance(error, Error))
            failure = failures.Failure.of(error)
        ended = protocol.JobEnded(key=key, failure=failure).model_dump_json()
        with suppress(ServiceUnavailable):
            await self._store.send(("UNLINK", protocol.attempts(key)))
            await self._store.delete_blob(protocol.module(key))
            await self._store.send(("PUBLISH", protocol.channel(self._store), ended))

    async def _compile(self, key: str, make_job: partial[CompileJob]) -> bool:
        """Compile the key unless it is cached, and return whether it is cached afterwards.

        The result is False if Redis has lost the job's module. The node that waits for the job then sends it again.
        """
        if await self._cache.store.present([key]):
            return True
        canonical = await self._cache.kept_module(protocol.module(key))
        if not canonical:
            return False
        # The pool counts the deaths of single processes. This counts the deaths of whole nodes, as from the OOM killer.
        (attempt,) = await self._store.send(("INCR", protocol.attempts(key)))
        if attempt > _ATTEMPTS:
            error = CompileFailed(f"{_ATTEMPTS} worker nodes in turn died on this module")
            await failures.remember(self._store, key, error)
            raise error
        await self._cache.put(await self._runner.run(make_job(canonical)))
        return True

    @asynccontextmanager
    async def _slot(self, priority: Priority) -> AsyncIterator[None]:
        """Wait for a free process. A warming job also waits until nodes have fetched every interactive job."""
        while True:
            async with self._runner.slots.acquire(lambda: priority == "interactive"):
                if priority == "interactive" or self._draining or not await self._interactive_backlog():
                    yield
                    return
            await asyncio.sleep(_GIVE_WAY_SECONDS)

    async def _interactive_backlog(self) -> int:
        """Return the number of interactive jobs that no node has fetched yet."""
        docket = self._dockets["interactive"]
        try:
            tasks, fetched = await self._store.send(
                ("XLEN", docket.stream_key), ("XPENDING", docket.stream_key, docket.worker_group_name)
            )
        except ServiceUnavailable:  # This also happens just after Redis is flushed, when the queue does not exist.
            return 0
        return int(tasks - fetched["pending"])

    @asynccontextmanager
    async def _claim(self, key: str) -> AsyncIterator[bool]:
        """Try to lock a key against other workers, keep the lock renewed, and yield whether it was acquired."""
        lock = self._store.redis.lock(protocol.claim(key), timeout=_CLAIM_SECONDS, blocking=False, thread_local=False)

        async def renew() -> None:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            with translated_errors():
                await lock.reacquire()

        with translated_errors():
            claimed = await lock.acquire()
        if not claimed:
            yield False
            return
        renewal: SharedTasks[None] = SharedTasks()
        renewal.start(key, lambda: repeat(renew, 0))
        try:
            yield True
        finally:
            await renewal.close()
            with suppress(ServiceUnavailable), translated_errors(), suppress(LockError):
                await lock.release()


async def run(settings: WorkerSettings, url: str) -> None:
    """Run a worker node, which has no API, until SIGTERM or SIGINT."""
    store = RedisStore(url)
    cache = Cache(store.namespaces(), memory_bytes=0)
    runner = JobRunner(settings, cache, Location(url))
    worker, stopping = FleetWorker(settings, store, cache, runner), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    try:
        await store.ping()
    except ServiceUnavailable as error:
        _log.warning("%s; the workers will keep trying", error)
    worker.start()
    await stopping.wait()
    _log.info("draining")
    await worker.close()
    await cache.close()
    await store.close()
