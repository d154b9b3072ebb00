"""The CUDA driver as a `Device`. All work goes to the default stream of the GPU's primary context."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from hlokiln.errors import ArtifactError, DeviceError
from hlokiln.format.targets import COMPUTE_CAPABILITIES
from hlokiln.runtime.gpu.device import Allocation, BoundLaunch

try:
    from cuda.bindings import driver
except ImportError as error:
    raise ArtifactError(
        "running a GPU artifact needs the cuda-bindings package: pip install 'hlokiln[cuda]'"
    ) from error

_OLDEST_DRIVER = 12010  # CUDA 12.1 is the first that reads PTX 8.1, the version that the compiler writes.
_DLPACK_CUDA = 2
_DEFAULT_STREAM = 0


def _call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    """Call one of the driver's functions, and return its result if it has one. A failure raises `DeviceError`."""
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


@contextlib.contextmanager
def _inside(context: Any) -> Iterator[None]:
    """Make a CUDA context current on this thread for the length of a block."""
    _call(driver.cuCtxPushCurrent, context)
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


class _Resource:
    """One of the driver's handles, which is released when this object is garbage collected."""

    def __init__(self, context: Any, handle: Any, release: Callable[[Any], object]) -> None:
        self.handle = handle
        weakref.finalize(self, _inside(context)(release), handle).atexit = False


class _Arguments:
    """A launch's arguments as the driver takes them: the `address` of an array of pointers, which it reads at once."""

    def __init__(self, call: BoundLaunch) -> None:
        self._words = np.array(call.words(), np.uint64)
        self._pointers = self._words.ctypes.data + 8 * np.arange(self._words.size, dtype=np.uint64)
        self.address = self._pointers.ctypes.data


def _free(memory: Any) -> None:
    # Another library may still have work queued that reads the memory, and `cuMemFree` does not promise to wait.
    driver.cuCtxSynchronize()
    driver.cuMemFree(memory)


class CudaDevice:
    """An artifact's PTX, loaded on the GPU that is current on the calling thread, or else on the first GPU."""

    def __init__(self, target: str, ptx: bytes) -> None:
        device = _usable_device(target)
        self.dlpack_device = _DLPACK_CUDA, int(device)
        self._context = _call(driver.cuDevicePrimaryCtxRetain, device)
        self._functions: dict[str, Any] = {}
        with self.current():
            self._module = self._own(_call(driver.cuModuleLoadData, ptx + b"\0"), driver.cuModuleUnload)

    def current(self) -> contextlib.AbstractContextManager[None]:
        return _inside(self._context)

    def allocate(self, size: int) -> Allocation:
        # The driver refuses a size of 0, and an atomic update of one byte touches the whole 32-bit word around it.
        memory = self._own(_call(driver.cuMemAlloc, size + 4 - size % 4), _free)
        return Allocation(int(memory.handle), memory)

    def copy(self, destination: int, source: int, size: int) -> None:
        if size:
            _call(driver.cuMemcpy, destination, source, size)

    def launch(self, calls: Sequence[BoundLaunch]) -> None:
        for call in calls:
            (name, blocks, threads), arguments = call.kernel, _Arguments(call)
            dimensions = blocks, 1, 1, threads, 1, 1
            _call(driver.cuLaunchKernel, self._function(name), *dimensions, 0, _DEFAULT_STREAM, arguments.address, 0)

    def record(self, calls: Sequence[BoundLaunch]) -> Callable[[], None]:
        """Build a CUDA graph of the launches. If the driver cannot, they are made one by one instead.

        The graph is built node by node. Capturing a stream would fail whenever another thread synchronised meanwhile.
        """
        try:
            graph = self._own(_call(driver.cuGraphCreate, 0), driver.cuGraphDestroy)
            previous: list[Any] = []
            for call in calls:
                node, arguments = driver.CUDA_KERNEL_NODE_PARAMS(), _Arguments(call)
                node.func, node.kernelParams = self._function(call.kernel.name), arguments.address
                node.gridDimX, node.blockDimX = call.kernel.blocks, call.kernel.threads
                node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1
                previous = [_call(driver.cuGraphAddKernelNode, graph.handle, previous, len(previous), node)]
            instance = self._own(_call(driver.cuGraphInstantiate, graph.handle, 0), driver.cuGraphExecDestroy)
        except DeviceError:
            return functools.partial(self.launch, calls)
        return lambda: _call(driver.cuGraphLaunch, instance.handle, _DEFAULT_STREAM)

    def synchronize(self) -> None:
        _call(driver.cuStreamSynchronize, _DEFAULT_STREAM)

    def synchronize_others(self) -> None:
        _call(driver.cuCtxSynchronize)

    def _function(self, name: str) -> Any:
        if name not in self._functions:
            self._functions[name] = _call(driver.cuModuleGetFunction, self._module.handle, name.encode())
        return self._functions[name]

    def _own(self, handle: Any, release: Callable[[Any], object]) -> _Resource:
        return _Resource(self._context, handle, release)


def _usable_device(target: str) -> Any:
    """Return the GPU to use, or raise an `ArtifactError` that says why this machine cannot run `target`."""
    try:
        _call(driver.cuInit, 0)
    except DeviceError as error:
        raise ArtifactError(f"the artifact is for {target}, and this machine has no usable GPU: {error}") from error
    except Exception as error:  # For a missing driver, each release of the bindings raises a different type.
        raise ArtifactError(f"the artifact is for {target}, and this machine has no NVIDIA driver") from error
    if (version := _call(driver.cuDriverGetVersion)) < _OLDEST_DRIVER:
        raise ArtifactError(
            f"the NVIDIA driver is too old: it has CUDA {_dotted(version)}, not {_dotted(_OLDEST_DRIVER)}"
        )
    status, device = driver.cuCtxGetDevice()
    if status != driver.CUresult.CUDA_SUCCESS:
        device = _call(driver.cuDeviceGet, 0)
    attribute = driver.CUdevice_attribute
    major, minor = (
        _call(driver.cuDeviceGetAttribute, part, device)
        for part in (
            attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    if (major, minor) < COMPUTE_CAPABILITIES[target]:
        raise ArtifactError(f"the artifact is for {target}, and the GPU is too old: it is sm_{major}{minor}")
    return device


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
