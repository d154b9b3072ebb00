"""The memory that one launch may touch. Every access is checked for its bounds, its alignment and races.

Global memory is the host's own, at the same addresses. A generic address of shared or local memory lies in a window
far above those.
"""

import bisect
import ctypes
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum, auto

import numpy as np

from emitters.simulator import races
from emitters.simulator.counts import Counts
from emitters.simulator.faults import Fault
from emitters.simulator.races import Access
from emitters.simulator.syntax import Variable
from emitters.simulator.threads import Array, CopyQueue, Grid, require_whole

POISON = 0xFF
"""The byte that fills fresh memory. It makes a NaN in most float types, and an index that is out of range."""
WINDOWS = {"global": 0, "const": 0, "shared": 1 << 60, "local": 1 << 61}
"""The generic address of each state space's address 0."""

_UNITS = {size: np.dtype(f"u{size}" if size < 16 else "V16") for size in (1, 2, 4, 8, 16)}
_ROW = 128  # Regions are padded to whole rows of shared memory's banks, so an offset has the address's alignment.
_MOST_LOGGED_READS = 1 << 24  # A region's log is dropped if it gets this long before anything writes to the region.


class Use(Enum):
    READ = auto()
    CACHED = auto()
    """A read through the cache that stores do not update, which is only for memory that the launch never writes."""
    WRITE = auto()
    ATOMIC = auto()
    """An atomic or relaxed write, which may overlap another of its kind."""


class Region:
    """A buffer in global memory, or a variable of which each running block or thread has a copy."""

    def __init__(self, space: str, start: int, size: int, copies: int = 1) -> None:
        self.space, self.start, self.end = space, start, start + size
        self.origin = start // _ROW * _ROW
        self.stride = -(-(self.end - self.origin) // _ROW) * _ROW
        if space == "global":
            self.bytes: Array = np.ctypeslib.as_array((ctypes.c_uint8 * self.stride).from_address(self.origin))
        else:
            self.bytes = np.full(self.stride * copies, POISON, np.uint8)
        self.since_barrier: list[Access] = []
        self.since_launch: list[Access] = []
        self.logged = 0
        self.is_written = self.is_cached = False
        self.touched: dict[bool, Array] = {}
        """When counting, a flag for each byte that has been read (under False) and written (under True)."""

    def units(self, size: int) -> Array:
        return self.bytes.view(_UNITS[size])


class Memory:
    """The state spaces of one launch, whose blocks run in batches. Accesses are added to `counts` unless it is None."""

    def __init__(self, grid: Grid, buffers: Iterable[tuple[int, int]], counts: Counts | None, reverse: bool) -> None:
        self.grid, self.counts, self.reverse = grid, counts, reverse
        self.line = 0
        """The line of the instruction that is running."""
        self._buffers = [Region("global", start, end - start) for start, end in _merged(buffers)]

    def start_batch(self, blocks: range, variables: Mapping[int, Variable]) -> None:
        """Give `blocks` fresh copies of the shared and local `variables`, which are listed by their addresses."""
        threads = len(blocks) * self.grid.stride
        self.first_id, self.copies = blocks.start * self.grid.stride, CopyQueue(np.zeros(threads, np.int64))
        self._batch_size = len(blocks) * self.grid.threads
        self._regions = self._buffers + [
            Region(space, WINDOWS[space] + address, size, len(blocks) if space == "shared" else threads)
            for address, (space, size, _, _) in variables.items()
        ]
        for region in self._buffers:
            region.since_barrier = []
        self._regions.sort(key=lambda region: region.start)
        self._starts = [region.start for region in self._regions]

    def barrier(self, ids: Array, count: int) -> None:
        """Check what the threads `ids`, `count` of each block, have done since their last barrier. Then forget it."""
        require_whole(ids, count, self.grid.stride, "does not reach a barrier together with the rest of its block")
        self.finish_batch()
        for region in self._regions:
            log = region.since_barrier if len(ids) < self._batch_size else []
            waiting = (access.only(~np.isin(access.ids, ids, kind="table")) for access in log)
            region.since_barrier = [access for access in waiting if len(access.ids)]

    def finish_batch(self) -> None:
        for region in self._regions:
            races.check(region.since_barrier, region.bytes.size, self.grid, between_blocks=False)

    def finish_launch(self) -> None:
        for region in self._buffers:
            races.check(region.since_launch, region.bytes.size, self.grid, between_blocks=True)
            if self.counts:
                self.counts.needed_bytes += sum(int(np.count_nonzero(flags)) for flags in region.touched.values())

    def load(self, space: str | None, ids: Array, addresses: Array, size: int, use: Use = Use.READ) -> Array:
        """Return `size` bytes for each thread, as one element."""
        data = np.empty(len(ids), _UNITS[size])
        for part, units, indices in self.locate(space, ids, addresses, size, use):
            data[part] = units.take(indices)
        return data

    def store(
        self, space: str | None, ids: Array, addresses: Array, data: Array, use: Use = Use.WRITE, is_free: bool = False
    ) -> None:
        """Write each thread's element of `data`. An access that `is_free` is left out of the counts."""
        for part, units, indices in self.locate(space, ids, addresses, data.itemsize, use, is_free):
            units[indices] = data.view(units.dtype)[part]

    def locate(
        self, space: str | None, ids: Array, addresses: Array, size: int, use: Use, is_free: bool = False
    ) -> Iterator[tuple[Array | slice, Array, Array]]:
        """Check and log the accesses. With no `space`, the addresses are generic.

        For each region that is touched, yield which of the threads touch it, its contents in units of `size` bytes,
        and those threads' indices into the contents.
        """
        addresses = addresses.view(np.int64)
        if space and WINDOWS[space]:
            addresses = addresses + WINDOWS[space]
        if int(addresses[0] if len(ids) == 1 else np.bitwise_or.reduce(addresses)) % size:
            raise Fault(ids[addresses % size != 0][0], "makes a misaligned access")
        for part, region in self._divide(space, ids, addresses, size):
            offsets, who = addresses[part] - region.origin, ids[part]
            if region.space != "global":
                offsets += (
                    (who - self.first_id) // (self.grid.stride if region.space == "shared" else 1) * region.stride
                )
            is_write = use in (Use.WRITE, Use.ATOMIC)
            region.is_written |= is_write
            region.is_cached |= use is Use.CACHED
            if region.is_written and region.is_cached:
                raise Fault(who[0], "touches a buffer that is both written and read through the non-coherent cache")
            if region.space != "local":
                self._log(region, Access(who, offsets, size, use is Use.WRITE, self.line))
                if self.counts and not is_free:
                    _count(self.counts, region, who, offsets, size, is_write)
            yield part, region.units(size), offsets >> size.bit_length() - 1

    def _divide(
        self, space: str | None, ids: Array, addresses: Array, size: int
    ) -> Iterator[tuple[Array | slice, Region]]:
        """Yield each region that the accesses lie in, with the threads that touch it."""
        low, high = (int(addresses[0]),) * 2 if len(ids) == 1 else (int(addresses.min()), int(addresses.max()))
        region = self._regions[bisect.bisect(self._starts, low) - 1] if self._regions else None
        allowed = (region.space, None, "const" if region.space == "global" else None) if region else ()
        if region is None or not region.start <= low <= region.end - size or space not in allowed:
            raise Fault(ids[addresses.argmin()], "touches memory outside its buffers")
        if high <= region.end - size:
            yield slice(None), region
            return
        is_inside = addresses <= region.end - size
        yield is_inside, region
        rest = np.flatnonzero(~is_inside)
        for part, other in self._divide(space, ids[rest], addresses[rest], size):
            yield rest[part], other

    def _log(self, region: Region, access: Access) -> None:
        if self.grid.threads > 1:
            region.since_barrier.append(access)
        if self.grid.blocks > 1 and region.space == "global":
            region.since_launch.append(access)
        region.logged += len(access.ids)
        if region.logged > _MOST_LOGGED_READS and not region.is_written:
            region.since_barrier, region.since_launch, region.logged = [], [], 0


def _count(counts: Counts, region: Region, ids: Array, offsets: Array, size: int, is_write: bool) -> None:
    if region.space == "shared":
        counts.add_shared(ids, offsets, size)
        return
    counts.add_global(ids, offsets, size)
    if is_write not in region.touched:
        region.touched[is_write] = np.zeros(region.bytes.size, np.uint8)
    region.touched[is_write].view(_UNITS[size])[offsets // size] = np.ones(size, np.uint8).view(_UNITS[size])


def _merged(buffers: Iterable[tuple[int, int]]) -> list[list[int]]:
    """Return the start and the end of each buffer, in order, with those that overlap made one."""
    ranges: list[list[int]] = []
    for start, size in sorted(buffers):
        if ranges and start < ranges[-1][1]:
            ranges[-1][1] = max(ranges[-1][1], start + size)
        elif size:
            ranges.append([start, start + size])
    return ranges
