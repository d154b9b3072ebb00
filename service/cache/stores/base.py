"""What every store does. Stores hold bytes and text; checking them is the cache's job."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import orjson

# Losing an alias costs one parse, so they are bounded rather than counted against the budget.
ALIAS_SECONDS = 30 * 24 * 3600
ALIASES_PER_KEY = 256
EVICTION_BATCH = 100
JOURNAL_LENGTH = 10_000
HISTORY = {10: 15 * 60, 60: 2 * 3600, 15 * 60: 24 * 3600, 6 * 3600: 30 * 24 * 3600}
"""The history is kept in slots of several lengths. For each length, how far back its slots reach; both in seconds."""
_CHUNK_BYTES = 1 << 20

Sort = Literal["name", "target", "size", "hits", "used"]


class StoredEntry(NamedTuple):
    record: bytes
    artifact: bytes
    namespace: int = 1
    """The namespace that `Namespaces.write` puts the entry in. Reading an entry does not set it."""

    @property
    def size(self) -> int:
        """What the entry costs of the budget."""
        return len(self.record) + len(self.artifact)


class EntryRow(NamedTuple):
    key: str
    record: bytes
    size: int
    hits: int
    used: float
    pinned: bool


class IndexFields(NamedTuple):
    """What an entry is searched and sorted by. The name is case-folded."""

    name: str
    target: str


@dataclass(frozen=True)
class Selection:
    """Some entries, in an order. The defaults are all of them, from the most recently used on."""

    search: str = ""
    """A part of the name, in any case, or with `by_key` also the start of the key."""
    by_key: bool = True
    target: str = ""
    only_pinned: bool = False
    sort: Sort = "used"
    descending: bool = True


class Page(NamedTuple):
    entries: list[EntryRow]
    total: int
    """The entries of the whole selection."""


@dataclass
class Changes:
    entries: dict[str, StoredEntry] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    """From the digest of a request to its key."""
    counts: Counter[str] = field(default_factory=Counter)
    """What to add to each counter, and to the history's present slots."""
    peaks: dict[str, int] = field(default_factory=dict)
    """Readings of gauges. A slot of the history keeps the highest."""
    notes: list[tuple[str, str]] = field(default_factory=list)
    """Each a journal's name, and what to append to it."""
    uses: Counter[str] = field(default_factory=Counter)
    """The hits on each key, which also make it the most recently used."""


def index_fields(record: bytes) -> IndexFields:
    try:
        fields = orjson.loads(record)
        return IndexFields(str(fields["name"]).casefold(), str(fields["target"]))
    except (orjson.JSONDecodeError, LookupError, TypeError):  # The cache drops it when it is next asked for.
        return IndexFields("", "")


def slot(step: int, moment: float) -> int:
    """When the slot of this length began that the moment is in."""
    return int(moment // step * step)


def chunks(data: bytes) -> list[memoryview]:
    """The data in pieces, since both stores limit the size of one value and Redis serves one command at a time."""
    whole = memoryview(data)
    return [whole[start : start + _CHUNK_BYTES] for start in range(0, len(whole), _CHUNK_BYTES)]


class Store(Protocol):
    """A method that fails raises ServiceUnavailable, and a later call may work again."""

    async def entry(self, key: str) -> StoredEntry | None: ...

    async def present(self, keys: Collection[str]) -> set[str]:
        """Those of the keys that have an entry."""

    async def aliases(self, digests: Sequence[str]) -> list[str | None]: ...

    async def counters(self) -> dict[str, int]:
        """The counts that were written, and the store's own: `artifacts` and `bytes`."""

    async def listed(self, keys: Sequence[str]) -> list[EntryRow]:
        """Those of the keys that have an entry, in order."""

    async def browse(self, selection: Selection, skip: int, count: int) -> Page: ...

    async def history(self, step: int, starts: range) -> list[dict[str, int]]:
        """The counts and peaks in each of the slots of this length that began at these times."""

    async def notes(self, journal: str, count: int) -> list[str]:
        """A journal's latest notes, the newest first."""

    async def write(self, changes: Changes) -> None:
        """Apply the changes as one transaction. An entry replaces an earlier one under its key."""

    async def delete(self, key: str) -> bool:
        """Remove an entry, pinned or not, and say whether there was one."""

    async def blob(self, name: str) -> bytes | None: ...

    async def write_blob(self, name: str, data: bytes, seconds: float | None) -> None:
        """Keep some bytes outside the budget, for so many seconds or until they are deleted."""

    async def delete_blob(self, name: str) -> None: ...

    async def ping(self) -> None: ...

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

    async def pin(self, pin_id: str) -> bytes | None: ...

    async def pins(self) -> dict[str, bytes]:
        """Return the document of every pin, by the pin's id."""

    async def write_pin(self, pin_id: str, document: bytes | None, keys: Collection[str]) -> None:
        """Replace a pin, or remove it if `document` is None. Eviction spares the `keys` of every pin."""
