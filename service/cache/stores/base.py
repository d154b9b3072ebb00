"""The interface that every store implements. Stores hold bytes and text; checking them is the cache's job."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol, TypeVar

import orjson

from hlokiln.errors import ServiceUnavailable

# Aliases do not count against the budget. Their age and number are limited instead, and losing one costs only a parse.
ALIAS_SECONDS = 30 * 24 * 3600
ALIASES_PER_KEY = 256
TWINS_PER_KEY = 16
EVICTION_BATCH = 100
JOURNAL_LENGTH = 10_000
HISTORY = {10: 15 * 60, 60: 2 * 3600, 15 * 60: 24 * 3600, 6 * 3600: 30 * 24 * 3600}
"""The history of the counters is kept in time slots. This maps each slot length to how long its slots are kept.

Both numbers are in seconds.
"""
_CHUNK_BYTES = 1 << 20
_OUTAGE_SECONDS = 30
_RETRY_SECONDS = 0.5

Sort = Literal["name", "target", "size", "hits", "used"]
Result = TypeVar("Result")


class StoreUnreachable(ServiceUnavailable):
    """The store is down, or is changing its primary. Unlike a full store, it is expected back in a few seconds."""


async def outlasting(work: Callable[[], Awaitable[Result]]) -> Result:
    """Run `work`, and run it again while the store is unreachable, for as long as a failover may take."""
    deadline = None
    while True:
        try:
            return await work()
        except StoreUnreachable:
            deadline = deadline or time.monotonic() + _OUTAGE_SECONDS
            if time.monotonic() > deadline:
                raise
        await asyncio.sleep(_RETRY_SECONDS)


class StoredEntry(NamedTuple):
    """An entry as bytes: its record in JSON, and its artifact compressed."""

    record: bytes
    artifact: bytes
    namespace: int = 1
    """The namespace that `Namespaces.write` puts the entry in. Reading an entry does not set it."""

    @property
    def size(self) -> int:
        """The number of bytes that the entry counts for in the budget."""
        return len(self.record) + len(self.artifact)


class EntryRow(NamedTuple):
    """An entry as a list shows it: without its artifact, and with the store's figures on its use."""

    key: str
    record: bytes
    size: int
    hits: int
    used: float
    pinned: bool
    twins: list[str]
    """The other names that the entry's module has been sent under, oldest first."""


class IndexFields(NamedTuple):
    """The fields of a record that entries are searched and sorted by. The name is case-folded."""

    name: str
    target: str


@dataclass(frozen=True)
class Selection:
    """Which entries to list, and in what order. The defaults select all entries, most recently used first."""

    search: str = ""
    """Text to find in the module's name or a twin's, ignoring case. With `by_key`, it may also be a key's start."""
    by_key: bool = True
    target: str = ""
    only_pinned: bool = False
    sort: Sort = "used"
    descending: bool = True
    folds: bool = False
    """Whether JAX's eager operations are left out, and only counted."""


class Page(NamedTuple):
    """One page of a selection."""

    entries: list[EntryRow]
    total: int
    """The number of entries in the whole selection."""
    folded: int = 0
    """The number of eager operations that were left out of the whole selection."""


@dataclass
class Changes:
    """A batch of writes."""

    entries: dict[str, StoredEntry] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    """The key for each request's digest. A space and a signature may follow the key."""
    counts: Counter[str] = field(default_factory=Counter)
    """The amount to add to each counter, both in the totals and in the history's current slots."""
    peaks: dict[str, int] = field(default_factory=dict)
    """Readings of gauges. Each slot of the history keeps the highest reading."""
    notes: list[tuple[str, str]] = field(default_factory=list)
    """Pairs of a journal's name and a note to append to that journal."""
    uses: Counter[str] = field(default_factory=Counter)
    """The number of hits on each key. A hit also makes the entry the most recently used."""
    twins: list[tuple[str, str]] = field(default_factory=list)
    """Pairs of a key and another name for its module. An entry keeps its latest names, even if it is replaced."""


def index_fields(record: bytes) -> IndexFields:
    try:
        fields = orjson.loads(record)
        return IndexFields(str(fields["name"]).casefold(), str(fields["target"]))
    # The cache deals with a bad record when it reads the entry.
    except (orjson.JSONDecodeError, LookupError, TypeError):
        return IndexFields("", "")


def slot(step: int, moment: float) -> int:
    """Return the start of the slot of `step` seconds that contains `moment`."""
    return int(moment // step * step)


def chunks(data: bytes) -> list[memoryview]:
    """Split data into pieces. Both stores limit the size of a value, and one large command would stall Redis."""
    whole = memoryview(data)
    return [whole[start : start + _CHUNK_BYTES] for start in range(0, len(whole), _CHUNK_BYTES)]


class Store(Protocol):
    """Storage for entries, aliases, counters, journals and blobs.

    A method that fails raises ServiceUnavailable, and a later call may work again.
    """

    async def entry(self, key: str) -> StoredEntry | None: ...

    async def present(self, keys: Collection[str]) -> set[str]:
        """Return the keys that have an entry."""

    async def aliases(self, digests: Sequence[str]) -> list[str | None]: ...

    async def counters(self) -> dict[str, int]:
        """Return the totals that were written, and the two that the store keeps itself: `artifacts` and `bytes`."""

    async def listed(self, keys: Sequence[str]) -> list[EntryRow]:
        """Return a row for each key that has an entry, in the order of the keys."""

    async def browse(self, selection: Selection, skip: int, count: int) -> Page:
        """Return `count` rows of the selection, after skipping its first `skip` rows."""

    async def history(self, step: int, starts: range) -> list[dict[str, int]]:
        """Return the counts and peaks of the slots of `step` seconds that began at the times in `starts`."""

    async def notes(self, journal: str, count: int) -> list[str]:
        """Return a journal's latest notes, newest first."""

    async def write(self, changes: Changes) -> None:
        """Apply the changes, in one transaction for each namespace. An entry replaces any earlier one with its key."""

    async def delete(self, key: str) -> bool:
        """Remove an entry, even a pinned one, and return whether it existed."""

    async def blob(self, name: str) -> bytes | None: ...

    async def write_blob(self, name: str, data: bytes, seconds: float | None, even_if_full: bool = False) -> None:
        """Store bytes outside the budget, for `seconds` or, if that is None, until they are deleted.

        With `even_if_full`, Redis takes them although it has reached its limit on memory. That is for a few bytes.
        """

    async def delete_blob(self, name: str) -> None: ...

    async def ping(self) -> None:
        """Check that the store answers, and that it is not a read-only copy."""

    async def close(self) -> None: ...


class Namespace(Store, Protocol):
    """One SQLite file, or one key prefix in Redis. It has its own pins, and its own total of bytes."""

    async def evict(self, max_bytes: int, used_before: float, spare_after: float | None = None) -> list[str]:
        """Remove up to a batch of unpinned entries, least recently used first, and return their keys.

        An entry is removed if its last use was before `used_before`, or if the namespace holds more than `max_bytes`.
        The second rule spares entries that were used after `spare_after`. It also spares the last unpinned entry, so
        that an artifact larger than the whole budget can still be downloaded.
        """

    async def oldest_use(self) -> float | None:
        """Return the last use of the entry that the budget would evict next, or None if it could evict none."""

    async def digests(self, key: str) -> list[str]:
        """Return the digests that are aliases of a key."""

    async def pin(self, pin_id: str) -> bytes | None: ...

    async def pins(self) -> dict[str, bytes]:
        """Return the document of every pin, by the pin's id."""

    async def write_pin(self, pin_id: str, document: bytes | None, keys: Collection[str]) -> None:
        """Replace a pin, or remove it if `document` is None. Eviction spares the `keys` of every pin."""
