"""Walks a launch plan. The host decides loops and branches; a straight run of launches replays as a recording."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
from cachetools import LRUCache

from hlokiln.format.dtypes import DTYPES
from hlokiln.format.launch_plan import ConditionalStep, LaunchPlan, LaunchStep, Slice, Step, WhileStep
from hlokiln.runtime.gpu.device import BoundLaunch, Device

_MOST_RECORDINGS = 8  # Of one run.


class Walker:
    def __init__(self, plan: LaunchPlan, device: Device) -> None:
        self._kernels, self._device = plan.kernels, device
        self.run = self._sequence(plan.steps)
        """Takes the address of each allocation."""

    def _sequence(self, steps: list[Step]) -> Callable[[Sequence[int]], None]:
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

    def _straight_run(self, launches: list[LaunchStep]) -> Callable[[Sequence[int]], None]:
        """A recording holds addresses, and is slow to make. So one is made when the same ones come a second time."""
        used = sorted({buffer.allocation for launch in launches for buffer in launch.buffers})
        seen: LRUCache[tuple[int, ...], Callable[[], None] | None] = LRUCache(_MOST_RECORDINGS)

        def calls(addresses: Sequence[int]) -> list[BoundLaunch]:
            return [
                BoundLaunch(
                    self._kernels[kernel], [(addresses[n] + offset, size) for n, offset, size in buffers], argument
                )
                for kernel, buffers, argument in launches
            ]

        def run(addresses: Sequence[int]) -> None:
            key = tuple(addresses[number] for number in used)
            if key in seen:
                replay = seen[key] = seen[key] or self._device.record(calls(addresses))
                replay()
            else:
                seen[key] = None
                self._device.launch(calls(addresses))

        return run

    def _loop(self, step: WhileStep) -> Callable[[Sequence[int]], None]:
        first_test, turn = self._sequence(step.condition), self._sequence(step.body + step.condition)

        def run(addresses: Sequence[int]) -> None:
            first_test(addresses)
            while self._scalar(addresses, step.predicate, "pred"):
                turn(addresses)

        return run

    def _branch(self, step: ConditionalStep) -> Callable[[Sequence[int]], None]:
        branches = [self._sequence(branch) for branch in step.branches]

        def run(addresses: Sequence[int]) -> None:
            selector = self._scalar(addresses, step.selector, step.dtype)
            chosen = int(not selector) if step.dtype == "pred" else selector
            branches[chosen if 0 <= chosen < len(branches) else -1](addresses)

        return run

    def _scalar(self, addresses: Sequence[int], where: Slice, dtype: str) -> int:
        value = np.zeros((), DTYPES[dtype])
        self._device.copy(value.ctypes.data, addresses[where.allocation] + where.offset, value.nbytes)
        return int(value)
