"""What fusion produces. A kernel is an outer loop over rows, ordered inner stages, and several outputs."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

from emitters.hlo.equality import graph_summary
from emitters.hlo.module import Instruction, post_order
from emitters.planning.roots import SOLITARY, producer, targets


@dataclass(eq=False)
class Stage:
    """One loop nest. Its members are computed side by side, and read each other only at the same point."""

    domain: tuple[int, ...]
    reduced: tuple[int, ...] = ()
    """The axes of the domain that its reductions run along."""
    members: list[Instruction] = field(default_factory=list)
    cost: int = 0
    """Machine operations for each point, roughly."""

    @property
    def size(self) -> int:
        return math.prod(self.domain)


@dataclass(eq=False)
class Kernel:
    stages: list[Stage]
    rows: int = 0
    """With several stages: into how many rows they all divide, such that each reads only its own row of the others."""
    values: dict[Instruction, list[Instruction]] = field(default_factory=dict)
    """The arrays that each member gives: itself, or one `get-tuple-element` for each of its results."""
    inputs: list[Instruction] = field(default_factory=list)
    outputs: list[Instruction] = field(default_factory=list)
    row_values: list[Instruction] = field(default_factory=list)
    """Values that only later stages read, so that one row of them is kept at a time."""
    pointwise: dict[Instruction, Stage | None] = field(default_factory=dict)
    """For each input, the last stage that reads it, if every stage reads it only at the point that it computes."""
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
        """Whether each element of `input` has been read for the last time when that of `output` is written."""
        stage = None if self.hero.opcode in SOLITARY else self.pointwise.get(input)
        if stage is None or (input.array.size, input.array.nbytes) != (output.array.size, output.array.nbytes):
            return False
        return any(
            producer(output) in later.members
            for later in self.stages[self.stages.index(stage) :]
            if later.size == stage.size
        )

    def body(self) -> list[Instruction]:
        """Everything that the kernel computes, with operands before their users."""
        given = {*self.inputs, *self.targets}
        wanted = [value for values in self.values.values() for value in values]
        return [
            node
            for node in post_order(wanted, lambda node: () if node in given else node.operands)
            if node not in given
        ]

    @property
    def key(self) -> Hashable:
        """Equal for kernels that can share their code."""
        if self._key is None:
            self._key = self._make_key()
        return self._key

    def _make_key(self) -> Hashable:
        given, body = [*self.inputs, *self.targets], self.body()
        numbers = {node: number for number, node in enumerate(body)}
        stages = [(stage.domain, *map(numbers.get, stage.members)) for stage in self.stages]
        kept = [tuple(map(numbers.get, values)) for values in (self.outputs, self.row_values)]
        return graph_summary(given, body), self.rows if stages[1:] else 0, *stages, *kept
