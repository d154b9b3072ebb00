"""Runs a job on one of this node's worker processes, and makes a cache entry of the result."""

import asyncio
import hashlib
import logging
import time
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

from hlokiln.errors import ServiceUnavailable
from hlokiln.names import EAGER_OPERATIONS
from hlokiln.runtime.artifact import Artifact
from hlokiln.runtime.cores import available_cores
from service.cache import failures
from service.cache.cache import Cache
from service.cache.entry import Entry, Record
from service.cache.kernels.sharing import KernelWriter, Location
from service.common.concurrency import PrioritySemaphore, sized_call
from service.common.keys import Keys
from service.common.settings import WorkerSettings
from service.compile import work
from service.compile.job import CompileJob, JobSummary
from service.compile.pool import WorkerPool
from service.observe import journal, latency, misses

_log = logging.getLogger(__name__)


class JobRunner:
    """Owns this node's compile workers. `slots` admits one job for each worker, and `running` lists those jobs."""

    def __init__(self, settings: WorkerSettings, cache: Cache, place: Path | str, keys: Keys) -> None:
        """`place` is the store's folder or URL, for the kernel cache."""
        self.keys = keys
        # The worker processes handle users' modules, so they get the public keys only.
        self._kernels = Location(place, Keys(keys.trusted)) if settings.kernel_cache_bytes else None
        self._kernel_writer = KernelWriter(Location(place, keys), settings.kernel_cache_bytes)
        prepare = partial(work.prepare_worker, self._kernels)
        self.pool = WorkerPool("compile", settings.workers, prepare, settings.job_seconds, settings.job_memory_bytes)
        self.slots = PrioritySemaphore(settings.workers)
        self.running: dict[str, JobSummary] = {}
        self._cache, self._cores = cache, available_cores()

    async def close(self) -> None:
        await asyncio.gather(self.pool.close(), self._kernel_writer.close())

    async def run(self, job: CompileJob) -> Entry:
        """Compile the job's module and return its entry, without storing it. The caller must hold one of `slots`."""
        # The last entry of the same name is fetched during the compile, to explain the miss afterwards.
        alias = _alias_of_name(job.name)
        previous = asyncio.create_task(self._entry_at(alias)) if alias else None
        self.running[job.key] = job.summary(since=time.time())
        # The job borrows the cores of the workers that are idle now. A job that arrives later shares those with it.
        threads = 1 + max(0, min(self.pool.size, self._cores) - len(self.running))
        try:
            build, found = await self.pool.run(job.key, partial(work.build, self._kernels, threads), job)
        except failures.LASTING as error:
            _log.warning("could not compile %r as %s: %s", job.name, job.key, error)
            with suppress(ServiceUnavailable):
                await failures.remember(self._cache.store, job.key, error)
            raise
        finally:
            self.running.pop(job.key, None)
        artifact = await sized_call(len(build.artifact), lambda: Artifact(self.keys.signed_artifact(build.artifact)))
        if artifact.key != job.key:
            raise ServiceUnavailable(f"the worker's compiler is not the one that computed the key {job.key}")
        self._kernel_writer.add(build.units, found)
        why, compared_with = [], ""
        if previous and (earlier := await previous) and earlier.artifact.key != job.key:
            why = await sized_call(len(build.artifact), lambda: misses.explain(earlier.artifact, artifact))
            compared_with = earlier.artifact.key
        if alias:
            self._cache.alias(alias, job.key)
        record = Record(
            name=job.name,
            target=job.target,
            options=asdict(job.options),
            compiler=work.COMPILER,
            size=len(bytes(artifact)),
            created=time.time(),
            timings=build.timings,
            why=why,
        )
        entry = Entry(artifact, record)
        self._report(job, entry.compile_seconds, why, compared_with)
        return entry

    def _report(self, job: CompileJob, seconds: float, why: list[str], compared_with: str) -> None:
        self._cache.count("compiles")
        self._cache.count(latency.counter(seconds))
        if job.name != EAGER_OPERATIONS:  # A program has hundreds, which would push its functions out of the journal.
            note = journal.CompileNote(
                key=job.key, name=job.name, target=job.target, seconds=seconds, why=why, compared_with=compared_with
            )
            journal.COMPILES.append(self._cache, note)
        _log.info("compiled %r for %s as %s", job.name, job.target, job.key, extra={"key": job.key})

    async def _entry_at(self, alias: str) -> Entry | None:
        try:
            (key,) = await self._cache.keys([alias])
            return await self._cache.get(key) if key else None
        except ServiceUnavailable:
            return None


def _alias_of_name(name: str) -> str | None:
    """Return the alias for the last key compiled under a name. Eager operations have none, as they are unrelated."""
    return None if name == EAGER_OPERATIONS else "name:" + hashlib.sha256(name.encode(errors="replace")).hexdigest()
