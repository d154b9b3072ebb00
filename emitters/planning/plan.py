"""The plan that a back end turns into code: kernels to launch on buffers, inside loops and branches."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from emitters.hlo.module import Computation
from emitters.hlo.shapes import ElementType
from emitters.planning.kernels import Kernel
from hlokiln.format.imports import Import


class Space(enum.Enum):
    """The kinds of memory that a buffer can be in."""

    PARAMETER = enum.auto()
    RESULT = enum.auto()
    CONSTANTS = enum.auto()
    ARENA = enum.auto()


@dataclass(eq=False)
class Buffer:
    """The memory of one array, or of a series of arrays that overwrite each other in place."""

    size: int
    space: Space = Space.ARENA
    place: int = 0
    """The number of a parameter or a result. In the constants or the arena, the offset in bytes."""
    merged_into: Buffer | None = None
    """The buffer whose memory this one uses instead of its own."""
    first_use: int = -1
    """The start of the buffer's live range, on a clock that ticks once for each step."""
    last_use: int = -1

    @property
    def home(self) -> Buffer:
        """The buffer whose `space` and `place` say where this one really is."""
        buffer = self
        while buffer.merged_into:
            buffer = buffer.merged_into
        return buffer


@dataclass
class Launch:
    """A step that runs a kernel."""

    kernel: Kernel
    buffers: list[Buffer]
    """The buffers of the kernel's inputs, and then those of its outputs."""


@dataclass
class While:
    """A step that runs `condition`, and then runs `body` and starts again if `predicate` has become true."""

    kernel: Kernel
    """The `while` instruction, with its inputs and outputs."""
    state: list[Buffer]
    condition: list[Step]
    predicate: Buffer
    body: list[Step]


@dataclass
class Conditional:
    """A step that runs one of its branches. Each branch reads the same `arguments` and writes the same `results`."""

    kernel: Kernel
    """The `conditional` instruction, with its inputs and outputs."""
    selector: Buffer
    arguments: list[Buffer]
    results: list[Buffer]
    branches: list[list[Step]]

    @property
    def element(self) -> ElementType:
        """The selector's type. True picks the first branch, and an integer that is out of range picks the last."""
        return self.kernel.inputs[0].array.element


@dataclass
class ExternalCall:
    """A step that calls one of the artifact's imports. A result that aliases an operand has that operand's buffer."""

    kernel: Kernel
    """The `external-call` instruction, with its inputs and outputs."""
    operands: list[Buffer]
    results: list[Buffer]

    @property
    def callee(self) -> Import:
        callee: Import = self.kernel.hero.attributes["callee"]
        return callee

    @property
    def passed(self) -> list[Buffer]:
        """The buffers that the callee is given. The last operand and result of an effect only order it among others."""
        end = -1 if self.callee.has_side_effect else None
        return self.operands[:end] + self.results[:end]


Step: TypeAlias = Launch | While | Conditional | ExternalCall


@dataclass
class Plan:
    """How to run the computation `entry`, whose parameters arrive in `arguments` and whose results go to `results`."""

    entry: Computation
    arguments: list[Buffer]
    results: list[Buffer]
    steps: list[Step]
    constants: bytes
    arena_size: int


def walk(steps: list[Step]) -> Iterator[Step]:
    """Yield every step, at any depth. A loop or a conditional comes before the steps inside it."""
    for step in steps:
        yield step
        if isinstance(step, While):
            yield from walk(step.condition + step.body)
        elif isinstance(step, Conditional):
            for branch in step.branches:
                yield from walk(branch)


def launches(steps: list[Step]) -> Iterator[Launch]:
    return (step for step in walk(steps) if isinstance(step, Launch))
