"""How threads share out a loop: who takes which turn, and the bounds check for those that are left over."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from emitters.gpu.grid import Grid
from emitters.indexing.algebra import Index
from emitters.indexing.sizes import ceil_div
from emitters.kernel.ir.builder import Builder
from emitters.kernel.lanes import Lanes, index_below
from emitters.kernel.loops import counted_loop


@dataclass(frozen=True)
class Team:
    """`size` neighbouring threads, a power of two, that work in rounds."""

    grid: Grid
    size: int
    spans_grid: bool = False
    """Whether the team is a whole block, and each round goes to a block of its own."""

    @classmethod
    def of_grid(cls, grid: Grid, work: int) -> Team:
        return cls(grid, grid.threads_for(work), spans_grid=True)

    @property
    def member(self) -> Index:
        return self.grid.thread % self.size

    @property
    def capacity(self) -> int:
        """How many threads there are to keep busy."""
        return self.grid.capacity if self.spans_grid else self.size

    def rounds(self, count: int) -> AbstractContextManager[Index]:
        return self.grid.blocks(count, self.size) if self.spans_grid else counted_loop(self.grid.builder, count)

    @contextmanager
    def each(self, count: int) -> Iterator[Index]:
        """Shares out [0, count), with neighbouring threads on neighbouring numbers, so that accesses coalesce."""
        with (
            self.rounds(ceil_div(count, self.size)) as round,
            only_below(self.grid.builder, round * self.size + self.member, count) as number,
        ):
            yield number


@contextmanager
def only_below(b: Builder, index: Index, extent: int) -> Iterator[Index]:
    """The bounds check: its body runs where `index` < `extent`, and gets an index that knows so."""
    if index.high < extent:
        yield index
    else:
        value = Lanes(b).value(index)
        with b.when(value < extent):
            yield index_below(extent, value)


def vector_at(b: Builder, number: Index, width: int) -> tuple[Lanes, Index]:
    """The lanes of the vector that is `number` vectors along an axis, and their positions on it."""
    if width == 1:
        return Lanes(b), number
    lanes = Lanes.of(b, width)
    return lanes, number * width + lanes.index
