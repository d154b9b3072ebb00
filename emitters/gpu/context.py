"""What a GPU schedule is given, and the phases that it divides a kernel into."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from emitters.gpu.grid import Grid
from emitters.kernel.context import KernelContext
from emitters.kernel.ir.builder import Value


@dataclass(frozen=True)
class GpuContext(KernelContext):
    """A kernel's context, with the threads that it runs on."""

    grid: Grid
    argument: Value
    """The current phase's `argument`, as a value at run time."""


class Phase(NamedTuple):
    """One launch of a kernel.

    Most kernels have a single phase. Blocks cannot wait for each other within a launch, so a kernel that needs them to,
    as a long sort does, has several. Phases with the same `emit` share their code and differ only in `argument`.
    """

    emit: Callable[[GpuContext], None]
    argument: int = 0
