"""Packs temporary buffers into one arena, in which buffers that are never live together share bytes."""

import bisect
import itertools
import math
from collections.abc import Iterable, Sequence

from emitters.indexing.sizes import aligned
from emitters.planning.plan import Buffer

_SMALLEST_BORROWER = 4096
"""A temporary of fewer bytes is not worth moving into a result."""
_MOST_EFFORT = 100_000
"""The most buffers that `borrow` looks at, which keeps its time linear in the size of the module."""
_TOLERATED_WASTE = 1.125
"""An arena that is within this factor of its live bytes is not packed again."""
_SMALLEST_REPACKED_ARENA = 1 << 19
_MOST_REPACKED = 1000
"""Packing by size takes quadratic time, so it is not tried on more buffers than this."""


def borrow(results: Sequence[Buffer], temporaries: Sequence[Buffer]) -> None:
    """Lower the arena's peak by moving temporaries into the memory of results that have not been written yet.

    Each round finds the time at which the most bytes are live, and moves out the largest temporary that is live then.
    """
    written = {result: result.first_use if result.first_use >= 0 else math.inf for result in results}
    for buffer in temporaries:
        if buffer.merged_into and buffer.home in written:
            written[buffer.home] = min(written[buffer.home], buffer.first_use)
    tenants: dict[Buffer, list[Buffer]] = {result: [] for result in sorted(results, key=lambda result: result.size)}
    movable = sorted((buffer for buffer in temporaries if not buffer.merged_into), key=lambda buffer: -buffer.size)

    def has_room(result: Buffer, buffer: Buffer) -> bool:
        is_free = buffer.size <= result.size and buffer.last_use < written[result]
        return is_free and all(x.last_use < buffer.first_use or buffer.last_use < x.first_use for x in tenants[result])

    effort = 0
    while movable and effort < _MOST_EFFORT:
        _, peak = _peak(movable)
        live = [x for x in movable if x.first_use <= peak <= x.last_use and x.size >= _SMALLEST_BORROWER]
        live = live[: _MOST_EFFORT // max(1, len(results))]
        effort += len(movable) + len(results)
        found = next(((result, x) for x in live for result in tenants if has_room(result, x)), None)
        if found is None:
            return
        result, buffer = found
        buffer.merged_into = result
        tenants[result].append(buffer)
        movable.remove(buffer)


def pack(buffers: Iterable[Buffer]) -> int:
    """Give each buffer its place, and return the arena's size.

    Placing buffers in order of time reuses bytes that are in cache. But a small buffer that lives long can then split a
    gap that a large one needs, so if much is wasted, they are placed again from the largest to the smallest.
    """
    sized = [buffer for buffer in buffers if buffer.size]
    size = _pack_in_order_of_time(sized)
    if size < _SMALLEST_REPACKED_ARENA or len(sized) > _MOST_REPACKED or size < _TOLERATED_WASTE * _peak(sized)[0]:
        return size
    places = _places_by_size(sized)
    smaller = max(place + aligned(buffer.size) for buffer, place in places.items())
    if smaller < size:
        for buffer, place in places.items():
            buffer.place = place
    return min(size, smaller)


def _peak(buffers: Sequence[Buffer]) -> tuple[int, int]:
    """Return the most bytes that are live at once, and the first time at which they are."""
    changes = sorted(change for x in buffers for change in ((x.first_use, 0, x.size), (x.last_use, 1, -x.size)))
    totals = list(itertools.accumulate(size for _, _, size in changes))
    return max(totals), changes[totals.index(max(totals))][0]


def _places_by_size(buffers: Sequence[Buffer]) -> dict[Buffer, int]:
    """Return for each buffer the lowest place that no larger one takes during its live range."""
    places: dict[Buffer, int] = {}
    for buffer in sorted(buffers, key=lambda buffer: -buffer.size):
        first, last, start = buffer.first_use, buffer.last_use, 0
        taken = [(at, at + aligned(x.size)) for x, at in places.items() if x.first_use <= last and first <= x.last_use]
        for other_start, other_end in sorted(taken):
            if start + buffer.size <= other_start:
                break
            start = max(start, other_end)
        places[buffer] = start
    return places


def _pack_in_order_of_time(buffers: Sequence[Buffer]) -> int:
    """Place each buffer, as its live range starts, in the smallest gap that fits. Return the arena's size."""
    events = [(time, is_end, x) for x in buffers for is_end, time in enumerate((x.first_use, x.last_use))]
    events.sort(key=lambda event: (event[0], event[1], -event[2].size))
    arena = _Arena()
    for _, is_end, buffer in events:
        if is_end:
            arena.release(buffer.place, buffer.place + aligned(buffer.size))
        else:
            buffer.place = arena.take(aligned(buffer.size))
    return arena.size


class _Arena:
    """A best-fit allocator that grows when no gap is large enough, and joins gaps that touch."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # The size and the start of each gap, in ascending order.
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, size: int) -> int:
        best = bisect.bisect_left(self._gaps, (size, 0))
        start = self._gaps[best][1] if best < len(self._gaps) else self._start_of.get(self.size, self.size)
        if start in self._end_of and (end := self._remove(start)) > start + size:
            self._add(start + size, end)
        self.size = max(self.size, start + size)
        return start

    def release(self, start: int, end: int) -> None:
        if end in self._end_of:
            end = self._remove(end)
        if start in self._start_of:
            start = self._start_of[start]
            self._remove(start)
        self._add(start, end)

    def _add(self, start: int, end: int) -> None:
        bisect.insort(self._gaps, (end - start, start))
        self._end_of[start], self._start_of[end] = end, start

    def _remove(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end], self._gaps[bisect.bisect_left(self._gaps, (end - start, start))]
        return end
