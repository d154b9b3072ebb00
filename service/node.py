"""One node of the service, and the path of a request through it: digest, cache, parse, cache, compile."""

import asyncio
import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from typing import TypeVar

import orjson
from cachetools import TTLCache

from emitters.options import Options
from hlokiln import targets
from hlokiln.artifact import Artifact
from hlokiln.errors import ModuleTooLarge, QueueFull, ServiceUnavailable
from service import failures, journal, work
from service.builder import Builder
from service.cache import Cache
from service.concurrency import Flights, repeat, sized_call
from service.metrics import COUNTERS, Metrics
from service.naming import guess_name
from service.pool import Pool
from service.queue import CompileQueue, LocalQueue, Outcome, Priority
from service.schemas import Stats
from service.settings import Settings
from service.stores.sqlite import SqliteStore

Argument = TypeVar("Argument")
Result = TypeVar("Result")

_EVICTION_SECONDS = 5
_SAMPLE_SECONDS = 4
_EVICTION_DELAY_SECONDS = 0.05
_COPIES_IN_TRANSIT = 4
_REMEMBERED_REFUSALS = 1024
_REMEMBERED_ASSEMBLIES = 8
_ASSEMBLY_SECONDS = 600
_NOTED_CAUSE_LENGTH = 1000


class Node:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.cache, self._builder, self.queue = _assemble(settings)
        self.store = self.cache.store
        self.host_target = targets.resolve("host")
        # Most hits need a parse, since their bytes differ. With processes of their own they never wait for a compile.
        self.parsers = Pool("parse", settings.parsers, work.prepare, settings.job_seconds, settings.job_memory_bytes)
        self._spare_parsers = asyncio.Semaphore(max(settings.parsers - 1, 1))
        self.metrics = Metrics(self.cache)
        self._refusals: TTLCache[str, failures.Failure] = TTLCache(_REMEMBERED_REFUSALS, failures.REMEMBERED_SECONDS)
        self._requests: Flights[Outcome] = Flights()
        self._derivations: Flights[str] = Flights()
        self._assemblies: TTLCache[str, str] = TTLCache(_REMEMBERED_ASSEMBLIES, _ASSEMBLY_SECONDS)
        self._background: Flights[None] = Flights()
        self._grown = asyncio.Event()

    async def start(self) -> None:
        self.parsers.start()
        await self.queue.start()
        self._background.start("expiry", lambda: repeat(self._evict, _EVICTION_SECONDS))
        self._background.start("budget", lambda: repeat(self._evict_once_grown, 0))
        self._background.start("gauges", lambda: repeat(self._sample, _SAMPLE_SECONDS))

    async def close(self) -> None:
        await asyncio.gather(self._requests.close(), self._derivations.close(), self._background.close())
        await asyncio.gather(self.queue.close(), self.parsers.close())
        await self.cache.close()
        await self.store.close()

    async def check_ready(self) -> None:
        if not (self.parsers.warm and self._builder.pool.warm):
            raise ServiceUnavailable("the workers are warming up")
        await self.store.ping()

    async def digest(self, submission: work.Submission) -> str:
        """A hash of all that decides a request's key, which takes no parsing."""
        body = await sized_call(len(submission.body), lambda: hashlib.sha256(submission.body).hexdigest())
        return self.digest_of(body, submission.target, submission.options)

    def digest_of(self, body_sha256: str, target: str | None, options: Options) -> str:
        target = self.host_target if target is None else targets.resolve(target)
        return hashlib.sha256(orjson.dumps([body_sha256, target, asdict(options), work.COMPILER])).hexdigest()

    async def compile(self, digest: str, submission: work.Submission, priority: Priority = "interactive") -> Outcome:
        if entry := self.cache.remembered_entry(digest):
            outcome = Outcome(entry, "hit")
        else:
            # Priorities meet only in the queue, where the higher one promotes the order.
            name = f"{priority}/{digest}"
            joined = name in self._requests
            try:
                outcome = await self._requests.share(name, lambda: self._find_or_order(digest, submission, priority))
            except Exception:
                self.metrics.count("failures")
                raise
            outcome = outcome.shared() if joined else outcome
        self.metrics.note(outcome)
        return outcome

    async def identify(self, digest: str, submission: work.Submission, priority: Priority) -> work.Order:
        # A process that runs out of memory while its job arrives cannot say so.
        if len(submission.body) * _COPIES_IN_TRANSIT > self.settings.job_memory_bytes:
            raise ModuleTooLarge("the body is too large for this service's limit on memory (--job-memory-bytes)")
        if refusal := self._refusals.get(digest):
            raise refusal.error()
        started = time.perf_counter()
        try:
            order = await self._on_parser(digest, work.identify, submission, priority)
        except failures.LASTING as error:
            self._refusals[digest] = failures.Failure.of(error)
            raise
        self.metrics.observe({"parse": time.perf_counter() - started})
        return order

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

    async def listing(self, artifact: Artifact, part: str) -> str:
        if part != "asm":
            return await asyncio.to_thread(artifact.text, part)
        # Assembly takes as long to derive as the artifact took to compile, and is read a page at a time.
        return self._assemblies.get(artifact.key) or await self._derivations.share(
            artifact.key, lambda: self._derive_assembly(artifact)
        )

    async def _derive_assembly(self, artifact: Artifact) -> str:
        if self._builder.pool.size:
            async with self._builder.turns.take(lambda: True):
                text = await self._builder.pool.run(f"{artifact.key}/asm", work.assembly, bytes(artifact))
        else:
            text = await self._on_parser(artifact.key, work.assembly, bytes(artifact), "warming")
        self._assemblies[artifact.key] = text
        return text

    async def _find_or_order(self, digest: str, submission: work.Submission, priority: Priority) -> Outcome:
        if entry := await self.cache.find(digest):
            return Outcome(entry, "hit")
        with self._noting_failure(guess_name(submission.body), submission.target or ""):
            order = await self.identify(digest, submission, priority)
        parsed = time.perf_counter()
        self.cache.alias(digest, order.key)
        with self._noting_failure(order.name, order.target):
            outcome = await self.queue.obtain(order, priority)
        if outcome.cache != "hit":
            self._grown.set()
        if outcome.cache == "miss":
            self.metrics.observe({"queue": max(time.perf_counter() - parsed - outcome.entry.compile_seconds, 0)})
        return outcome

    @contextmanager
    def _noting_failure(self, name: str, target: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            failure = failures.Failure.of(error)
            kind, cause = (failure.type or "bug").rpartition(":")[2], failure.detail[:_NOTED_CAUSE_LENGTH]
            journal.FAILURES.append(self.cache, journal.FailureNote(name=name, target=target, kind=kind, cause=cause))
            raise

    async def _on_parser(
        self, label: str, function: Callable[[Argument], Result], argument: Argument, priority: Priority
    ) -> Result:
        """Work that no one is waiting for leaves a parser free, if there are several."""
        async with nullcontext() if priority == "interactive" else self._spare_parsers:
            if self.parsers.waiting + len(self.parsers.running) >= self.parsers.size + self.settings.max_queue:
                raise QueueFull(f"the parse queue is full, at {self.settings.max_queue} waiting jobs")
            return await self.parsers.run(label, function, argument)

    async def _sample(self) -> None:
        stats = await self.stats()
        self.cache.gauge("queued", stats.queued)
        self.cache.gauge("bytes", stats.bytes)

    async def _evict_once_grown(self) -> None:
        await self._grown.wait()
        await asyncio.sleep(_EVICTION_DELAY_SECONDS)  # The reply goes first.
        self._grown.clear()
        await self._evict()

    async def _evict(self) -> None:
        lifetime = self.settings.cache_ttl_seconds
        if evicted := await self.cache.evict(self.settings.cache_bytes, time.time() - lifetime if lifetime else 0):
            self.metrics.count("evictions", evicted)


def _assemble(settings: Settings) -> tuple[Cache, Builder, CompileQueue]:
    if not settings.redis_url:
        cache = Cache(SqliteStore(settings.data_dir), settings.memory_cache_bytes)
        builder = Builder(settings, cache)
        return cache, builder, LocalQueue(cache, settings.max_queue, builder)
    # Imported here, so that the embedded mode does not wait for redis-py and pydocket to load.
    from service.fleet.queue import FleetQueue
    from service.stores.redis import RedisStore

    store = RedisStore(settings.redis_url)
    cache = Cache(store, settings.memory_cache_bytes)
    builder = Builder(settings, cache)
    return cache, builder, FleetQueue(settings, store, cache, builder)
