"""The two namespaces of a store, which protect new kinds of entry from the first releases.

The first releases (c1d2666 and b85127f) take any entry that they cannot read for a damaged one, and delete it. They
know only namespace 1. So an entry that they could not read, and the pins on it, go to namespace 2: another key prefix
in Redis, and another file for SQLite. Every release that knows namespace 2 leaves alone what it cannot read, so no
third one is needed. Everything other than entries and pins stays in namespace 1, where the nodes of all releases share
it.
"""

import heapq
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

from service.cache.stores.base import Changes, EntryRow, Namespace, Page, Selection, Sort, StoredEntry, index_fields

_SORT_KEYS: dict[Sort, Callable[[EntryRow], Any]] = {
    "name": lambda row: index_fields(row.record).name,
    "target": lambda row: index_fields(row.record)[::-1],
    "size": attrgetter("size"),
    "hits": attrgetter("hits"),
    "used": attrgetter("used"),
}


class Namespaces:
    """Presents the two namespaces as one Store, with one budget and one list of entries."""

    def __init__(self, first: Namespace, second: Namespace) -> None:
        self.by_number = {1: first, 2: second}
        self._first, self._second = first, second
        self.aliases, self.history, self.notes = first.aliases, first.history, first.notes
        self.blob, self.write_blob, self.delete_blob = first.blob, first.write_blob, first.delete_blob
        self.ping = first.ping

    async def entry(self, key: str) -> StoredEntry | None:
        return await self._first.entry(key) or await self._second.entry(key)

    async def present(self, keys: Collection[str]) -> set[str]:
        found = await self._first.present(keys)
        rest = set(keys) - found
        return found | await self._second.present(rest) if rest else found

    async def counters(self) -> dict[str, int]:
        first, second = await self._first.counters(), await self._second.counters()
        return first | {name: first[name] + second[name] for name in ("artifacts", "bytes")}

    async def listed(self, keys: Sequence[str]) -> list[EntryRow]:
        rows = {row.key: row for namespace in (self._second, self._first) for row in await namespace.listed(keys)}
        return [rows[key] for key in keys if key in rows]

    async def browse(self, selection: Selection, skip: int, count: int) -> Page:
        _, second_total, second_folded = await self._second.browse(selection, 0, 1)
        # In the merged order, a row moves back by at most the number of rows in the other namespace. Rows that come
        # before the page even then need not be fetched.
        first_skip = max(skip - second_total, 0)
        first = await self._first.browse(selection, first_skip, skip + count - first_skip)
        folded = first.folded + second_folded
        if not second_total:
            return first._replace(folded=folded)
        second_skip = max(skip - first.total, 0)
        second = await self._second.browse(selection, second_skip, skip + count - second_skip)
        rows = heapq.merge(first.entries, second.entries, key=_SORT_KEYS[selection.sort], reverse=selection.descending)
        return Page([*rows][skip - first_skip - second_skip :][:count], first.total + second.total, folded)

    async def write(self, changes: Changes) -> None:
        first = {key: stored for key, stored in changes.entries.items() if stored.namespace == 1}
        second = {key: stored for key, stored in changes.entries.items() if stored.namespace == 2}
        # A namespace ignores the uses and twins of keys that it does not have. Namespace 1 is written last because it
        # takes the counts, which the cache sends again after a failure.
        if second or changes.uses or changes.twins:
            await self._second.write(Changes(second, uses=changes.uses, twins=changes.twins))
        await self._first.write(replace(changes, entries=first))

    async def delete(self, key: str) -> bool:
        return any([await self._second.delete(key), await self._first.delete(key)])

    async def evict(self, max_bytes: int, used_before: float) -> list[str]:
        """Evict a batch of the least recently used entries of the two namespaces together, and return their keys."""
        evicted = await _evict_beside(self._second, self._first, max_bytes, used_before)
        for key in evicted:
            await self._first.delete(key)  # This removes the entry's aliases, which are in namespace 1.
        return evicted + await _evict_beside(self._first, self._second, max_bytes, used_before)

    async def close(self) -> None:
        await self._second.close()
        await self._first.close()


async def _evict_beside(namespace: Namespace, other: Namespace, max_bytes: int, used_before: float) -> list[str]:
    """Evict from `namespace` to fit the budget that `other` leaves, but stop where `other` has an older entry."""
    return await namespace.evict(max_bytes - (await other.counters())["bytes"], used_before, await other.oldest_use())
