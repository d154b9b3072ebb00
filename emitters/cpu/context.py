"""What a CPU schedule is given, and the loop that divides a kernel's work into tasks for the thread pool.

A task is one iteration of a kernel's outermost loops, and the smallest piece of work that a thread can claim. Every
schedule returns its number of tasks, which depends on the shapes alone and never on the number of threads.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from emitters.indexing.algebra import Indices, delinearize
from emitters.kernel.context import KernelContext
from emitters.kernel.ir.builder import Value
from emitters.kernel.loops import counted_loop, loop_nest

ENOUGH_TASKS = 256
"""The number of tasks that a schedule aims for, which is enough to balance the load on 64 threads."""


class TaskRange(NamedTuple):
    """The tasks [begin, end) that one call of a kernel computes. The pool chooses them at run time."""

    begin: Value
    end: Value


@dataclass(frozen=True)
class CpuContext(KernelContext):
    """A kernel's context, with the part of its work that this call is to do."""

    task_range: TaskRange | None
    """The tasks to compute, or None if the whole kernel runs on the calling thread."""
    unrolls_tiny_loops: bool
    """Whether tiny loops become straight scalar code, which lets a loop's small state stay in registers."""

    def serial(self) -> Self:
        """Return the context for loops inside one task, which must not be divided among threads again."""
        return replace(self, task_range=None)

    def lanes_of(self, element_size: int) -> int:
        """Return how many elements of `element_size` bytes fill one of the machine's vectors."""
        return self.builder.machine.vector_bytes // element_size


@contextmanager
def parallel_loop(context: CpuContext, dims: Sequence[int]) -> Iterator[Indices]:
    """Emit a loop nest over `dims`, major to minor, and yield its index.

    The leading dimensions are flattened into one loop over the context's range of tasks. The rest are ordinary loops
    inside each task. The caller reports `task_count(dims)` as its number of tasks.
    """
    b = context.builder
    rank = _task_rank(dims) if context.task_range else 0
    task_dims, inner_dims = dims[:rank], dims[rank:]
    with counted_loop(b, math.prod(task_dims), *context.task_range or ()) as task, loop_nest(b, inner_dims) as inner:
        yield (*delinearize(task, task_dims), *inner)


def _task_rank(dims: Sequence[int]) -> int:
    """Return how many leading dimensions it takes to make `ENOUGH_TASKS`, or all of them if they make fewer."""
    return next((rank for rank in range(len(dims)) if math.prod(dims[:rank]) >= ENOUGH_TASKS), len(dims))


def task_count(dims: Sequence[int]) -> int:
    """Return the number of tasks that `parallel_loop` divides `dims` into."""
    return math.prod(dims[: _task_rank(dims)])
