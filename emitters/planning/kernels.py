"""Kernels, which are what fusion produces and what a schedule turns into loops."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from emitters.hlo.equality import graph_summary
from emitters.hlo.module import Instruction, post_order
from emitters.planning.values import SOLITARY, producer, targets


class FusionRefusal(NamedTuple):
    """Why an operation is not in the same kernel as one that it reads. Each reason completes "because ..."."""

    producer: Instruction
    user: Instruction
    why_stored: str
    """Why the producer is not inlined."""
    why_apart: str
    """Why the user does not join the producer's kernel."""


@dataclass(eq=False)
class Stage:
    """One loop nest of a kernel. Its members are roots, which read each other only at the point being computed."""

    domain: tuple[int, ...]
    """The extent of each of its loops."""
    reduced: tuple[int, ...] = ()
    """The axes of the domain that its reductions run along."""
    members: list[Instruction] = field(default_factory=list)
    cost: int = 0
    """Roughly how many machine operations it takes at each point."""

    @property
    def size(self) -> int:
        return math.prod(self.domain)


@dataclass(eq=False)
class Kernel:
    """An outer loop over rows, with ordered stages inside it and any number of outputs."""

    stages: list[Stage]
    rows: int = 0
    """How many rows the stages divide into, if there are several. A stage reads only its own row of the others."""
    values: dict[Instruction, list[Instruction]] = field(default_factory=dict)
    """The arrays that each member gives: the member itself, or a `get-tuple-element` for each of its results."""
    inputs: list[Instruction] = field(default_factory=list)
    outputs: list[Instruction] = field(default_factory=list)
    row_values: list[Instruction] = field(default_factory=list)
    """The values that only later stages read. One row of each is kept at a time, in scratch."""
    pointwise: dict[Instruction, Stage | None] = field(default_factory=dict)
    """For each input, the last stage that reads it; or None if any stage reads it away from its own point."""
    refusals: list[FusionRefusal] = field(default_factory=list)
    """Why each operation that the kernel reads from is not part of it."""
    _key: Hashable = field(default=None, init=False, repr=False)

    @property
    def hero(self) -> Instruction:
        """The member that decides the schedule."""
        return self.stages[0].members[0]

    @property
    def is_barrier(self) -> bool:
        """Whether this stands for an `opt-barrier`, which orders the other kernels and is never launched."""
        return self.hero.opcode == "opt-barrier"

    @property
    def targets(self) -> tuple[Instruction, ...]:
        return targets(self.hero)

    def may_overwrite(self, input: Instruction, output: Instruction) -> bool:
        """Return whether the two can share a buffer: each element of `input` is dead when `output` overwrites it."""
        stage = None if self.hero.opcode in SOLITARY else self.pointwise.get(input)
        if stage is None or (input.array.size, input.array.nbytes) != (output.array.size, output.array.nbytes):
            return False
        return any(
            producer(output) in later.members
            for later in self.stages[self.stages.index(stage) :]
            if later.size == stage.size
        )

    def given(self) -> list[Instruction]:
        """Return the values that the kernel does not compute: its inputs, and the targets that it only updates.

        A target that the updates read too is an input, or else a view of one, which the kernel computes like any other.
        """
        if not (updated := self.targets):
            return self.inputs
        inputs = set(self.inputs)
        read = post_order(self.hero.operands[len(updated) :], lambda node: () if node in inputs else node.operands)
        return list(dict.fromkeys([*self.inputs, *(target for target in updated if target not in read)]))

    def body(self) -> list[Instruction]:
        """Return every instruction that the kernel computes, with operands before their users."""
        given = set(self.given())
        wanted = [value for values in self.values.values() for value in values]
        return [
            node
            for node in post_order(wanted, lambda node: () if node in given else node.operands)
            if node not in given
        ]

    @property
    def key(self) -> Hashable:
        """A value that is equal for kernels that can share their code, whatever buffers they are given."""
        if self._key is None:
            self._key = frozenset([self._make_key()])  # Unlike a tuple, a frozenset remembers its hash.
        return self._key

    def _make_key(self) -> Hashable:
        given, body = self.given(), self.body()
        numbers = {node: number for number, node in enumerate(body)}
        stages = [(stage.domain, *map(numbers.get, stage.members)) for stage in self.stages]
        kept = [tuple(map(numbers.get, values)) for values in (self.outputs, self.row_values)]
        return graph_summary(given, body), self.rows if stages[1:] else 0, *stages, *kept
