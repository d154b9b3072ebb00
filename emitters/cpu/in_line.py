"""Chooses the launches that are emitted in line in the entry function, rather than as kernels of their own.

In line, a launch costs nothing, and the small arrays that pass between such launches stay in registers. The price is
that equal kernels no longer share their code, so LLVM has more to do.
"""

from collections import Counter
from collections.abc import Iterator

from emitters.cpu.schedules import estimate_cycles
from emitters.machine import Machine
from emitters.planning.kernels import Kernel
from emitters.planning.plan import Conditional, Launch, Step, While, launches
from emitters.planning.values import IN_PLACE, SOLITARY

_MAX_CYCLES_IN_A_LOOP = 400
"""A kernel in a loop that takes at most this many cycles is emitted in line, since a launch would cost too much."""
_MAX_LOOP_NESTS = 160
"""The most kernels with loops of their own that are emitted in line, which bounds LLVM's time on the entry function."""
_MAX_STRAIGHT_POINTS = 4
"""A kernel over at most this many points is straight code, which is no longer in line than a function's prologue."""
_MAX_STRAIGHT_KERNELS = 4000
_MAX_REPEATED_COST = 8
"""Outside loops, a kernel of more machine operations than this keeps a function if several launches can share it."""


def launches_in_line(steps: list[Step], machine: Machine) -> set[int]:
    """Return the `id` of each launch to emit in line."""
    in_loops = [step for step in _in_loops(steps) if estimate_cycles(step.kernel, machine) <= _MAX_CYCLES_IN_A_LOOP]
    nests = [step for step in in_loops if not _is_straight(step.kernel)]
    outside = [step for step in steps if isinstance(step, Launch) and _is_straight(step.kernel)]
    copies = Counter(step.kernel.key for step in outside)
    straight = [step for step in in_loops if _is_straight(step.kernel)]
    straight += [step for step in outside if copies[step.kernel.key] == 1 or _cost(step.kernel) <= _MAX_REPEATED_COST]
    return set(map(id, nests[:_MAX_LOOP_NESTS] + straight[:_MAX_STRAIGHT_KERNELS]))


def _is_straight(kernel: Kernel) -> bool:
    if kernel.hero.opcode in IN_PLACE:
        is_slice = kernel.hero.opcode == "dynamic-update-slice"
        return kernel.hero.operands[1 if is_slice else -1].array.size <= _MAX_STRAIGHT_POINTS
    return kernel.hero.opcode not in SOLITARY and all(stage.size <= _MAX_STRAIGHT_POINTS for stage in kernel.stages)


def _cost(kernel: Kernel) -> int:
    return sum(stage.size * stage.cost for stage in kernel.stages)


def _in_loops(steps: list[Step]) -> Iterator[Launch]:
    """Yield the launches that are inside a `while`, at any depth."""
    for step in steps:
        if isinstance(step, While):
            yield from launches([step])
        elif isinstance(step, Conditional):
            yield from _in_loops([inner for branch in step.branches for inner in branch])
