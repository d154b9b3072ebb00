"""Requests that are accepted at once and compiled in the background, while the client polls `/jobs/{id}`.

The state of each one is in the store, so any node can report it.
"""

import asyncio
import logging
import secrets
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from cachetools import TTLCache
from pydantic import BaseModel

from hlokiln.errors import ServiceUnavailable
from service.cache import failures
from service.cache.entry import CacheStatus, Entry
from service.cache.stores.base import outlasting
from service.common import documents
from service.common.concurrency import SharedTasks, repeat
from service.compile.admission import Hold
from service.compile.job import CompileRequest, Priority
from service.compile.node import Node
from service.web import problems
from service.web.schemas import Compiled, Job

_log = logging.getLogger(__name__)

KEPT_SECONDS = 3600
_HEARTBEAT_SECONDS = 2
_SILENCE_SECONDS = 10
_WATCH_SECONDS = 0.2
_REWRITE_SECONDS = 30  # An unfinished job is written again this often, in case the store has lost it.
_RECENT_SECONDS = 60  # A failover can lose only the latest writes, and is noticed well within this time.
_RECENT_JOBS = 10_000


class _StoredJob(BaseModel):
    """The job that a client polls, with what another node needs to find out how far it has come."""

    version: Literal[1] = 1
    job: Job
    digest: str
    pin: str | None
    node: str
    """The name of a blob that exists for as long as the node that accepted the request is alive."""


class AsyncRequests:
    """Accepts asynchronous requests, follows each to its end, and reports on those of every node."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._followers: SharedTasks[None] = SharedTasks()
        self._followed: dict[str, _StoredJob] = {}
        self._ended: TTLCache[str, _StoredJob] = TTLCache(_RECENT_JOBS, _RECENT_SECONDS)
        self._restored = node.queue.generation
        self._promised: Counter[Priority] = Counter()
        """The number of unfinished requests at each priority, including those that are not parsed yet."""
        self._name = f"node:{secrets.token_hex(16)}"
        self._heartbeat: SharedTasks[None] = SharedTasks()

    async def accept(self, requests: Sequence[CompileRequest], priority: Priority, pin: str | None = None) -> list[Job]:
        """Start a job for each request, or raise QueueFull unless all fit. `pin` is a label to pin them under."""
        digests = [await self._node.digest(request) for request in requests]
        if new := sum(not self._node.cache.remembered_entry(digest) for digest in digests):
            await self._node.queue.check_room(priority, promised=self._promised[priority] + new - 1)
        if "beat" not in self._heartbeat:
            await self._beat()
            self._heartbeat.start("beat", lambda: repeat(self._beat, _HEARTBEAT_SECONDS))
            self._heartbeat.start("restore", lambda: repeat(self._restore, _WATCH_SECONDS))
        jobs = []
        for digest, request in zip(digests, requests):
            job_id = secrets.token_hex(16)
            stored = _StoredJob(
                job=Job(id=job_id, url=f"/jobs/{job_id}", state="queued"), digest=digest, pin=pin, node=self._name
            )
            await self._write(stored)
            self._start(stored, request, priority)
            jobs.append(stored.job)
        return jobs

    async def find(self, job_id: str) -> Job | None:
        """Return the job with this id, or None if it has expired or only a newer release can read it."""
        stored = self._followed.get(job_id) or self._ended.get(job_id)
        stored = stored or documents.read(_StoredJob, await self._node.store.blob(f"job:{job_id}"))
        if stored is None:
            return None
        if stored.job.state != "queued":
            return stored.job
        (key,) = await self._node.cache.keys([stored.digest])
        if key and (progress := await self._node.queue.progress(key)):
            return stored.job.model_copy(update={"state": progress})
        if job_id in self._followed or await self._node.store.blob(stored.node):
            return stored.job
        return await self._orphaned(stored, key)

    async def close(self, seconds: float) -> None:
        await self._followers.close(seconds)
        await self._heartbeat.close()

    async def _beat(self) -> None:
        await self._node.store.write_blob(self._name, b"alive", _SILENCE_SECONDS)

    async def _restore(self) -> None:
        """After a failover, write the recent jobs and their entries again, since the new primary may lack them."""
        if (generation := self._node.queue.generation) == self._restored:
            return
        await self._beat()
        for stored in [*self._followed.values(), *self._ended.values()]:
            if stored.job.result:
                await self._node.cache.restore(stored.job.result.key)
            await self._write(stored)
        self._restored = generation

    def _start(self, stored: _StoredJob, request: CompileRequest, priority: Priority) -> None:
        self._followed[stored.job.id] = stored
        self._promised[priority] += 1
        hold = Hold(self._node.admission, len(request.body))  # The upload's own hold ends with its reply.
        self._followers.start(stored.job.id, lambda: self._follow(stored, request, priority, hold))

    async def _orphaned(self, stored: _StoredJob, key: str | None) -> Job:
        """Return the final state of a job whose node has died. A worker may have finished the compile all the same."""
        if key and not stored.pin and (entry := await self._node.cache.get(key)):
            return _done(stored.job, entry, "joined")
        try:
            if key:
                await failures.raise_remembered(self._node.store, key)
        except failures.LASTING as error:
            return _failed(stored.job, error)
        return _failed(
            stored.job, ServiceUnavailable("the node that accepted this job has died; send the request again")
        )

    async def _run(self, stored: _StoredJob, request: CompileRequest, priority: Priority) -> tuple[Entry, CacheStatus]:
        entry, status = await self._node.compile(stored.digest, request, priority)
        if stored.pin:
            await self._node.pins.add(stored.pin, request.body, entry)
        return entry, status

    async def _follow(self, stored: _StoredJob, request: CompileRequest, priority: Priority, hold: Hold) -> None:
        """Run a request, and store the result or the error that it ends with."""
        running = asyncio.create_task(outlasting(lambda: self._run(stored, request, priority)))
        running.add_done_callback(lambda _: hold.release())
        retry_seconds = KEPT_SECONDS
        try:
            while not (await asyncio.wait([running], timeout=_REWRITE_SECONDS))[0]:
                with suppress(ServiceUnavailable):
                    await self._write(stored)
            stored.job = _done(stored.job, *running.result())
        except asyncio.CancelledError:
            running.cancel()
            stored.job, retry_seconds = _failed(stored.job, ServiceUnavailable(problems.SHUTTING_DOWN)), 0
        except Exception as error:
            stored.job = _failed(stored.job, error)
        self._promised[priority] -= 1
        # While the store is unreachable, only this node knows how the job ended, so it keeps trying to write that.
        for _ in range(1 + retry_seconds // _HEARTBEAT_SECONDS):
            with suppress(ServiceUnavailable):
                await self._write(stored)
                break
            await asyncio.sleep(min(_HEARTBEAT_SECONDS, retry_seconds))
        else:
            _log.warning("could not store that job %s is %s", stored.job.id, stored.job.state)
        self._ended[stored.job.id] = self._followed.pop(stored.job.id)

    async def _write(self, stored: _StoredJob) -> None:
        await self._node.store.write_blob(f"job:{stored.job.id}", stored.model_dump_json().encode(), KEPT_SECONDS)


def _done(job: Job, entry: Entry, status: CacheStatus) -> Job:
    return job.model_copy(update={"state": "done", "result": Compiled.of(entry, status)})


def _failed(job: Job, error: Exception) -> Job:
    return job.model_copy(update={"state": "failed", "error": problems.describe(error)})
