"""Runs a whole loop or branch as one kernel of one block, in which a barrier takes the place of each launch."""

from collections.abc import Iterator
from contextlib import contextmanager

from emitters.gpu.device import THREAD, WARP
from emitters.gpu.grid import BLOCK_THREADS, LaunchGrid
from emitters.indexing.algebra import Index
from emitters.kernel.ir.builder import Builder, Value
from emitters.kernel.ir.types import I32
from emitters.kernel.lanes import index_below
from emitters.kernel.loops import counted_loop

_PARTIAL_BARRIER = "llvm.nvvm.barrier.cta.sync.count"  # The aligned form is only for a whole block.


class BlockGrid(LaunchGrid):
    """The threads of one block, which does all of a schedule's work items in turn.

    Schedules ask for different numbers of threads. Each gets the first threads of the block, and a barrier that counts
    only those. The others wait at the whole block's barrier, after the schedule.
    """

    def __init__(self, b: Builder, scratch: Value) -> None:
        super().__init__(b, scratch)
        self.capacity = BLOCK_THREADS

    @contextmanager
    def blocks(self, count: int, threads: int) -> Iterator[Index]:
        b = self.builder
        self._work_items, b.function.block_threads = 1, threads
        thread = b.special_register(THREAD)
        self.thread = index_below(threads, thread)
        with b.when(thread < threads), counted_loop(b, count) as item:
            yield item
            if count > 1 and (b.function.shared_bytes or self._bytes_per_block):
                self.barrier()  # The next item reuses the block's memory, which slower threads may still be reading.

    def barrier(self) -> None:
        b, threads = self.builder, self.builder.function.block_threads
        if threads > 1:
            assert threads % WARP == 0, "a barrier counts whole warps"
            b.call(_PARTIAL_BARRIER, b.constant(I32, 1), b.constant(I32, threads))
