"""Chooses the launches that are emitted in line in the entry function, rather than as kernels of their own."""

import itertools
from collections.abc import Iterator

from emitters.cpu.schedules import estimate_cycles
from emitters.machine import Machine
from emitters.planning.plan import Conditional, Launch, Step, While, launches

_MAX_IN_LINE_CYCLES = 400
"""A kernel in a loop that takes at most this many cycles is emitted in line, since a launch would cost too much."""
_MAX_IN_LINE_LAUNCHES = 128
"""The most launches that are emitted in line, which bounds the time that LLVM spends on the entry function."""


def launches_in_line(steps: list[Step], machine: Machine) -> set[int]:
    """Return the `id` of each launch to emit in line."""
    small = (step for step in _launches_in_loops(steps) if estimate_cycles(step.kernel, machine) <= _MAX_IN_LINE_CYCLES)
    return {id(step) for step in itertools.islice(small, _MAX_IN_LINE_LAUNCHES)}


def _launches_in_loops(steps: list[Step]) -> Iterator[Launch]:
    """Yield the launches that are inside a `while`, at any depth."""
    for step in steps:
        if isinstance(step, While):
            yield from launches([step])
        elif isinstance(step, Conditional):
            yield from _launches_in_loops([inner for branch in step.branches for inner in branch])
