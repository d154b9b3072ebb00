"""From an order to its entry, on this machine's compile workers."""

import asyncio
import hashlib
import logging
import time
from contextlib import suppress
from dataclasses import asdict, dataclass

from hlokiln.errors import ServiceUnavailable
from hlokiln.runtime.artifact import Artifact
from service.cache import failures
from service.cache.cache import Cache, Entry, Record
from service.common.concurrency import Turns, sized_call
from service.common.settings import WorkerSettings
from service.compile import work
from service.compile.pool import Pool
from service.observe import journal, latency, misses

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    """A compile that waits or runs."""

    key: str
    name: str
    target: str
    since: float
    """When it began to wait, or to run."""


class Builder:
    def __init__(self, settings: WorkerSettings, cache: Cache) -> None:
        self.pool = Pool("compile", settings.workers, work.prepare, settings.job_seconds, settings.job_memory_bytes)
        self.turns = Turns(settings.workers)
        self.tasks: dict[str, Task] = {}
        self._cache = cache

    async def build(self, order: work.Order) -> Entry:
        """The entry, not yet stored. The caller must have taken a turn."""
        # The latest key of each name is kept as an alias. It is looked up while the worker is busy.
        alias = "name:" + hashlib.sha256(order.name.encode(errors="replace")).hexdigest()
        namesake = asyncio.create_task(self._entry_at(alias))
        self.tasks[order.key] = Task(order.key, order.name, order.target, time.time())
        try:
            build = await self.pool.run(order.key, work.build, order)
        except failures.LASTING as error:
            _log.warning("could not compile %r as %s: %s", order.name, order.key, error)
            with suppress(ServiceUnavailable):
                await failures.remember(self._cache.store, order.key, error)
            raise
        finally:
            self.tasks.pop(order.key, None)
        artifact = await sized_call(len(build.artifact), lambda: Artifact(build.artifact))
        if artifact.key != order.key:
            raise ServiceUnavailable(f"a worker with another compiler was asked for {order.key}")
        why = []
        if (earlier := await namesake) and earlier.artifact.key != order.key:
            why = await sized_call(len(build.artifact), lambda: misses.explain(earlier.artifact, artifact))
        self._cache.alias(alias, order.key)
        record = Record(
            name=order.name,
            target=order.target,
            options=asdict(order.options),
            compiler=work.COMPILER,
            size=len(build.artifact),
            created=time.time(),
            timings=build.timings,
            why=why,
        )
        entry = Entry(artifact, record)
        self._report(order, entry.compile_seconds, why)
        return entry

    def _report(self, order: work.Order, seconds: float, why: list[str]) -> None:
        self._cache.count("compiles")
        self._cache.count(latency.counter(seconds))
        note = journal.CompileNote(key=order.key, name=order.name, target=order.target, seconds=seconds, why=why)
        journal.COMPILES.append(self._cache, note)
        _log.info("compiled %r for %s as %s", order.name, order.target, order.key, extra={"key": order.key})

    async def _entry_at(self, alias: str) -> Entry | None:
        try:
            (key,) = await self._cache.keys([alias])
            return await self._cache.get(key) if key else None
        except ServiceUnavailable:
            return None
