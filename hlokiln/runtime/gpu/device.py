"""The interface that the loader needs from a GPU. The CUDA driver and the simulator both implement it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from hlokiln.format.launch_plan import EntryPoint


class Allocation(NamedTuple):
    """A piece of a device's memory."""

    address: int
    owner: object
    """The memory stays allocated for as long as this object is alive."""


class BoundLaunch(NamedTuple):
    """A launch step whose slices have been resolved to addresses, so that a device can run it."""

    kernel: EntryPoint
    buffers: list[tuple[int, int]]
    """The address and the size of each buffer."""
    argument: int

    def words(self) -> list[int]:
        """Return the kernel's arguments, which are 64 bits each."""
        return [*(address for address, _ in self.buffers), self.argument]


class Device(Protocol):
    """A GPU that holds one artifact's kernels. Copies and launches take effect in the order in which they are made."""

    @property
    def dlpack_device(self) -> tuple[int, int]:
        """The type and the number by which DLPack knows this device."""

    def current(self) -> AbstractContextManager[None]:
        """Make the device current on this thread. Every other method must be called inside this context."""

    def allocate(self, size: int) -> Allocation: ...

    def copy(self, destination: int, source: int, size: int) -> None:
        """Copy bytes. Either address may be in the host's memory, which the caller may use again on return."""

    def launch(self, calls: Sequence[BoundLaunch]) -> None:
        """Start the kernels in order, without waiting for them to finish."""

    def record(self, calls: Sequence[BoundLaunch]) -> Callable[[], None]:
        """Return a function that makes these same launches, more cheaply than `launch` would. Nothing runs yet."""

    def synchronize(self) -> None:
        """Wait until every copy and launch so far has finished."""

    def synchronize_others(self) -> None:
        """Wait until all the work that other libraries have given the same GPU has finished, on whatever stream."""
