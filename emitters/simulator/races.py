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
    unit = min(access.size for access in log)
    cells = [(access.offsets // unit)[:, None] + np.arange(access.size // unit) for access in log]
    # Only the cells that the log touches are initialised, so the cost does not depend on the size of the region.
    writers = np.empty(region_bytes // unit, np.int64)
    for access, touched in zip(log, cells):
        if not access.is_write:
            writers[touched] = -1
    for access, touched in zip(log, cells):
        if access.is_write:
            writers[touched] = access.ids[:, None]

    party = grid.stride if between_blocks else 1
    for access, touched in zip(log, cells):
        others = writers[touched]
        if (clashes := (others // party != access.ids[:, None] // party) & (others >= 0)).any():
            row, column = np.argwhere(clashes)[0]
            other, cell = others[row, column], touched[row, column]
            line = next(a.line for a, each in zip(log, cells) if a.is_write and (each[a.ids == other] == cell).any())
            action = f"races with the write by {grid.describe(other)} at line {line}"
            raise Fault(access.ids[row], action, access.line)
