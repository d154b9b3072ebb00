"""A worker node's side of the fleet's queue: it takes jobs from the board, and stores their entries."""

import asyncio
import logging
import secrets
import signal
import socket
from contextlib import suppress
from functools import partial

from hlokiln.errors import CompileFailed, Error, ServiceUnavailable
from service.cache import failures
from service.cache.cache import Cache
from service.cache.stores.base import StoreUnreachable, outlasting
from service.cache.stores.redis import RedisStore
from service.cache.stores.signed import signed_store
from service.common.concurrency import SharedTasks, repeat
from service.common.keys import Keys
from service.common.naming import is_key
from service.common.settings import WorkerSettings
from service.compile import work
from service.compile.fleet import board, intake, protocol
from service.compile.runner import JobRunner

_log = logging.getLogger(__name__)

_ATTEMPTS = 3
_HEARTBEAT_SECONDS = 0.5


class FleetWorker:
    """Takes a job whenever one of this node's processes is free, and sends heartbeats."""

    def __init__(self, settings: WorkerSettings, store: RedisStore, cache: Cache, runner: JobRunner) -> None:
        self._name = f"{socket.gethostname()}-{secrets.token_hex(4)}"
        self._settings = settings
        self._store = store
        self._board = board.Board(store)
        self._cache = cache
        self._runner = runner
        self._draining = False
        self._has_room = asyncio.Event()
        self._background: SharedTasks[None] = SharedTasks()
        self._jobs: SharedTasks[None] = SharedTasks()

    def start(self) -> None:
        self._runner.pool.start()
        self._background.start("heartbeat", lambda: repeat(self._beat, _HEARTBEAT_SECONDS))
        self._background.start("jobs", lambda: repeat(self._take_jobs, _HEARTBEAT_SECONDS))

    async def close(self) -> None:
        """Stop taking jobs, and finish the running ones. Any others go to another node when their leases end."""
        self._draining = True
        await self._jobs.close(self._settings.drain_seconds)
        await self._background.close()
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

    async def _take_jobs(self) -> None:
        while not self._runner.pool.warm:
            await asyncio.sleep(0.02)
        while not self._draining:
            if len(self._jobs) >= self._runner.pool.size:
                self._has_room.clear()
                await self._has_room.wait()
            elif (taken := await self._board.take(self._name)) and not self._draining:
                self._jobs.start(taken.key, partial(self._run_on_lease, taken))

    async def _run_on_lease(self, taken: board.Taken) -> None:
        async def renew() -> None:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            await self._board.renew(taken.key, self._name)

        renewal: SharedTasks[None] = SharedTasks()
        renewal.start(taken.key, lambda: repeat(renew, 0))
        try:
            with suppress(ServiceUnavailable):  # The job stays on the board, and is taken again when its lease ends.
                await self._run(taken)
        finally:
            await renewal.close()
            self._has_room.set()

    async def _run(self, taken: board.Taken) -> None:
        """Run a job, take it off the board, and announce how it ended."""
        failure, has_ended = None, True
        try:
            has_ended = is_key(taken.key) and await self._compile(taken)
        except StoreUnreachable:
            raise
        except Exception as error:
            _log.warning("the compile of %s failed: %s", taken.key, error, exc_info=not isinstance(error, Error))
            failure = failures.Failure.of(error)
        await self._board.remove(taken.key)
        if not has_ended:
            _log.warning("dropping the job %r, of which a part is lost or was changed", taken.key[:64])
            return
        ended = protocol.JobEnded(key=taken.key, failure=failure).model_dump_json().encode()
        signed = self._runner.keys.signed(protocol.ENDING, ended)
        await self._store.send(("PUBLISH", protocol.channel(self._store), signed))

    async def _compile(self, taken: board.Taken) -> bool:
        """Compile the key unless it is cached, and return whether it is cached afterwards."""
        if await outlasting(lambda: self._cache.store.present([taken.key])):
            return True
        job = await outlasting(
            lambda: intake.read_job(taken, self._store, self._runner, self._settings.signed_jobs_only)
        )
        if job is None:
            return False
        # The pool counts the deaths of single processes. This counts the deaths of whole nodes, as from the OOM killer.
        if taken.attempt > _ATTEMPTS:
            error = CompileFailed(f"{_ATTEMPTS} worker nodes in turn died on this module")
            await failures.remember(self._cache.store, job.key, error)
            raise error
        async with self._runner.slots.acquire(lambda: False):
            entry = await self._runner.run(job)
        await outlasting(lambda: self._cache.put(entry))
        return True


async def run(settings: WorkerSettings, url: str) -> None:
    """Run a worker node, which has no API, until SIGTERM or SIGINT."""
    store, keys = RedisStore(url), Keys.of_node(settings.signing_key, compiles=True)
    cache = Cache(signed_store(store.namespaces(), keys), memory_bytes=0)
    runner = JobRunner(settings, cache, url, keys)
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
