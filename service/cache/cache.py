"""The cache: recently used entries in this process's memory, in front of a store that all nodes share."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress

from cachetools import LRUCache

from hlokiln.errors import ArtifactError, NewerArtifact, ServiceUnavailable
from service.cache import compression
from service.cache.entry import Entry, decode, encode
from service.cache.stores.base import Changes
from service.cache.stores.namespaces import Namespaces
from service.cache.stores.signed import UntrustedEntry
from service.common.concurrency import SharedTasks

_log = logging.getLogger(__name__)

_REMEMBERED_ALIASES = 1 << 16
_FLUSH_DELAY_SECONDS = 0.05
_MOST_UNWRITTEN_NOTES = 100


class Cache:
    """Finds entries by key or by the digest of a request, and records the node's activity in the store.

    An alias maps a request's digest to its key, so that a repeated request needs no parsing. Aliases, hits, counts and
    journal notes are written to the store in batches, a moment later, so a hit never waits for a write.
    """

    def __init__(self, store: Namespaces, memory_bytes: int) -> None:
        self.store = store
        self.write_failure: str | None = None
        """The reason that the last write failed, if it did. A ping cannot show this, as a full store answers pings."""
        self._entries: LRUCache[str, Entry] = LRUCache(memory_bytes, lambda entry: entry.record.size)
        self._aliases: LRUCache[str, str] = LRUCache(_REMEMBERED_ALIASES)
        self._unwritten = Changes()
        self._background: SharedTasks[None] = SharedTasks()

    def remembered_key(self, digest: str) -> str | None:
        return self._aliases.get(digest)

    def remembered_entry(self, digest: str) -> Entry | None:
        """Return the entry for a request's digest if it is in this process's memory."""
        key = self.remembered_key(digest)
        return None if key is None else self._entries.get(key)

    async def keys(self, digests: Sequence[str]) -> list[str | None]:
        """Return the key that each digest is an alias of, or None for a digest that has not been seen."""
        stored = await self.store.aliases(digests)
        return [key or self.remembered_key(digest) for digest, key in zip(digests, stored)]

    async def find(self, digest: str) -> Entry | None:
        """Return the entry for a request's digest, if the same request has been seen and its entry is still cached."""
        key = self.remembered_key(digest) or (await self.store.aliases([digest]))[0]
        if key is None:
            return None
        self._aliases[digest] = key
        return await self.get(key)

    async def get(self, key: str, is_own_key: bool = False) -> Entry | None:
        """Return the entry under a key, or None if there is none that this release can use.

        A damaged entry is deleted, so that the next request compiles it again. An entry from a newer release is left in
        the store. `is_own_key` says that this compiler computed the key. A key covers its compiler, so an artifact
        under such a key that looks newer can only be damaged.

        An entry that no trusted key has signed counts as absent. Under this compiler's own key it would be in the way
        of a compile, so there it is deleted, and UntrustedEntry is raised.
        """
        if entry := self._entries.get(key):
            return entry
        try:
            stored = await self.store.entry(key)
        except UntrustedEntry:
            if not is_own_key:
                return None
            await self.store.delete(key)
            raise
        if stored is None:
            return None
        try:
            entry = await decode(key, stored)
        except ArtifactError as error:
            if is_own_key or not isinstance(error, NewerArtifact):
                _log.warning("dropping the damaged entry %s: %s", key, error)
                with suppress(ServiceUnavailable):
                    await self.store.delete(key)
            return None
        self._remember(entry)
        return entry

    async def put(self, entry: Entry) -> None:
        """Write an entry to the store. Even if that fails, the entry stays in this node's memory."""
        stored = await encode(entry)
        self._unwritten.entries[entry.artifact.key] = stored
        try:
            await self._flush()
        finally:
            self._remember(entry)

    async def restore(self, key: str) -> None:
        """Write an entry from this node's memory to the store again, if the store has lost it."""
        if (entry := self._entries.get(key)) and not await self.store.present([key]):
            await self.put(entry)

    async def delete(self, key: str) -> bool:
        """Delete an entry, unless only a newer release can read it, and return whether anything was deleted."""
        self._entries.pop(key, None)
        try:
            if stored := await self.store.entry(key):
                await decode(key, stored)
        except (ArtifactError, UntrustedEntry) as error:
            if isinstance(error, NewerArtifact):
                return False
        return await self.store.delete(key)

    async def evict(self, max_bytes: int, used_before: float) -> int:
        """Evict entries until the store is within its budget and its time to live, and return how many were evicted."""
        # Recent hits should count toward the order of eviction, but a store that is too full to take them must still be
        # evicted from.
        with suppress(ServiceUnavailable):
            await self._flush()
        count = 0
        while keys := await self.store.evict(max_bytes, used_before):
            count += len(keys)
            for key in keys:
                self._entries.pop(key, None)
        return count

    async def keep_module(self, name: str, module: bytes, seconds: float | None) -> None:
        """Store a module outside the budget, for `seconds` or, if that is None, until it is deleted."""
        await compression.write_blob(self.store, name, module, seconds)

    async def kept_module(self, name: str) -> bytes | None:
        return await compression.read_blob(self.store, name)

    def alias(self, digest: str, key: str) -> None:
        self._aliases[digest] = self._unwritten.aliases[digest] = key
        self._background.start("flush", self._flush_soon)

    def add_twin(self, key: str, name: str) -> None:
        """Record that the module of the entry under `key` has also been sent under this name."""
        self._unwritten.twins.append((key, name))
        self._background.start("flush", self._flush_soon)

    def count(self, counter: str, amount: int = 1) -> None:
        self._unwritten.counts[counter] += amount
        self._background.start("flush", self._flush_soon)

    def gauge(self, name: str, reading: int) -> None:
        """Record a reading of a gauge. The history keeps the highest reading in each period."""
        self._unwritten.peaks[name] = max(reading, self._unwritten.peaks.get(name, 0))
        self._background.start("flush", self._flush_soon)

    def append(self, journal: str, note: str) -> None:
        """Add a note to a journal."""
        self._unwritten.notes.append((journal, note))
        self._background.start("flush", self._flush_soon)

    def use(self, entry: Entry) -> None:
        """Record a hit on an entry, and the compile time that the hit saved."""
        self._unwritten.uses[entry.artifact.key] += 1
        self.count("saved_microseconds", round(entry.compile_seconds * 1e6))

    async def counters(self) -> dict[str, int]:
        """Return the counters, which are totals over all the nodes that share the store."""
        with suppress(ServiceUnavailable):  # A store that is full can still be read.
            await self._flush()
        return await self.store.counters()

    async def close(self) -> None:
        await self._background.close(seconds=1)

    def _remember(self, entry: Entry) -> None:
        if entry.record.size <= self._entries.maxsize:
            self._entries[entry.artifact.key] = entry

    async def _flush(self) -> None:
        changes, self._unwritten = self._unwritten, Changes()
        if changes == Changes():
            return
        try:
            await self.store.write(changes)
        except ServiceUnavailable as error:
            self.write_failure = str(error)
            # Counts and notes are kept for the next attempt. Lost entries and aliases are recomputed on demand.
            self._unwritten.counts += changes.counts
            self._unwritten.notes[:0] = changes.notes[-_MOST_UNWRITTEN_NOTES:]
            raise
        self.write_failure = None
        if changes.uses:
            # Forget the entries that another node has deleted or evicted, or this node would serve them for ever.
            for key in changes.uses.keys() - await self.store.present(changes.uses.keys()):
                self._entries.pop(key, None)

    async def _flush_soon(self) -> None:
        with suppress(ServiceUnavailable):  # The next change starts another flush.
            while self._unwritten != Changes():
                await asyncio.sleep(_FLUSH_DELAY_SECONDS)
                await self._flush()
