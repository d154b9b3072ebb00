"""The compiles of one module name in order, each with how it differed from the compile before it.

A worker explains a miss by the last artifact of that name that it finds when its job starts. If two workers compile
the name at once, that artifact is not the compile before, and the difference is worked out here instead.
"""

from collections import defaultdict
from typing import NamedTuple

from cachetools import LRUCache

from hlokiln.names import EAGER_OPERATIONS
from service.cache.cache import Cache
from service.common.concurrency import sized_call
from service.observe import journal, misses
from service.observe.journal import CompileNote

_DIFFERENCES: LRUCache[tuple[str, str], list[str]] = LRUCache(4096)
"""The differences between pairs of keys. A key always means the same artifact, so these never go out of date."""


class Lineage(NamedTuple):
    """Every compile of one module name that the journal still holds."""

    name: str
    notes: list[CompileNote]
    """The compiles, with the newest first."""

    @property
    def seconds(self) -> float:
        return sum(note.seconds for note in self.notes)

    async def changes(self, cache: Cache, position: int) -> list[str]:
        """Return why the compile at this position in `notes` was needed."""
        note, *earlier = self.notes[position:]
        if any(each.key == note.key for each in earlier):
            return ["compiled before, but its artifact had left the cache"]
        if not earlier:
            return note.why or ["the first compile on record"]
        previous = earlier[0].key
        if note.why and note.compared_with in (previous, None):
            return note.why
        if differences := await _differences(cache, previous, note.key):
            return differences
        if note.why and note.compared_with:
            return [f"compared with {note.compared_with[:12]}, {reason}" for reason in note.why]
        return ["unknown, because this version or the one before is no longer cached"]


async def lineages(cache: Cache) -> dict[str, Lineage]:
    """Return the lineage of each name in the journal of compiles."""
    by_name = defaultdict[str, list[CompileNote]](list)
    for note in await journal.COMPILES.latest(cache):
        if note.name != EAGER_OPERATIONS:  # Only a node of an earlier release writes notes on those.
            by_name[note.name].append(note)
    return {name: Lineage(name, notes) for name, notes in by_name.items()}


async def _differences(cache: Cache, before_key: str, now_key: str) -> list[str] | None:
    pair = before_key, now_key
    if pair not in _DIFFERENCES and (before := await cache.get(before_key)) and (now := await cache.get(now_key)):
        _DIFFERENCES[pair] = await sized_call(now.record.size, lambda: misses.explain(before.artifact, now.artifact))
    return _DIFFERENCES.get(pair)
