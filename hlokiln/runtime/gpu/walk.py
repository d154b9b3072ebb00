"""Runs a launch plan on a device.

The plan is turned once into nested Python functions. Each run of consecutive launches is recorded, as a CUDA graph on a
real GPU, and then replayed. A counted loop has several turns in a recording, and the host does not wait between them.
The host decides any other loop, and each branch, by reading a scalar back from the device.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
from cachetools import LRUCache

from hlokiln.format.dtypes import DTYPES
from hlokiln.format.launch_plan import ConditionalStep, Counter, LaunchPlan, LaunchStep, Slice, Step, WhileStep
from hlokiln.runtime.gpu.device import BoundLaunch, Device

_MOST_RECORDINGS = 8  # The most recordings that are kept for one run of launches.
_UNROLLED_LAUNCHES = 128  # A counted loop's recording holds as many turns as make about this many launches.

_Action: TypeAlias = Callable[[Sequence[int]], None]


class Walker:
    """A launch plan that is ready to run on one device."""

    def __init__(self, plan: LaunchPlan, device: Device) -> None:
        self._kernels, self._device = plan.kernels, device
        self.run = self._sequence(list(_unrolled(plan.steps)))
        """Runs the whole plan, given the address of each allocation."""

    def _sequence(self, steps: list[Step]) -> _Action:
        actions = []
        for _, group in itertools.groupby(steps, type):
            alike = list(group)
            if launches := [step for step in alike if isinstance(step, LaunchStep)]:
                actions.append(self._straight_run(launches))
            actions += [self._loop(step) for step in alike if isinstance(step, WhileStep)]
            actions += [self._branch(step) for step in alike if isinstance(step, ConditionalStep)]

        def run(addresses: Sequence[int]) -> None:
            for action in actions:
                action(addresses)

        return run

    def _straight_run(self, launches: list[LaunchStep]) -> _Action:
        """Return the action for consecutive launches.

        A recording is slow to make and holds fixed addresses, so one is made only when the same addresses recur.
        """
        used = sorted({buffer.allocation for launch in launches for buffer in launch.buffers})
        seen: LRUCache[tuple[int, ...], Callable[[], None] | None] = LRUCache(_MOST_RECORDINGS)

        def bound(addresses: Sequence[int]) -> list[BoundLaunch]:
            return [
                BoundLaunch(
                    self._kernels[kernel], [(addresses[n] + offset, size) for n, offset, size in buffers], argument
                )
                for kernel, buffers, argument in launches
            ]

        def run(addresses: Sequence[int]) -> None:
            key = tuple(addresses[number] for number in used)
            if key in seen:
                replay = seen[key] = seen[key] or self._device.record(bound(addresses))
                replay()
            else:
                seen[key] = None
                self._device.launch(bound(addresses))

        return run

    def _loop(self, step: WhileStep) -> _Action:
        if isinstance(step.trip_count, int):
            return _repeated(self._sequence(step.body), step.trip_count)
        # The body and the next test of the condition form one sequence, so that they can share a recording.
        first_test, iteration = self._sequence(step.condition), self._sequence(step.body + step.condition)

        def run(addresses: Sequence[int]) -> None:
            first_test(addresses)
            while self._scalar(addresses, step.predicate, "pred"):
                iteration(addresses)

        return self._loop_by_counter(step.body, step.trip_count, run) if step.trip_count else run

    def _loop_by_counter(self, body: list[Step], counter: Counter, by_predicate: _Action) -> _Action:
        """Return the action for a loop whose count is known once it starts, unless its counter would wrap around."""
        turns, (dtype, start, step, limit) = _turns_together(body), counter
        together, singly = self._sequence(body * turns), self._sequence(body)

        def run(addresses: Sequence[int]) -> None:
            end = limit if isinstance(limit, int) else self._scalar(addresses, limit, dtype)
            if end - 1 + step > (1 << int(dtype[1:]) - dtype.startswith("s")) - 1:  # The counter would wrap around.
                by_predicate(addresses)
                return
            count = max(-((self._scalar(addresses, start, dtype) - end) // step), 0)
            _repeated(together, count // turns)(addresses)
            _repeated(singly, count % turns)(addresses)

        return run

    def _branch(self, step: ConditionalStep) -> _Action:
        branches = [self._sequence(branch) for branch in step.branches]

        def run(addresses: Sequence[int]) -> None:
            selector = self._scalar(addresses, step.selector, step.dtype)
            chosen = int(not selector) if step.dtype == "pred" else selector
            branches[chosen if 0 <= chosen < len(branches) else -1](addresses)

        return run

    def _scalar(self, addresses: Sequence[int], where: Slice, dtype: str) -> int:
        """Read one integer or predicate back from the device."""
        value = np.zeros((), DTYPES[dtype])
        self._device.copy(value.ctypes.data, addresses[where.allocation] + where.offset, value.nbytes)
        return int(value)


def _repeated(action: _Action, count: int) -> _Action:
    def run(addresses: Sequence[int]) -> None:
        for _ in range(count):
            action(addresses)

    return run


def _turns_together(body: list[Step]) -> int:
    """Return how many turns of a counted loop to record together."""
    is_straight = all(isinstance(step, LaunchStep) for step in body)
    return max(_UNROLLED_LAUNCHES // len(body), 1) if body and is_straight else 1


def _unrolled(steps: list[Step]) -> Iterator[Step]:
    """Yield `steps` with several turns in each counted loop's body. The turns that are left over follow the loop."""
    for step in steps:
        if isinstance(step, LaunchStep):
            yield step
        elif isinstance(step, ConditionalStep):
            yield step._replace(branches=[list(_unrolled(branch)) for branch in step.branches])
        else:
            body = list(_unrolled(step.body))
            if not isinstance(step.trip_count, int) or (turns := _turns_together(body)) == 1:
                yield step._replace(condition=list(_unrolled(step.condition)), body=body)
            else:
                replays, rest = divmod(step.trip_count, turns)
                if replays > 1:
                    yield step._replace(body=body * turns, trip_count=replays)
                yield from body * (rest if replays > 1 else step.trip_count)
