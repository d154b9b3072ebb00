"""The kernel IR as data: functions made of nested regions, each holding a list of typed operations with lanes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from emitters.kernel.ir.types import Type


class Region:
    """A straight run of values: a function's body, a loop's body, or one arm of a branch."""

    __slots__ = ("depth", "floor", "is_open", "values")

    def __init__(self, parent: Region | None, is_conditional: bool = False) -> None:
        self.values: list[Operation] = []
        self.is_open = True
        self.depth: int = parent.depth + 1 if parent else 0
        # Hoisting stops here: code under a condition is often there because it is slow.
        self.floor: Region = parent.floor if parent and not is_conditional else self


class Operation:
    """One operation and its result, or a statement if its type is void. `op` is LLVM's opcode wherever LLVM has one."""

    __slots__ = ("args", "data", "lanes", "op", "region", "type")

    op: str
    type: Type
    lanes: int
    args: tuple[Self, ...]
    data: Any
    """Whatever else the operation needs: a constant's number, a callee's name, a loop's body and so on."""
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
    otherwise: Region | None = None


@dataclass(eq=False, slots=True)
class Function:
    name: str
    result: Type
    body: Region
    parameters: Sequence[Operation] = ()
    exported: bool = False
    block_threads: int = 0
    """For a GPU kernel, the threads in each of its blocks. Zero for every other function."""
    shared_bytes: int = 0
