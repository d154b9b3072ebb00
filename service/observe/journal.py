"""Journals of the fleet's latest compiles and failures. A note, unlike an entry's record, outlives eviction."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, Literal, TypeVar

from cachetools import TTLCache
from pydantic import BaseModel, Field

from service.cache.cache import Cache
from service.cache.failures import Failure
from service.cache.stores.base import JOURNAL_LENGTH
from service.common import documents
from service.common.concurrency import sized_call
from service.observe import logs

_CAUSE_LENGTH = 1000
_QUIET_SECONDS = 10
_QUIET_FAILURES = 1024


class _Note(BaseModel):
    """One line of a journal. Readers skip fields that they do not know."""

    version: Literal[1] = 1
    time: float = Field(default_factory=time.time)
    name: str
    target: str


class CompileNote(_Note):
    """A compile that succeeded."""

    key: str
    seconds: float
    why: list[str]


class FailureNote(_Note):
    """A request that failed.

    If its module could not be parsed, `name` is a guess and `target` comes from the query string. Either may be empty.
    """

    kind: str
    cause: str
    request_id: str = Field(default_factory=lambda: logs.REQUEST_ID.get())

    @property
    def identity(self) -> tuple[str, ...]:
        """The fields that a failed request shares with its retries."""
        return self.name, self.target, self.cause


Note = TypeVar("Note", bound=_Note)


class Journal(Generic[Note]):
    """A named list of notes in the store, of which only the latest are kept."""

    def __init__(self, name: str, model: type[Note]) -> None:
        self._name = name
        self._model = model

    def append(self, cache: Cache, note: Note) -> None:
        cache.append(self._name, note.model_dump_json())

    async def latest(self, cache: Cache, count: int = JOURNAL_LENGTH) -> list[Note]:
        """Return the latest notes, newest first, leaving out any that this release cannot read."""
        stored = await cache.store.notes(self._name, count)
        notes = (documents.read(self._model, document) for document in stored)
        return await sized_call(sum(map(len, stored)), lambda: [note for note in notes if note])


COMPILES = Journal("compiles", CompileNote)
FAILURES = Journal("failures", FailureNote)


class FailureWatch:
    """Writes failures to their journal.

    A failure that repeats is written only once in a while, so that one client's retries cannot push all other notes
    out.
    """

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._recent: TTLCache[tuple[str, ...], FailureNote] = TTLCache(_QUIET_FAILURES, _QUIET_SECONDS)

    @contextmanager
    def noted(self, name: str, target: str) -> Iterator[None]:
        """Write any exception that the block raises to the journal, and raise it again."""
        try:
            yield
        except Exception as error:
            failure = Failure.of(error)
            kind = (failure.type or "bug").rpartition(":")[2]
            note = FailureNote(name=name, target=target, kind=kind, cause=failure.detail[:_CAUSE_LENGTH])
            if self._recent.setdefault(note.identity, note) is note:
                FAILURES.append(self._cache, note)
            raise
