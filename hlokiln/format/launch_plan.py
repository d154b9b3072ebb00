"""The launch plan of a GPU artifact. docs/gpu.md describes its encoding, which is part of the artifact's format."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import orjson

ARENA, CONSTANTS, FIRST_ARRAY = range(3)
"""The numbers of the allocations: these two, then the parameters, then the results."""


class Slice(NamedTuple):
    allocation: int
    offset: int
    size: int


class EntryPoint(NamedTuple):
    name: str
    blocks: int
    threads: int


class LaunchStep(NamedTuple):
    kernel: int
    buffers: list[Slice]
    argument: int


class WhileStep(NamedTuple):
    condition: list[Step]
    predicate: Slice
    body: list[Step]


class ConditionalStep(NamedTuple):
    selector: Slice
    dtype: str
    """With `pred`, true picks the first branch. An integer that is out of range picks the last."""
    branches: list[list[Step]]


Step: TypeAlias = LaunchStep | WhileStep | ConditionalStep


class LaunchPlan(NamedTuple):
    kernels: list[EntryPoint]
    steps: list[Step]


_TAGS: dict[type, list[str]] = {LaunchStep: ["launch"], WhileStep: ["while"], ConditionalStep: ["conditional"]}


def encode(plan: LaunchPlan) -> bytes:
    return orjson.dumps(plan, default=lambda record: [*_TAGS.get(type(record), []), *record])


def decode(data: bytes | memoryview) -> LaunchPlan:
    kernels, steps = orjson.loads(data)
    return LaunchPlan([EntryPoint(*kernel) for kernel in kernels], _steps(steps))


def _steps(encoded: list[Any]) -> list[Step]:
    return [_step(*step) for step in encoded]


def _step(tag: str, first: Any, second: Any, third: Any) -> Step:
    if tag == "launch":
        return LaunchStep(first, [Slice(*buffer) for buffer in second], third)
    if tag == "while":
        return WhileStep(_steps(first), Slice(*second), _steps(third))
    return ConditionalStep(Slice(*first), second, [_steps(branch) for branch in third])
