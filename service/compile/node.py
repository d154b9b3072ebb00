"""One API node, and the path of a request through it.

The node looks the request up by its digest. If that misses, it parses the module and looks up the module's key. If that
misses too, it queues a job.
"""

import asyncio
import hashlib
import time
from dataclasses import asdict
from functools import partial

import orjson
from cachetools import LRUCache

from emitters.options import Options
from hlokiln.errors import ServiceUnavailable
from hlokiln.format import targets
from hlokiln.names import EAGER_OPERATIONS
from service.cache.cache import Cache
from service.cache.entry import CacheStatus, Entry
from service.cache.eviction import Evictor
from service.cache.failures import Failure
from service.cache.pins import PinStore
from service.cache.stores import sqlite
from service.cache.stores.signed import signed_store
from service.common.concurrency import SharedTasks, repeat, sized_call
from service.common.keys import Keys
from service.common.naming import guess_name
from service.common.settings import Settings
from service.compile import work
from service.compile.admission import Admission, Hold
from service.compile.job import CompileRequest, Priority
from service.compile.listings import Listings
from service.compile.parsers import Parsers
from service.compile.queue import CompileQueue, LocalQueue, after_joining
from service.compile.runner import JobRunner
from service.observe.failure_watch import FailureWatch
from service.observe.metrics import COUNTERS, Metrics, Stats

_SAMPLE_SECONDS = 4  # This is short enough for every slot of the history to get a reading.
_REMEMBERED_NAMES = 4096


class Node:
    """Everything behind the routes of one `hlokiln serve` process: its cache, parsers, queue and metrics."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.cache, self._runner, self.queue = _assemble(settings)
        self.store = self.cache.store
        self.admission = Admission(settings.max_held_bytes)
        self.pins = PinStore(self.store)
        self.host_target = targets.resolve("host")
        self.parsers = Parsers(settings)
        self.listings = Listings(self._runner, self.parsers)
        self.metrics = Metrics(self.cache)
        self._evictor = Evictor(settings, self.cache, partial(self.metrics.count, "evictions"))
        self.failures = FailureWatch(self.cache, self.metrics)
        self._parsed: LRUCache[str, tuple[str, str]] = LRUCache(_REMEMBERED_NAMES)
        """The name and the target of the latest parsed requests, by digest, for the journal of failures."""
        self._requests: SharedTasks[tuple[Entry, CacheStatus]] = SharedTasks()
        self._sampler: SharedTasks[None] = SharedTasks()

    async def start(self) -> None:
        self.parsers.pool.start()
        await self.queue.start()
        self._evictor.start()
        self._sampler.start("gauges", lambda: repeat(self._sample, _SAMPLE_SECONDS))

    async def close(self) -> None:
        await asyncio.gather(*(each.close() for each in (self._requests, self.listings, self._evictor, self._sampler)))
        await asyncio.gather(self.queue.close(), self.parsers.pool.close())
        await self.failures.close()
        await self.cache.close()
        await self.store.close()

    async def check_ready(self) -> None:
        """Raise ServiceUnavailable unless the node's processes have started and its store answers as the primary."""
        if not (self.parsers.pool.warm and self._runner.pool.warm):
            raise ServiceUnavailable("the workers are warming up")
        await self.store.ping()

    async def digest(self, request: CompileRequest) -> str:
        """Return a hash of everything that decides the request's key. Unlike the key, it needs no parsing."""
        body = await sized_call(len(request.body), lambda: hashlib.sha256(request.body).hexdigest())
        return self.digest_of(body, request.target, request.options)

    def digest_of(self, body_sha256: str, target: str | None, options: Options) -> str:
        """Return the digest of a request whose body has this SHA-256."""
        target = self.host_target if target is None else targets.resolve(target)
        return hashlib.sha256(orjson.dumps([body_sha256, target, asdict(options), work.COMPILER])).hexdigest()

    async def compile(
        self, digest: str, request: CompileRequest, priority: Priority = "interactive"
    ) -> tuple[Entry, CacheStatus]:
        """Return the entry for a request, compiling its module if necessary. `digest` is the request's digest."""
        status: CacheStatus = "hit"
        if not (entry := self.cache.remembered_entry(digest)):
            # Equal requests share one task only if their priorities match. An interactive request has to reach the
            # queue itself, to promote a job that was queued for warming.
            name = f"{priority}/{digest}"
            joined = name in self._requests
            try:
                entry, status = await self._requests.share(
                    name, lambda: self._find_or_compile(digest, request, priority)
                )
            except Exception as error:
                failure = Failure.of(error)
                subject = self._parsed.get(digest) or (guess_name(request.body), request.target or "")
                self.failures.note(*subject, failure.type or "bug", failure.detail)
                raise
            status = after_joining(status) if joined else status
        self.metrics.count_request(entry, status)
        return entry, status

    async def stats(self) -> Stats:
        counters, load = await self.cache.counters(), await self.queue.load()
        return Stats(
            **{name: counters.get(name, 0) for name in (*COUNTERS, "artifacts", "bytes")},
            saved_seconds=counters.get("saved_microseconds", 0) / 1e6,
            budget_bytes=self.settings.cache_bytes,
            workers=load.workers,
            running=load.running,
            queued=sum(load.waiting.values()),
        )

    async def _find_or_compile(
        self, digest: str, request: CompileRequest, priority: Priority
    ) -> tuple[Entry, CacheStatus]:
        if entry := await self.cache.find(digest):
            return entry, "hit"
        started = time.perf_counter()
        job = await self.parsers.identify(digest, request, priority)
        parsed = time.perf_counter()
        self.metrics.observe({"parse": parsed - started})
        self.cache.alias(digest, job.key)
        self._parsed[digest] = job.name, job.target
        with Hold(self.admission, len(job.canonical)):
            entry, status = await self.queue.obtain(job)
        if job.name not in (entry.record.name, EAGER_OPERATIONS, ""):
            self.cache.add_twin(job.key, job.name)
        if status != "hit":
            self._evictor.note_growth()
        if status == "miss":
            self.metrics.observe({"queue": max(time.perf_counter() - parsed - entry.compile_seconds, 0)})
        return entry, status

    async def _sample(self) -> None:
        stats = await self.stats()
        self.cache.gauge("queued", stats.queued)
        self.cache.gauge("bytes", stats.bytes)


def _assemble(settings: Settings) -> tuple[Cache, JobRunner, CompileQueue]:
    """Return the cache, the job runner and the queue: on Redis if the settings name one, and otherwise local."""
    keys = Keys.of_node(settings.signing_key, compiles=settings.workers > 0)
    if not settings.redis_url:
        cache = Cache(signed_store(sqlite.open_namespaces(settings.data_dir), keys), settings.memory_cache_bytes)
        runner = JobRunner(settings, cache, settings.data_dir, keys)
        return cache, runner, LocalQueue(cache, settings.max_queue, runner)
    # These are imported here, so that a node without Redis does not wait for redis-py to load.
    from service.cache.stores.redis import RedisStore
    from service.compile.fleet.queue import FleetQueue

    store = RedisStore(settings.redis_url)
    cache = Cache(signed_store(store.namespaces(), keys), settings.memory_cache_bytes)
    runner = JobRunner(settings, cache, settings.redis_url, keys)
    return cache, runner, FleetQueue(settings, store, cache, runner)
