"""The plan that a back end turns into code: kernels to launch on buffers, inside loops and branches."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from emitters.hlo.shapes import ElementType
from emitters.planning.kernels import Kernel


class Space(enum.Enum):
    PARAMETER = enum.auto()
    RESULT = enum.auto()
    CONSTANTS = enum.auto()
    ARENA = enum.auto()


@dataclass(eq=False)
class Buffer:
    size: int
    space: Space = Space.ARENA
    place: int = 0
    """The number of a parameter or a result; otherwise the offset in the space."""
    merged_into: Buffer | None = None
    first_use: int = -1
    last_use: int = -1

    @property
    def home(self) -> Buffer:
        buffer = self
        while buffer.merged_into:
            buffer = buffer.merged_into
        return buffer


@dataclass
class Launch:
    kernel: Kernel
    buffers: list[Buffer]
    """For the kernel's inputs, then for its outputs."""


@dataclass
class While:
    condition: list[Step]
    predicate: Buffer
    body: list[Step]


@dataclass
class Conditional:
    selector: Buffer
    element: ElementType
    """With `pred`, true picks the first branch. An integer that is out of range picks the last."""
    branches: list[list[Step]]


Step: TypeAlias = Launch | While | Conditional


@dataclass
class Plan:
    steps: list[Step]
    constants: bytes
    arena_size: int


def launches(steps: list[Step]) -> Iterator[Launch]:
    for step in steps:
        if isinstance(step, Launch):
            yield step
        else:
            for inner in [step.condition, step.body] if isinstance(step, While) else step.branches:
                yield from launches(inner)
