"""The threads that a schedule runs on, and the memory that they share.

A schedule is written once, against `Grid`, for blocks of any size. `LaunchGrid` runs it as a real launch. `Grid` itself
has a single thread, so it turns the same schedule into plain serial loops. That is how a nested computation, or a loop
too small to be worth launches, can contain any kind of kernel.

A launch's scratch, in global memory, holds first whatever persists between a kernel's phases, and then each block's
private pieces.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from emitters.gpu.device import BLOCK, BLOCKS, THREAD, VECTOR_BYTES, WARP, DeviceBuilder, join, split
from emitters.hlo.shapes import ArrayShape, ElementType
from emitters.indexing.algebra import ZERO, Index
from emitters.indexing.sizes import aligned, ceil_power_of_two
from emitters.kernel.ir.builder import Builder, Value
from emitters.kernel.ir.types import BOOL, I32, I64, U8
from emitters.kernel.lanes import index_below
from emitters.kernel.loops import counted_loop
from emitters.kernel.memory import Memory, Scratch

BLOCK_THREADS = 256
"""The most threads in a block. This many fit on a multiprocessor however many registers ptxas gives each."""
SHARED_BYTES = 48 << 10
"""The shared memory that a block may use on any GPU without opting in to more."""
ENOUGH_THREADS = 1 << 17
"""This many threads keep the memory of any of the targets busy."""

_RESIDENT_THREADS = 2048
"""The most threads that one multiprocessor holds at a time."""
_MAX_BLOCKS = 1 << 30
"""The most blocks in a launch. A block's number plus the number of blocks then fits in 32 signed bits."""
_MAX_LAUNCH_SCRATCH_BYTES = 256 << 20
"""If a launch's blocks would need more scratch in all, it has fewer blocks and each does several work items."""


class Grid:
    """What a schedule may ask of its threads, as implemented for a single thread."""

    def __init__(self, b: Builder, scratch: Value) -> None:
        assert isinstance(b, DeviceBuilder)
        self.builder = b
        self.max_block_threads = 1
        self.capacity = 1
        """The number of threads that it takes to fill the device."""
        self.thread = ZERO
        """The thread's number within its block. It is valid once `blocks` has been entered."""
        self._scratch = self.thread_scratch = Scratch(scratch)

    @property
    def scratch_bytes(self) -> int:
        return self._scratch.size

    def threads_for(self, work: int) -> int:
        """Return the size of a block for `work` independent pieces of work: a power of two, in whole warps."""
        return min(self.max_block_threads, max(WARP, ceil_power_of_two(work)))

    def persistent_arrays(self, *shapes: ArrayShape) -> list[Memory]:
        """Return arrays in global memory that keep their contents from one phase of a kernel to the next.

        Every phase must ask for them before any other scratch, so that all phases get the same address.
        """
        assert not self.scratch_bytes
        return [Memory(self._scratch.take(shape.nbytes), shape, shape.size) for shape in shapes]

    def blocks(self, count: int, threads: int) -> AbstractContextManager[Index]:
        """Emit the schedule's outermost loop, over `count` independent work items, and yield the item's number.

        Each item is done by one block of `threads` threads, in no fixed order. A schedule calls this exactly once.
        """
        return counted_loop(self.builder, count)

    def shared(self, size: int) -> Value:
        """Return `size` bytes that the threads of a block share."""
        return self._scratch.take(size)

    def barrier(self) -> None:
        """Wait for the block's other threads, and make what they have written visible to this thread."""

    def exchange(self, values: Sequence[Value], source: Value, distance: int) -> list[Value]:
        """Return the `values` of the block's thread number `source`. Every thread of the block must take part.

        `source` must be in this thread's aligned group of 2 * `distance` threads. A group within one warp uses
        shuffles, and a larger group goes through shared memory.
        """
        return list(values)

    def shared_array(self, element: ElementType, *dims: int) -> Memory:
        """Return a new array that the threads of a block share."""
        shape = ArrayShape(element, dims)
        return Memory(self.shared(shape.nbytes), shape, shape.size)


class LaunchGrid(Grid):
    """The threads of a real launch, whose dimensions are decided by the schedule's call of `blocks`."""

    def __init__(self, b: Builder, scratch: Value) -> None:
        super().__init__(b, scratch)
        self.max_block_threads, self.capacity = BLOCK_THREADS, b.machine.multiprocessors * _RESIDENT_THREADS
        self.thread_scratch = _ThreadScratch(self, scratch)
        self._pointer, self._work_items, self._bytes_per_block = scratch, 0, 0
        self._mailboxes: dict[tuple[int, int], Value] = {}

    @property
    def block_count(self) -> int:
        """The number of blocks to launch, which is known once the schedule has been emitted."""
        most = max(1, _MAX_LAUNCH_SCRATCH_BYTES // self._bytes_per_block) if self._bytes_per_block else _MAX_BLOCKS
        return min(self._work_items, most)

    @property
    def scratch_bytes(self) -> int:
        return self._scratch.size + self.block_count * self._bytes_per_block

    @contextmanager
    def blocks(self, count: int, threads: int) -> Iterator[Index]:
        b = self.builder
        assert not self._work_items
        self._work_items, b.function.block_threads = count, threads
        self.thread = index_below(threads, b.special_register(THREAD))
        if count == 1:
            yield ZERO
            return
        # There may be fewer blocks than work items, so each block strides through the items.
        type = I32 if count <= _MAX_BLOCKS else I64
        item = b.variable(b.special_register(BLOCK).to(type))
        with b.forever():
            current = item.get()
            yield index_below(count, current)
            if self.block_count == count:
                # LLVM then sees no loop, and does not spend registers on values that it would hoist out of one.
                b.leave_if(b.constant(BOOL, 1))
                return
            item.set(current + b.special_register(BLOCKS).to(type))
            b.leave_if(item.get() >= count)
            if b.function.shared_bytes or self._bytes_per_block:
                self.barrier()  # The next item reuses the block's memory, which slower threads may still be reading.

    def shared(self, size: int) -> Value:
        """Return `size` bytes of on-chip shared memory while there is room, and of global memory after that."""
        function = self.builder.function
        if function.shared_bytes + size > SHARED_BYTES:
            return self.block_scratch(size)
        start, function.shared_bytes = function.shared_bytes, function.shared_bytes + aligned(size)
        return self.builder.offset(self.builder.shared_memory(), start)

    def block_scratch(self, size: int) -> Value:
        """Return `size` bytes of global memory that are private to this block.

        Each call reserves an array with a piece for every block, after the arrays of earlier calls.
        """
        b, before = self.builder, self._bytes_per_block
        self._bytes_per_block += aligned(size)
        offset = b.special_register(BLOCKS).to(I64) * before + b.special_register(BLOCK).to(I64) * aligned(size)
        return b.offset(self._pointer, offset + self._scratch.size)

    def barrier(self) -> None:
        self.builder.barrier()

    def exchange(self, values: Sequence[Value], source: Value, distance: int) -> list[Value]:
        b = self.builder
        if distance < WARP:
            return [b.warp_shuffle(value, source & (WARP - 1)) for value in values]
        sent = [piece for value in values for piece in _in_accesses(value.to(U8) if value.type is BOOL else value)]
        boxes = [self._mailbox(number, value.type.size * value.lanes) for number, value in enumerate(sent)]
        for box, value in zip(boxes, sent):
            b.store(b.offset(box, b.special_register(THREAD) * value.lanes, value.type), value)
        self.barrier()
        received = [
            b.load(b.offset(box, source * value.lanes, value.type), value.type, value.lanes)
            for box, value in zip(boxes, sent)
        ]
        self.barrier()
        scalars = (scalar for piece in received for scalar in split(piece))
        return [join([next(scalars) for _ in range(mine.lanes)]).to(mine.type) for mine in values]

    def _mailbox(self, number: int, size: int) -> Value:
        """Return shared memory with `size` bytes for each thread, for the value numbered `number` in an exchange.

        Every exchange ends with a barrier, so later exchanges reuse the same memory.
        """
        b = self.builder
        if (number, size) not in self._mailboxes:
            with b.placed_in(b.function.body):
                self._mailboxes[number, size] = self.shared(size * b.function.block_threads)
        return self._mailboxes[number, size]


def _in_accesses(vector: Value) -> list[Value]:
    """Cut a vector into pieces that each take one access. Side by side, they would conflict in the banks."""
    scalars, width = split(vector), VECTOR_BYTES // vector.type.size
    return [join(scalars[start : start + width]) for start in range(0, len(scalars), width)]


class _ThreadScratch(Scratch):
    """Hands out global memory that is private to one thread, which nested computations use as their scratch."""

    def __init__(self, grid: LaunchGrid, pointer: Value) -> None:
        super().__init__(pointer)
        self._grid = grid

    def take(self, size: int) -> Value:
        b, stride = self._grid.builder, aligned(size)
        of_block = self._grid.block_scratch(stride * b.function.block_threads)
        return b.offset(of_block, b.special_register(THREAD).to(I64) * stride)
