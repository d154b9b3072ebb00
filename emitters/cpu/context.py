"""What a schedule is given, and the parallel loop emitter that it starts with."""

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
"""To share out evenly among 64 threads."""


class Share(NamedTuple):
    """The tasks [begin, end) that one call of a kernel computes. The pool chooses them at run time."""

    begin: Value
    end: Value


@dataclass(frozen=True)
class Context(KernelContext):
    share: Share | None
    """None where the whole kernel runs on the calling thread."""
    unrolls: bool
    """Whether tiny loops become straight scalar code, which lets a loop's small state stay in registers."""

    def serial(self) -> Self:
        """For the loops inside one task."""
        return replace(self, share=None)

    def lanes_of(self, element_size: int) -> int:
        return self.builder.machine.vector_bytes // element_size


@contextmanager
def parallel_loop(context: Context, dims: Sequence[int]) -> Iterator[Indices]:
    """A loop nest over `dims`, major to minor, whose outermost `task_rank` loops take their bounds at run time."""
    b, rank = context.builder, task_rank(dims) if context.share else 0
    with counted_loop(b, math.prod(dims[:rank]), *context.share or ()) as task, loop_nest(b, dims[rank:]) as inner:
        yield (*delinearize(task, dims[:rank]), *inner)


def task_rank(dims: Sequence[int]) -> int:
    return next((rank for rank in range(len(dims)) if math.prod(dims[:rank]) >= ENOUGH_TASKS), len(dims))


def task_count(dims: Sequence[int]) -> int:
    """How many tasks `parallel_loop` makes of `dims`."""
    return math.prod(dims[: task_rank(dims)])
