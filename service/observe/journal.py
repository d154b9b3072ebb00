"""The latest compiles and failures of the whole fleet. Unlike an entry's record, a note outlives eviction."""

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
    """Readers skip fields that they do not know."""

    version: Literal[1] = 1
    time: float = Field(default_factory=time.time)
    name: str
    target: str


class CompileNote(_Note):
    key: str
    seconds: float
    why: list[str]


class FailureNote(_Note):
    """If the module could not be read, the name is a guess or empty, and the target is the query's or empty."""

    kind: str
    cause: str
    request_id: str = Field(default_factory=lambda: logs.REQUEST_ID.get())

    @property
    def identity(self) -> tuple[str, ...]:
        """Equal for a request and its retries."""
        return self.name, self.target, self.cause


Note = TypeVar("Note", bound=_Note)


class Journal(Generic[Note]):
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
    """Notes each distinct failure only now and then, or one client's retries would push all others out."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._recent: TTLCache[tuple[str, ...], FailureNote] = TTLCache(_QUIET_FAILURES, _QUIET_SECONDS)

    @contextmanager
    def noted(self, name: str, target: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            failure = Failure.of(error)
            kind = (failure.type or "bug").rpartition(":")[2]
            note = FailureNote(name=name, target=target, kind=kind, cause=failure.detail[:_CAUSE_LENGTH])
            if self._recent.setdefault(note.identity, note) is note:
                FAILURES.append(self._cache, note)
            raise
