"""What a schedule is given, and the launches that it makes of a kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from emitters.gpu.grid import Grid
from emitters.kernel.context import KernelContext
from emitters.kernel.ir.builder import Value


@dataclass(frozen=True)
class Context(KernelContext):
    grid: Grid
    argument: Value
    """The number that tells one launch of a pass from another."""


class Pass(NamedTuple):
    """One launch. Most kernels take one; passes with the same `emit` share their code."""

    emit: Callable[[Context], None]
    argument: int = 0
