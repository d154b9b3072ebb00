"""A simulated GPU, which the loader drives through the same interface and launch plan as it drives CUDA."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from emitters.gpu.grid import BLOCK_THREADS
from emitters.simulator import fibres
from emitters.simulator.fibres import Fault, Fibre, State
from emitters.simulator.retarget import LIST_ADDRESSES, HostKernels
from hlokiln.errors import ArtifactError, Error
from hlokiln.format import targets
from hlokiln.runtime.gpu.device import Allocation, BoundLaunch
from hlokiln.runtime.linker import Library
from hlokiln.runtime.memory import AlignedBuffer

_FAULTS = {
    Fault.OUT_OF_BOUNDS: "touches memory outside its buffers",
    Fault.MISALIGNED: "makes a misaligned access",
    Fault.DIVERGENT_WARP: "does not reach a shuffle together with a whole warp",
    Fault.DIVERGENT_BLOCK: "does not reach a barrier together with the rest of its block",
}
_DLPACK_EXTENSION_DEVICE = 12  # DLPack's kDLExtDev, which no framework mistakes for a device of its own.
_TakesAddress = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class SimulationError(Error):
    """A simulated kernel did something that on a GPU would fault or be undefined."""


class SimulatedDevice:
    """A `Device` whose memory is the host's, and whose launches run one module's kernels on this CPU.

    With `reverse`, blocks, warps and threads take their turns from last to first.
    """

    dlpack_device = _DLPACK_EXTENSION_DEVICE, 0

    def __init__(self, kernels: HostKernels, reverse: bool = False) -> None:
        if reason := targets.why_not_runnable(fibres.HOST.cpu):
            raise ArtifactError(f"the simulator needs {fibres.HOST.cpu}, and {reason}")
        self._kernels, self._reverse = kernels, reverse
        self._library = Library(kernels.object_file, LIST_ADDRESSES, [fibres.runtime()])
        count = len(kernels.shared_bytes)
        listed = (ctypes.c_uint64 * (1 + count + len(kernels.table_bytes)))()
        _TakesAddress(self._library.address(LIST_ADDRESSES))(listed)
        run, *addresses = listed
        self._run = _TakesAddress(run)
        self._entries = dict(zip(kernels.shared_bytes, addresses))
        self._tables = list(zip(addresses[count:], kernels.table_bytes))
        self._shared = AlignedBuffer(max(kernels.shared_bytes.values(), default=0))
        self._stacks = AlignedBuffer(BLOCK_THREADS * fibres.STACK_BYTES)
        self._fibres = AlignedBuffer(BLOCK_THREADS * 8 * len(Fibre))

    def current(self) -> AbstractContextManager[None]:
        return nullcontext()

    def allocate(self, size: int) -> Allocation:
        block = AlignedBuffer(size)
        block.bytes.fill(fibres.POISON)
        return Allocation(block.address, block)

    def copy(self, destination: int, source: int, size: int) -> None:
        ctypes.memmove(destination, source, size)

    def launch(self, calls: Sequence[BoundLaunch]) -> None:
        for call in calls:
            self._launch(call)

    def record(self, calls: Sequence[BoundLaunch]) -> Callable[[], None]:
        return functools.partial(self.launch, calls)

    def synchronize(self) -> None:
        """Do nothing, because a simulated launch has finished by the time that `launch` returns."""

    def _launch(self, call: BoundLaunch) -> None:
        name, blocks, threads = call.kernel
        arguments = np.array(call.words(), np.uint64)
        shared_bytes = self._kernels.shared_bytes[name]
        ranges = np.array([(self._shared.address, shared_bytes), *call.buffers, *self._tables], np.uint64)
        words = {
            State.KERNEL: self._entries[name],
            State.ARGUMENTS: arguments.ctypes.data,
            State.BLOCKS: blocks,
            State.THREADS: threads,
            State.IS_REVERSED: self._reverse,
            State.RANGES: ranges.ctypes.data,
            State.RANGE_COUNT: len(ranges),
            State.SHARED: self._shared.address,
            State.SHARED_BYTES: shared_bytes,
            State.STACKS: self._stacks.address,
            State.FIBRES: self._fibres.address,
        }
        state = (ctypes.c_uint64 * len(State))(*(words.get(word, 0) for word in State))
        self._run(state)
        if fault := Fault(state[State.FAULT]):
            line = state[State.LINE]
            raise SimulationError(
                f"thread {state[State.THREAD]} of block {state[State.BLOCK]} of {name} {_FAULTS[fault]}, "
                f"at line {line} of the LLVM listing: {self._kernels.listing[line]}"
            )
