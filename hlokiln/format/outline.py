"""The outline of an artifact's plan: its kernels and steps as data, for tools that show what the compiler decided.

Nothing runs from the outline. An artifact holds it as compressed JSON, in the section `outline.zst`.

Every kind of step has the same fields, so a reader can follow the buffers through a kind that it does not know, and
a reader skips fields that it does not know. Adding a kind or a field therefore needs no new version.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

from hlokiln.errors import NewerArtifact

VERSION = 1


class Place(NamedTuple):
    """Where a buffer lies in memory."""

    space: str
    """One of "parameter", "result", "constants" and "arena"."""
    number: int
    """The number of the parameter or the result, or the offset in bytes into the constants or the arena."""


@dataclass(frozen=True)
class KernelOutline:
    """What a kernel computes."""

    hero: str
    """The opcode of the operation that decides the kernel's schedule."""
    stages: Sequence[Mapping[str, int]]
    """How often each operation occurs in each stage. A simple reducer is part of the name, as in "reduce add"."""
    shapes: Sequence[str]
    """The shape of each output, as HLO writes it."""
    in_place: bool
    """Whether the kernel updates what its outputs' buffers already hold."""
    line: int
    """The line of the listing `optimized-hlo` on which the kernel begins, counted from 1."""
    functions: Sequence[str] | None = None
    """The kernel's functions in the LLVM listing, of which the first has the kernel's name.

    A kernel has none if its code is in line in another function. Earlier releases do not record this.
    """


@dataclass(frozen=True)
class StepOutline:
    """One step of the plan.

    A "launch" runs the kernel `callee` on the inputs `reads` and the outputs `writes`. A "while" has two bodies, its
    condition and its loop body, and reads its predicate. A "conditional" has a body for each branch, and reads its
    selector. A "call" calls the import whose target is `callee`.
    """

    kind: str
    callee: str = ""
    reads: Sequence[Place] = ()
    writes: Sequence[Place] = ()
    bodies: Sequence[Sequence[StepOutline]] = ()


@dataclass(frozen=True)
class Outline:
    """An artifact's distinct kernels, by name, and the steps that launch them."""

    kernels: Mapping[str, KernelOutline]
    steps: Sequence[StepOutline]


def encode(outline: Outline) -> str:
    """Return the outline as JSON, in which a place is a pair and every other record is an object."""
    return orjson.dumps({"version": VERSION, **vars(outline)}, default=tuple).decode()


def decode(text: str) -> Outline:
    """Return the outline that `encode` wrote, or raise `NewerArtifact` if it has a later version."""
    document = orjson.loads(text)
    if document["version"] > VERSION:
        raise NewerArtifact(
            f"the artifact's outline has version {document['version']}; this release reads {VERSION}, "
            "so upgrade hlokiln"
        )
    kernels = {name: _decode_kernel(kernel) for name, kernel in document["kernels"].items()}
    return Outline(kernels, tuple(map(_decode_step, document["steps"])))


def _decode_kernel(kernel: Mapping[str, Any]) -> KernelOutline:
    hero, stages, shapes, in_place, line = (kernel[name] for name in ("hero", "stages", "shapes", "in_place", "line"))
    return KernelOutline(hero, stages, shapes, in_place, line, kernel.get("functions"))


def _decode_step(step: Mapping[str, Any]) -> StepOutline:
    reads, writes = (tuple(map(Place._make, step[side])) for side in ("reads", "writes"))
    bodies = tuple(tuple(map(_decode_step, body)) for body in step["bodies"])
    return StepOutline(step["kind"], step["callee"], reads, writes, bodies)
