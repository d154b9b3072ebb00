"""A GPU that is a CPU: it runs an artifact's own LLVM text, under the same loader and launch plan as CUDA does."""

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import numpy as np

import emitters
from emitters.gpu.grid import BLOCK_THREADS
from emitters.kernel import codegen
from emitters.simulator import fibres
from emitters.simulator.fibres import Fault, Fibre, State
from emitters.simulator.retarget import DIRECTORY, retarget
from hlokiln.errors import ArtifactError, Error, InvalidRequest
from hlokiln.format import targets
from hlokiln.format.container import unpack
from hlokiln.runtime.gpu.device import Allocation, BoundLaunch
from hlokiln.runtime.gpu.executable import GpuExecutable
from hlokiln.runtime.linker import Library
from hlokiln.runtime.memory import AlignedBuffer

if TYPE_CHECKING:
    from emitters.pipeline import Source

_FAULTS = {
    Fault.OUT_OF_BOUNDS: "touches memory outside its buffers",
    Fault.MISALIGNED: "makes a misaligned access",
    Fault.DIVERGENT_WARP: "does not reach a shuffle together with a whole warp",
    Fault.DIVERGENT_BLOCK: "does not reach a barrier together with the rest of its block",
}
_DLPACK_EXTENSION_DEVICE = 12


class SimulationError(Error):
    """A kernel did what would be a fault, or undefined, on a GPU."""


def simulate(
    module: "Source", target: str = "sm_90", options: Mapping[str, object] | None = None, *, reverse: bool = False
) -> GpuExecutable:
    """Compile `module` for a GPU, and return a function that runs those kernels on this CPU.

    With `reverse`, blocks, warps and threads take their turns from last to first.
    """
    if target not in targets.COMPUTE_CAPABILITIES:
        raise InvalidRequest(f"the simulator runs {' and '.join(targets.COMPUTE_CAPABILITIES)}, not {target!r}")
    artifact = emitters.compile(module, target, options)
    return GpuExecutable(*unpack(bytes(artifact)), SimulatedDevice(artifact.text("llvm"), reverse))


class SimulatedDevice:
    dlpack_device = _DLPACK_EXTENSION_DEVICE, 0

    def __init__(self, program: str, reverse: bool = False) -> None:
        if reason := targets.why_not_runnable(fibres.HOST.cpu):
            raise ArtifactError(f"the simulator needs {fibres.HOST.cpu}, and {reason}")
        self._program, self._reverse = program, reverse
        text, self._shared_bytes, table_bytes = retarget(program)
        self._library = Library(codegen.object_code(text, fibres.HOST), DIRECTORY, [fibres.runtime()])
        kernels = len(self._shared_bytes)
        directory = (ctypes.c_uint64 * (2 + kernels + len(table_bytes))).from_address(self._library.address(DIRECTORY))
        run, self._shared, *addresses = directory
        self._run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(run)
        self._entries = dict(zip(self._shared_bytes, addresses))
        self._tables = list(zip(addresses[kernels:], table_bytes))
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
        """A launch is over when it returns."""

    def _launch(self, call: BoundLaunch) -> None:
        name, blocks, threads = call.kernel
        arguments = np.array(call.words(), np.uint64)
        ranges = np.array([(self._shared, self._shared_bytes[name]), *call.buffers, *self._tables], np.uint64)
        words = {
            State.KERNEL: self._entries[name],
            State.ARGUMENTS: arguments.ctypes.data,
            State.BLOCKS: blocks,
            State.THREADS: threads,
            State.IS_REVERSED: self._reverse,
            State.RANGES: ranges.ctypes.data,
            State.RANGE_COUNT: len(ranges),
            State.SHARED: self._shared,
            State.SHARED_BYTES: self._shared_bytes[name],
            State.STACKS: self._stacks.address,
            State.FIBRES: self._fibres.address,
        }
        state = (ctypes.c_uint64 * len(State))(*(words.get(word, 0) for word in State))
        self._run(state)
        if fault := Fault(state[State.FAULT]):
            line = state[State.LINE]
            raise SimulationError(
                f"thread {state[State.THREAD]} of block {state[State.BLOCK]} of {name} {_FAULTS[fault]}, "
                f"at line {line} of the LLVM listing: {self._program.splitlines()[line - 1].strip()}"
            )
