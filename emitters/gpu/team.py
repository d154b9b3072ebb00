"""Shares a loop's iterations among a group of threads, with a bounds check for the threads that are left over."""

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
    """A group of `size` neighbouring threads, a power of two, that share a loop.

    A team works in rounds, and in each round every member takes one iteration. The same schedule can therefore run on a
    whole launch, where each round goes to a different block, or on part of one block, where the rounds are a loop.
    """

    grid: Grid
    size: int
    spans_grid: bool = False
    """Whether the rounds go to different blocks. The team is then a whole block."""

    @classmethod
    def of_grid(cls, grid: Grid, work: int) -> Team:
        """Return a team that spreads `work` iterations over the whole launch."""
        return cls(grid, grid.threads_for(work), spans_grid=True)

    @property
    def member(self) -> Index:
        """This thread's number within the team."""
        return self.grid.thread % self.size

    @property
    def capacity(self) -> int:
        """The number of threads that can work on the team's rounds at once."""
        return self.grid.capacity if self.spans_grid else self.size

    def rounds(self, count: int) -> AbstractContextManager[Index]:
        """Emit a loop over `count` rounds, and yield the round's number."""
        return self.grid.blocks(count, self.size) if self.spans_grid else counted_loop(self.grid.builder, count)

    @contextmanager
    def each(self, count: int) -> Iterator[Index]:
        """Share the iterations [0, count) among the members, and yield this thread's iteration.

        Neighbouring threads get neighbouring iterations, so that their accesses coalesce.
        """
        with (
            self.rounds(ceil_div(count, self.size)) as round,
            only_below(self.grid.builder, round * self.size + self.member, count) as number,
        ):
            yield number


@contextmanager
def only_below(b: Builder, index: Index, extent: int) -> Iterator[Index]:
    """Run the body only where `index` < `extent`, and yield the index with that bound attached.

    No check is emitted if the index's bounds already prove it.
    """
    if index.high < extent:
        yield index
    else:
        value = Lanes(b).value(index)
        with b.when(value < extent):
            yield index_below(extent, value)


def clamped(b: Builder, index: Index, extent: int) -> Index:
    """Return `index`, or `extent - 1` if that is less. A thread past the end can then go along without a branch."""
    return index if index.high < extent else index_below(extent, b.minimum(Lanes(b).value(index), extent - 1))


def vector_at(b: Builder, number: Index, width: int) -> tuple[Lanes, Index]:
    """Return the lanes of the vector numbered `number` along an axis, and their positions on that axis."""
    if width == 1:
        return Lanes(b), number
    lanes = Lanes.of(b, width)
    return lanes, number * width + lanes.index
