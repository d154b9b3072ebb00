"""All that the loader asks of a GPU. The CUDA driver provides it, and so does the simulator."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from hlokiln.format.launch_plan import EntryPoint


class Allocation(NamedTuple):
    address: int
    owner: object
    """The memory lasts as long as this does."""


class BoundLaunch(NamedTuple):
    """A launch whose buffers have their addresses."""

    kernel: EntryPoint
    buffers: list[tuple[int, int]]
    """The address and the size of each."""
    argument: int

    def words(self) -> list[int]:
        """The kernel's parameters, which are 64 bits each."""
        return [*(address for address, _ in self.buffers), self.argument]


class Device(Protocol):
    """A GPU that holds one artifact's kernels. Copies and launches take effect in the order in which they are made."""

    @property
    def dlpack_device(self) -> tuple[int, int]: ...

    def current(self) -> AbstractContextManager[None]:
        """Every other method is called inside this."""

    def allocate(self, size: int) -> Allocation: ...

    def copy(self, destination: int, source: int, size: int) -> None:
        """Either address may be the host's, whose memory is then finished with when this returns."""

    def launch(self, calls: Sequence[BoundLaunch]) -> None: ...

    def record(self, calls: Sequence[BoundLaunch]) -> Callable[[], None]:
        """A quicker way to launch the same calls again and again."""

    def synchronize(self) -> None: ...
