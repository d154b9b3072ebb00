"""The threads that a schedule runs on, and the memory that they share.

Every schedule is written for blocks of any size. So a grid of a single thread turns each of them into plain serial
loops, which is how a nested computation or a small loop runs whatever kernels it has.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from emitters.gpu.device import BLOCK, BLOCKS, THREAD, WARP, DeviceBuilder
from emitters.hlo.shapes import ArrayShape, ElementType
from emitters.indexing.algebra import ZERO, Index
from emitters.indexing.sizes import aligned, ceil_power_of_two
from emitters.kernel.ir.builder import Builder, Value
from emitters.kernel.ir.types import BOOL, I32, I64, U8
from emitters.kernel.lanes import index_below
from emitters.kernel.loops import counted_loop
from emitters.kernel.memory import Memory, Scratch

BLOCK_THREADS = 256
"""The most that a block has. So many fit a multiprocessor however many registers ptxas gives each."""
SHARED_BYTES = 48 << 10
"""What a block may have on any GPU without asking."""

_RESIDENT_THREADS = 2048  # On one multiprocessor.
_MOST_BLOCKS = 1 << 30
_SCRATCH_BYTES = 256 << 20  # A launch whose blocks would need more has fewer, which each take several turns.


class Grid:
    """A single thread."""

    def __init__(self, b: Builder, scratch: Value) -> None:
        assert isinstance(b, DeviceBuilder)
        self.builder = b
        self.most_threads = 1
        """In a block."""
        self.capacity = 1
        """How many threads it takes to fill the device."""
        self.thread = ZERO
        """Within its block, once `blocks` has been entered."""
        self._scratch = self.thread_scratch = Scratch(scratch)

    @property
    def scratch_bytes(self) -> int:
        return self._scratch.size

    def threads_for(self, work: int) -> int:
        """The size of a block that has `work` things to do side by side: whole warps."""
        return min(self.most_threads, max(WARP, ceil_power_of_two(work)))

    def lasting(self, size: int) -> Value:
        """Global memory that lasts from one of a kernel's passes to the next. Each takes it first."""
        assert not self.scratch_bytes
        return self._scratch.take(size)

    def blocks(self, count: int, threads: int) -> AbstractContextManager[Index]:
        """The one outermost loop: `count` turns, in any order, each taken by a block of `threads`."""
        return counted_loop(self.builder, count)

    def shared(self, size: int) -> Value:
        """Memory that the threads of a block have in common."""
        return self._scratch.take(size)

    def barrier(self) -> None:
        """Until this, one thread may not see what another of its block has written."""

    def exchange(self, values: Sequence[Value], source: Value, distance: int) -> list[Value]:
        """The `values` of the thread `source`, which is in the same aligned group of 2 * `distance` threads.

        The whole block must call it together.
        """
        return list(values)

    def tile(self, element: ElementType, *dims: int) -> Memory:
        """An array in shared memory."""
        shape = ArrayShape(element, dims)
        return Memory(self.shared(shape.nbytes), shape, shape.size)


class LaunchGrid(Grid):
    """A kernel's own launch. The schedule's call of `blocks` decides its dimensions."""

    def __init__(self, b: Builder, scratch: Value) -> None:
        super().__init__(b, scratch)
        self.most_threads, self.capacity = BLOCK_THREADS, b.machine.multiprocessors * _RESIDENT_THREADS
        self.thread_scratch = _ThreadScratch(self, scratch)
        self._pointer, self._turns, self._bytes_per_block = scratch, 0, 0
        self._mailboxes: dict[tuple[int, int], Value] = {}

    @property
    def block_count(self) -> int:
        most = max(1, _SCRATCH_BYTES // self._bytes_per_block) if self._bytes_per_block else _MOST_BLOCKS
        return min(self._turns, most)

    @property
    def scratch_bytes(self) -> int:
        return self._scratch.size + self.block_count * self._bytes_per_block

    @contextmanager
    def blocks(self, count: int, threads: int) -> Iterator[Index]:
        b = self.builder
        assert not self._turns
        self._turns, b.function.block_threads, self.thread = count, threads, index_below(threads, b.register(THREAD))
        if count == 1:
            yield ZERO
            return
        type = I32 if count <= _MOST_BLOCKS else I64
        turn = b.variable(b.register(BLOCK).to(type))
        with b.forever():
            current = turn.get()
            yield index_below(count, current)
            turn.set(current + b.register(BLOCKS).to(type))
            b.leave_if(turn.get() >= count)
            if b.function.shared_bytes or self._bytes_per_block:
                self.barrier()

    def shared(self, size: int) -> Value:
        """On the chip while there is room, and then in global memory."""
        function = self.builder.function
        if function.shared_bytes + size > SHARED_BYTES:
            return self.block_scratch(size)
        start, function.shared_bytes = function.shared_bytes, function.shared_bytes + aligned(size)
        return self.builder.offset(self.builder.shared_memory(), start)

    def block_scratch(self, size: int) -> Value:
        """Global memory of this block's own. One piece for each block lies after all the pieces taken before."""
        b, before = self.builder, self._bytes_per_block
        self._bytes_per_block += aligned(size)
        offset = b.register(BLOCKS).to(I64) * before + b.register(BLOCK).to(I64) * aligned(size)
        return b.offset(self._pointer, offset + self._scratch.size)

    def barrier(self) -> None:
        self.builder.barrier()

    def exchange(self, values: Sequence[Value], source: Value, distance: int) -> list[Value]:
        b = self.builder
        if distance < WARP:
            return [b.from_warp(value, source & (WARP - 1)) for value in values]
        sent = [value.to(U8) if value.type is BOOL else value for value in values]
        boxes = [self._mailbox(number, value.type.size * value.lanes) for number, value in enumerate(sent)]
        for box, value in zip(boxes, sent):
            b.store(b.offset(box, b.register(THREAD) * value.lanes, value.type), value)
        self.barrier()
        received = [b.load(b.offset(box, source * x.lanes, x.type), x.type, x.lanes) for box, x in zip(boxes, sent)]
        self.barrier()
        return [theirs.to(mine.type) for theirs, mine in zip(received, values)]

    def _mailbox(self, number: int, size: int) -> Value:
        """Every exchange ends with a barrier, so the next may use the same memory."""
        b = self.builder
        if (number, size) not in self._mailboxes:
            with b.placed_in(b.function.body):
                self._mailboxes[number, size] = self.shared(size * b.function.block_threads)
        return self._mailboxes[number, size]


class _ThreadScratch(Scratch):
    """What nested functions work in."""

    def __init__(self, grid: LaunchGrid, pointer: Value) -> None:
        super().__init__(pointer)
        self._grid = grid

    def take(self, size: int) -> Value:
        b, stride = self._grid.builder, aligned(size)
        of_block = self._grid.block_scratch(stride * b.function.block_threads)
        return b.offset(of_block, b.register(THREAD).to(I64) * stride)
