"""Works out which steps of a plan feed which, by following the last writer of each buffer through the plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from hlokiln.format.outline import KernelOutline, Outline, Place, StepOutline


@dataclass(eq=False)
class TracedStep:
    """A step that reads and writes buffers, with the sources of its inputs and the results that it gives."""

    name: str
    kernel: KernelOutline | None
    """None if the step is not a launch."""
    sources: set[TracedStep]
    """The steps whose values it reads. Inside a loop, these are the sources on the first iteration."""
    parameters: list[int]
    """The numbers of the module's parameters that it reads."""
    results: list[int] = field(default_factory=list)
    """The numbers of the module's results that it is the last to write."""


@dataclass(eq=False)
class TracedBody:
    """A loop's condition, a loop's body, or a branch of a conditional."""

    title: str
    steps: Trace


Trace: TypeAlias = list[TracedStep | TracedBody]
_Writers: TypeAlias = dict[Place, set[TracedStep]]
"""For each buffer, the steps that may have been the last to write it. After a conditional there can be several."""


def trace(outline: Outline) -> Trace:
    """Return the outline's steps in order, each linked to the steps whose values it reads."""
    writers: _Writers = {}
    traced = _trace_steps(outline.steps, outline.kernels, writers)
    # A result's buffer may hold other values first, so only its last writers give the result.
    for place, steps in writers.items():
        if place.space == "result":
            for step in steps:
                step.results.append(place.number)
    return traced


def _trace_steps(steps: Sequence[StepOutline], kernels: Mapping[str, KernelOutline], writers: _Writers) -> Trace:
    """Trace the steps, and update `writers` to the state after them."""
    traced: Trace = []
    for step in steps:
        if step.kind == "while":
            for title, body in zip(["while", "do"], step.bodies):
                traced.append(TracedBody(title, _trace_steps(body, kernels, writers)))
        elif step.kind == "conditional":
            traced += _trace_branches(step.bodies, kernels, writers)
        elif step.kind == "launch":
            traced.append(_trace_step(step, step.callee, kernels[step.callee], writers))
        else:  # A later release wrote this kind of step. Its fields mean what they mean for the known kinds.
            traced.append(_trace_step(step, f"{step.kind} {step.callee}".strip(), None, writers))
            traced += [TracedBody(step.kind, _trace_steps(body, kernels, writers)) for body in step.bodies]
    return traced


def _trace_branches(
    branches: Sequence[Sequence[StepOutline]], kernels: Mapping[str, KernelOutline], writers: _Writers
) -> Trace:
    """Trace each branch from the state before the conditional, and merge the states that the branches end in."""
    before = dict(writers)
    writers.clear()
    traced: Trace = []
    for number, branch in enumerate(branches):
        after = dict(before)
        traced.append(TracedBody(f"branch {number}", _trace_steps(branch, kernels, after)))
        writers |= {place: steps | writers.get(place, set()) for place, steps in after.items()}
    return traced


def _trace_step(step: StepOutline, name: str, kernel: KernelOutline | None, writers: _Writers) -> TracedStep:
    read = [*step.reads, *step.writes] if kernel and kernel.in_place else step.reads
    sources = {source for place in read for source in writers.get(place, ())}
    parameters = {place.number for place in read if place.space == "parameter" and place not in writers}
    traced = TracedStep(name, kernel, sources, sorted(parameters))
    writers |= {place: {traced} for place in step.writes}
    return traced
