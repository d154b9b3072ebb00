"""A simulated GPU, which the loader drives through the same interface and launch plan as it drives CUDA."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

from emitters.simulator.counts import Counts
from emitters.simulator.interpreter import Program
from emitters.simulator.memory import POISON
from emitters.simulator.threads import Grid
from hlokiln.runtime.gpu.device import Allocation, BoundLaunch
from hlokiln.runtime.memory import AlignedBuffer

_DLPACK_EXTENSION_DEVICE = 12  # DLPack's kDLExtDev, which no framework mistakes for a device of its own.


class SimulatedDevice:
    """A `Device` whose memory is the host's, and whose launches execute one module's PTX.

    With `reverse`, batches of blocks run from last to first, and so do the threads of an atomic instruction.
    """

    dlpack_device = _DLPACK_EXTENSION_DEVICE, 0

    def __init__(self, ptx: str, reverse: bool = False) -> None:
        self.program, self._reverse = Program(ptx), reverse
        self.counts: dict[str, Counts] | None = None
        """Set this to a dictionary, and it collects the counts of each kernel by name. Counting is slower."""

    def current(self) -> AbstractContextManager[None]:
        return nullcontext()

    def allocate(self, size: int) -> Allocation:
        block = AlignedBuffer(size)
        block.bytes.fill(POISON)
        return Allocation(block.address, block)

    def copy(self, destination: int, source: int, size: int) -> None:
        ctypes.memmove(destination, source, size)

    def launch(self, calls: Sequence[BoundLaunch]) -> None:
        for call in calls:
            name, blocks, threads = call.kernel
            counts = None if self.counts is None else self.counts.setdefault(name, Counts())
            if counts:
                counts.launches += 1
            grid = Grid(blocks, threads)
            self.program.launch(name, grid, call.words(), call.buffers, reverse=self._reverse, counts=counts)

    def record(self, calls: Sequence[BoundLaunch]) -> Callable[[], None]:
        return functools.partial(self.launch, calls)

    def synchronize(self) -> None:
        """Do nothing, because a simulated launch has finished by the time that `launch` returns."""

    def synchronize_others(self) -> None:
        """Do nothing, because no other library can give work to a simulated GPU."""
