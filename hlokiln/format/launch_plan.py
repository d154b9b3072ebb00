"""The launch plan of a GPU artifact: which kernels the host launches, on which memory, and in what order.

docs/gpu.md describes the encoding, which is a part of the artifact's format.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import orjson

ARENA, CONSTANTS, FIRST_ARRAY = range(3)
"""A call's allocations are numbered: first the arena and the constants, then each parameter, then each result."""


class Slice(NamedTuple):
    """A range of bytes within one of a call's allocations."""

    allocation: int
    offset: int
    size: int


class EntryPoint(NamedTuple):
    """A kernel's name in the PTX, with the number of blocks and of threads in a block that it is launched with."""

    name: str
    blocks: int
    threads: int


class LaunchStep(NamedTuple):
    """One launch of a kernel."""

    kernel: int
    """An index into the plan's `kernels`."""
    buffers: list[Slice]
    argument: int
    """An integer that the kernel takes after its buffers, so that launches which differ a little can share code."""


class Counter(NamedTuple):
    """An integer that each turn of a loop raises by `step`. The loop runs while it is below `limit`."""

    dtype: str
    start: Slice
    step: int
    limit: Slice | int
    """This and `start` are read once, before the first turn."""


class WhileStep(NamedTuple):
    """A loop. The host runs `condition`, reads `predicate` back, and if that is true runs `body` and starts again."""

    condition: list[Step]
    predicate: Slice
    body: list[Step]
    trip_count: int | Counter | None = None
    """The number of turns, or the counter that it follows from. With either, the host need run only `body`."""


class ConditionalStep(NamedTuple):
    """A choice. The host reads `selector` back, and runs the branch that it picks."""

    selector: Slice
    dtype: str
    """The selector's type. A true `pred` picks the first branch, and an integer that is out of range picks the last."""
    branches: list[list[Step]]


Step: TypeAlias = LaunchStep | WhileStep | ConditionalStep


class LaunchPlan(NamedTuple):
    """The distinct kernels of an artifact, and the steps that launch them."""

    kernels: list[EntryPoint]
    steps: list[Step]


_TAGS: dict[type, list[str]] = {LaunchStep: ["launch"], WhileStep: ["while"], ConditionalStep: ["conditional"]}


def encode(plan: LaunchPlan) -> bytes:
    """Return the plan as JSON, in which each record is an array and a step's array starts with its tag.

    The loops' counts go in the manifest instead, so an earlier release can still run the plan by its predicates.
    """
    return orjson.dumps(plan, default=lambda record: [*_TAGS.get(type(record), []), *record[:3]])


def trip_counts(steps: list[Step]) -> Iterator[Any]:
    """Yield the count of each loop as JSON's values, in the order in which the loops end in the encoded plan."""
    for step in steps:
        if isinstance(step, WhileStep):
            yield from trip_counts(step.condition + step.body)
            yield orjson.loads(orjson.dumps(step.trip_count, default=list))
        elif isinstance(step, ConditionalStep):
            for branch in step.branches:
                yield from trip_counts(branch)


def decode(data: bytes | memoryview, trip_counts: Iterable[Any] = ()) -> LaunchPlan:
    kernels, steps = orjson.loads(data)
    return LaunchPlan([EntryPoint(*kernel) for kernel in kernels], _steps(steps, iter(trip_counts)))


def _steps(encoded: list[Any], counts: Iterator[Any]) -> list[Step]:
    return [_step(counts, *step) for step in encoded]


def _step(counts: Iterator[Any], tag: str, first: Any, second: Any, third: Any) -> Step:
    if tag == "launch":
        return LaunchStep(first, [Slice(*buffer) for buffer in second], third)
    if tag == "while":
        return WhileStep(_steps(first, counts), Slice(*second), _steps(third, counts), _count(next(counts, None)))
    return ConditionalStep(Slice(*first), second, [_steps(branch, counts) for branch in third])


def _count(encoded: list[Any] | int | None) -> int | Counter | None:
    if not isinstance(encoded, list):
        return encoded
    dtype, start, step, limit = encoded
    return Counter(dtype, Slice(*start), step, limit if isinstance(limit, int) else Slice(*limit))
