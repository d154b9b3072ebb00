"""Counts a node's failed requests, and writes them to the journal of failures."""

import asyncio
import time
from typing import NamedTuple

from cachetools import LRUCache, TTLCache

from service.cache.cache import Cache
from service.common.concurrency import SharedTasks
from service.observe.journal import FAILURES, FailureNote
from service.observe.metrics import Metrics

_CAUSE_LENGTH = 1000
_TARGET_LENGTH = 64
_MOST_FAILURES = 1024
_SHORTEST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 10

_Identity = tuple[str, ...]


class _Pause(NamedTuple):
    """The time after a note during which the repeats of its failure are only gathered."""

    start: float
    seconds: float


class FailureWatch:
    """Records every failed request.

    The repeats of a failure share a note, and the pause between its notes doubles up to a limit. A few retries
    therefore show at once, and endless ones cannot push all other notes out. Repeats are also gathered for as long as
    the store cannot be written to.
    """

    def __init__(self, cache: Cache, metrics: Metrics) -> None:
        self._cache = cache
        self._metrics = metrics
        self._unwritten: LRUCache[_Identity, FailureNote] = LRUCache(_MOST_FAILURES)
        self._pauses: TTLCache[_Identity, _Pause] = TTLCache(_MOST_FAILURES, 2 * _LONGEST_PAUSE_SECONDS)
        self._writer: SharedTasks[None] = SharedTasks()

    def note(self, name: str, target: str, kind: str, cause: str) -> None:
        """Record that the current request has failed. `kind` is a few words, or the type of a problem document."""
        self._metrics.count("failures")
        kind = kind.rpartition(":")[2]
        note = FailureNote(name=name, target=target[:_TARGET_LENGTH], kind=kind, cause=cause[:_CAUSE_LENGTH])
        earlier = self._unwritten.get(note.identity)
        self._unwritten[note.identity] = note.merged_with(earlier) if earlier else note
        self._write_if_due(note.identity)
        if self._unwritten:
            self._writer.start("write", self._write_the_rest)

    async def close(self) -> None:
        await self._writer.close()
        for note in self._unwritten.values():
            FAILURES.append(self._cache, note)

    def _write_if_due(self, identity: _Identity) -> None:
        now, pause = time.monotonic(), self._pauses.get(identity)
        if self._cache.write_failure or (pause and now < pause.start + pause.seconds):
            return
        FAILURES.append(self._cache, self._unwritten.pop(identity))
        seconds = min(2 * pause.seconds, _LONGEST_PAUSE_SECONDS) if pause else _SHORTEST_PAUSE_SECONDS
        self._pauses[identity] = _Pause(now, seconds)

    async def _write_the_rest(self) -> None:
        while self._unwritten:
            await asyncio.sleep(_SHORTEST_PAUSE_SECONDS)
            for identity in list(self._unwritten):
                self._write_if_due(identity)
