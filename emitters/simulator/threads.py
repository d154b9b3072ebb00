"""The threads that execute an instruction together, and the state that the threads of a launch share."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from emitters.simulator.faults import Fault

Array: TypeAlias = NDArray[Any]

WARP = 32


class Grid(NamedTuple):
    """The dimensions of a launch."""

    blocks: int
    threads: int

    @property
    def stride(self) -> int:
        """A thread's id is its block's number times this, plus its number in the block. So `id // 32` names a warp."""
        return -(-self.threads // WARP) * WARP

    def ids(self, blocks: range) -> Array:
        """Return the ids of all the threads of consecutive `blocks`, in order."""
        return np.add.outer(np.arange(blocks.start, blocks.stop) * self.stride, np.arange(self.threads)).ravel()

    def describe(self, id: int) -> str:
        return f"thread {id % self.stride} of block {id // self.stride}"

    def special_register(self, name: str, ids: Array) -> Array:
        return np.array(SPECIAL_REGISTERS[name](self, ids), np.uint32, ndmin=1)


SPECIAL_REGISTERS: dict[str, Any] = {
    "%tid.x": lambda grid, ids: ids % grid.stride,
    "%ntid.x": lambda grid, ids: grid.threads,
    "%ctaid.x": lambda grid, ids: ids // grid.stride,
    "%nctaid.x": lambda grid, ids: grid.blocks,
    "%laneid": lambda grid, ids: ids % WARP,
}


def require_whole(ids: Array, size: int, stride: int, action: str) -> None:
    """Raise a `Fault` unless the sorted `ids` are whole groups of `size` threads, which start `stride` apart."""
    if len(ids) % size or (ids[::size] % stride).any() or (ids[size - 1 :: size] - ids[::size] != size - 1).any():
        groups = ids // stride
        raise Fault(ids[np.bincount(groups)[groups] != size][0], action)


def require_whole_warps(ids: Array) -> None:
    require_whole(ids, WARP, WARP, "does not reach a warp's instruction together with a whole warp")


class Copy(NamedTuple):
    """One `cp.async` of some threads, which has not yet been waited for."""

    ids: Array
    groups: Array
    """For each thread, the number of groups that it had committed before this copy."""
    addresses: Array
    data: Array


@dataclass
class CopyQueue:
    """The asynchronous copies of the blocks that are running."""

    committed: Array
    """The number of groups that each thread has committed, counted from the first thread that is running."""
    pending: list[Copy] = field(default_factory=list)
