"""Finds races in a log of accesses to one region of memory.

Threads run in step, so a race would never show as a wrong result. Instead it is found by its definition: two threads
touch the same byte, one of them writes it, and nothing orders them. A barrier orders the threads of one block, and
nothing orders two blocks of one launch. Atomic and relaxed accesses count as reads, so they may overlap each other.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from emitters.simulator.faults import Fault
from emitters.simulator.threads import Array, Grid


class Access(NamedTuple):
    """One instruction's accesses: each of the threads `ids` touches `size` bytes at its offset in the region."""

    ids: Array
    offsets: Array
    size: int
    is_write: bool
    line: int

    def only(self, chosen: Array) -> "Access":
        return self._replace(ids=self.ids[chosen], offsets=self.offsets[chosen])


def check(log: Sequence[Access], region_bytes: int, grid: Grid, *, between_blocks: bool) -> None:
    """Raise a `Fault` if one thread of the log, or one block, writes what another touches."""
    if not any(access.is_write for access in log):
        return
    unit, party = min(access.size for access in log), grid.stride if between_blocks else 1
    # An access that is wider than the narrowest is checked as several of those.
    parts = [
        (access, (access.offsets >> unit.bit_length() - 1) + part, (access.ids // party).astype(np.int32))
        for access in log
        for part in range(access.size // unit)
    ]
    # Only the cells that the log touches are initialised, so the cost does not depend on the size of the region.
    writers = np.empty(region_bytes // unit, np.int32)
    for access, cells, parties in sorted(parts, key=lambda part: part[0].is_write):
        writers[cells] = parties if access.is_write else -1
    for access, cells, parties in parts:
        others = writers.take(cells)
        if (clashes := (others != parties) & (others >= 0)).any():
            first = clashes.argmax()
            line, writer = next(
                (write.line, id)
                for write, written, owners in parts
                for id in write.ids[(written == cells[first]) & (owners == others[first]) & write.is_write]
            )
            raise Fault(
                access.ids[first], f"races with the write by {grid.describe(writer)} at line {line}", access.line
            )
