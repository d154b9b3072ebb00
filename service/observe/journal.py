"""Journals of the fleet's latest compiles and failures. A note, unlike an entry's record, outlives eviction."""

import time
from typing import Generic, Literal, Self, TypeVar

from pydantic import BaseModel, Field

from service.cache.cache import Cache
from service.cache.stores.base import JOURNAL_LENGTH
from service.common import documents
from service.common.concurrency import sized_call
from service.observe import logs

_KEPT_REQUEST_IDS = 20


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
    compared_with: str | None = None
    """The key of the artifact that `why` compares with, or "" if there was none. Earlier releases do not record it."""


class FailureNote(_Note):
    """A request that failed, or several that failed alike. `time` and `request_id` are then those of the latest.

    If its module could not be parsed, `name` is a guess and `target` comes from the query string. Either may be empty.
    """

    kind: str
    cause: str
    request_id: str = Field(default_factory=lambda: logs.REQUEST_ID.get())
    count: int = 1
    since: float | None = None
    """When the first of several requests failed."""
    earlier_ids: list[str] = []
    """The ids of some of the requests before the latest, newest first."""

    @property
    def request_ids(self) -> list[str]:
        return [self.request_id, *self.earlier_ids]

    @property
    def identity(self) -> tuple[str, ...]:
        """The fields that a failed request shares with its retries."""
        return self.name, self.target, self.cause

    def merged_with(self, earlier: Self) -> Self:
        """Return one note for the requests of this note and of an earlier one."""
        ids = [*self.earlier_ids, *earlier.request_ids][: _KEPT_REQUEST_IDS - 1]
        since = min(self.since or self.time, earlier.since or earlier.time)
        return self.model_copy(update={"count": self.count + earlier.count, "since": since, "earlier_ids": ids})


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
