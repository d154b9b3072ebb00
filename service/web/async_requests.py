"""Requests that are answered at once and polled later. Their state is in the store, so any node can report it."""

import asyncio
import logging
import secrets
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel

from hlokiln.errors import ServiceUnavailable
from service.cache import failures
from service.common.concurrency import Flights, repeat
from service.compile.node import Node
from service.compile.pins import Pins
from service.compile.queue import Outcome, Priority
from service.compile.work import Submission
from service.web import problems
from service.web.schemas import Compiled, Job

_log = logging.getLogger(__name__)

KEPT_SECONDS = 3600
_HEARTBEAT_SECONDS = 2
_SILENCE_SECONDS = 10
_REWRITE_SECONDS = 30  # In case the store has lost the job.


class _Note(BaseModel):
    """A job in the store."""

    version: Literal[1] = 1
    job: Job
    digest: str
    pin: str | None
    node: str
    """The name of a blob that exists while the job's node is alive."""


class Jobs:
    def __init__(self, node: Node, pins: Pins) -> None:
        self._node = node
        self._pins = pins
        self._flights: Flights[None] = Flights()
        self._followed: dict[str, _Note] = {}
        self._promised: Counter[Priority] = Counter()
        self._name = f"node:{secrets.token_hex(16)}"
        self._heartbeat: Flights[None] = Flights()

    async def accept(self, submissions: Sequence[Submission], priority: Priority, pin: str | None = None) -> list[Job]:
        """Start a job for each submission, if there is room for all of them."""
        digests = [await self._node.digest(submission) for submission in submissions]
        if new := sum(not self._node.cache.remembered_entry(digest) for digest in digests):
            await self._node.queue.check_room(priority, promised=self._promised[priority] + new - 1)
        if "beat" not in self._heartbeat:
            await self._beat()
            self._heartbeat.start("beat", lambda: repeat(self._beat, _HEARTBEAT_SECONDS))
        jobs = []
        for digest, submission in zip(digests, submissions):
            job_id = secrets.token_hex(16)
            note = _Note(
                job=Job(id=job_id, url=f"/jobs/{job_id}", state="queued"), digest=digest, pin=pin, node=self._name
            )
            await self._write(note)
            self._start(note, submission, priority)
            jobs.append(note.job)
        return jobs

    async def find(self, job_id: str) -> Job | None:
        note = self._followed.get(job_id)
        if note is None:
            document = await self._node.store.blob(f"job:{job_id}")
            if document is None:
                return None
            note = _Note.model_validate_json(document)
        if note.job.state != "queued":
            return note.job
        (key,) = await self._node.cache.keys([note.digest])
        if key and (progress := await self._node.queue.progress(key)):
            return note.job.model_copy(update={"state": progress})
        if job_id in self._followed or await self._node.store.blob(note.node):
            return note.job
        return await self._orphaned(note, key)

    async def close(self, seconds: float) -> None:
        await self._flights.close(seconds)
        await self._heartbeat.close()

    async def _beat(self) -> None:
        await self._node.store.write_blob(self._name, b"alive", _SILENCE_SECONDS)

    def _start(self, note: _Note, submission: Submission, priority: Priority) -> None:
        self._followed[note.job.id] = note
        self._promised[priority] += 1
        self._flights.start(note.job.id, lambda: self._follow(note, submission, priority))

    async def _orphaned(self, note: _Note, key: str | None) -> Job:
        """The end of a job whose node has died. If the order had reached the fleet, a worker has seen to it."""
        if key and not note.pin and (entry := await self._node.cache.get(key)):
            return _done(note.job, Outcome(entry, "joined"))
        try:
            if key:
                await failures.raise_remembered(self._node.store, key)
        except failures.LASTING as error:
            return _failed(note.job, error)
        return _failed(note.job, ServiceUnavailable("the node that accepted this job has died; send the request again"))

    async def _run(self, note: _Note, submission: Submission, priority: Priority) -> Outcome:
        outcome = await self._node.compile(note.digest, submission, priority)
        if note.pin:
            await self._pins.add(note.pin, submission.body, outcome.entry)
        return outcome

    async def _follow(self, note: _Note, submission: Submission, priority: Priority) -> None:
        running, patience = asyncio.create_task(self._run(note, submission, priority)), KEPT_SECONDS
        try:
            while not (await asyncio.wait([running], timeout=_REWRITE_SECONDS))[0]:
                with suppress(ServiceUnavailable):
                    await self._write(note)
            note.job = _done(note.job, running.result())
        except asyncio.CancelledError:
            running.cancel()
            note.job, patience = _failed(note.job, ServiceUnavailable(problems.SHUTTING_DOWN)), 0
        except Exception as error:
            note.job = _failed(note.job, error)
        self._promised[priority] -= 1
        # While the store is away, only this node knows how the job ended.
        for _ in range(1 + patience // _HEARTBEAT_SECONDS):
            with suppress(ServiceUnavailable):
                await self._write(note)
                break
            await asyncio.sleep(min(_HEARTBEAT_SECONDS, patience))
        else:
            _log.warning("could not store that job %s is %s", note.job.id, note.job.state)
        del self._followed[note.job.id]

    async def _write(self, note: _Note) -> None:
        await self._node.store.write_blob(f"job:{note.job.id}", note.model_dump_json().encode(), KEPT_SECONDS)


def _done(job: Job, outcome: Outcome) -> Job:
    return job.model_copy(update={"state": "done", "result": Compiled.of(outcome)})


def _failed(job: Job, error: Exception) -> Job:
    return job.model_copy(update={"state": "failed", "error": problems.describe(error)})
