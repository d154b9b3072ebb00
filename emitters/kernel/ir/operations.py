"""The kernel IR as plain data, which `builder.py` makes and `llvm_text.py` prints.

Control flow is structured. A function's body is a region, a region is a list of operations, and a loop or a branch is
one operation that holds further regions. An operation may use the earlier values of its own region and of the regions
around it. Every value has a scalar type and a number of lanes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from emitters.kernel.ir.types import Type


class Region:
    """A list of operations that run in order: a function's body, a loop's body, a block, or one arm of a branch.

    `depth` counts the regions around it. It `is_open` until the builder leaves it, after which its values are out of
    scope.
    """

    __slots__ = ("depth", "floor", "is_open", "values")

    def __init__(self, parent: Region | None, is_conditional: bool = False) -> None:
        self.values: list[Operation] = []
        self.is_open = True
        self.depth: int = parent.depth + 1 if parent else 0
        # The outermost region that this region's values may be hoisted to. Nothing is hoisted out of a branch, because
        # code is often put under a condition to avoid its cost.
        self.floor: Region = parent.floor if parent and not is_conditional else self


class Operation:
    """One operation and its result, or a statement if its type is void. `op` is LLVM's opcode wherever LLVM has one."""

    __slots__ = ("args", "data", "lanes", "op", "region", "type")

    op: str
    type: Type
    lanes: int
    args: tuple[Self, ...]
    data: Any
    """The operation's static payload: a constant's number, a callee's name, a loop's body and so on."""
    region: Region

    def __repr__(self) -> str:
        return f"<{self.op} {self.type}x{self.lanes}>"


@dataclass(eq=False, slots=True)
class Loop:
    """The `data` of a "loop" statement, whose arguments are its start and end."""

    body: Region
    counter: Operation
    step: int
    unroll: bool
    vectorize: bool


@dataclass(eq=False, slots=True)
class Branch:
    """The `data` of a "when" statement, whose argument is its condition."""

    then: Region
    is_rare: bool
    """Whether the condition is seldom true, so that LLVM should place the `then` arm away from the hot path."""
    otherwise: Region | None = None


@dataclass(eq=False, slots=True)
class Function:
    """A function of a unit: a kernel, an entry point, a nested computation, a routine or a helper."""

    name: str
    result: Type
    body: Region
    parameters: Sequence[Operation] = ()
    exported: bool = False
    """Whether the function's symbol is visible outside its unit."""
    block_threads: int = 0
    """For a GPU kernel, the threads in each of its blocks. Zero for every other function."""
    shared_bytes: int = 0
    """For a GPU kernel, the shared memory that each of its blocks uses."""
