"""The CUDA layer: on a GPU if there is one, and otherwise on a stand-in for the driver's library."""

import ctypes
import functools
import gc

import numpy as np
import pytest
from cuda.bindings import driver

from hlokiln.errors import ArtifactError, DeviceError
from hlokiln.format import launch_plan
from hlokiln.format.container import unpack
from hlokiln.runtime.gpu.device import BoundLaunch
from tests.emitters.gpu.programs import PROGRAMS, artifact_of, assert_right, module_of

SUCCESS = driver.CUresult.CUDA_SUCCESS


def _has_driver():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


needs_gpu = pytest.mark.skipif(not _has_driver() or driver.cuInit(0)[0] != SUCCESS, reason="there is no NVIDIA GPU")
needs_no_driver = pytest.mark.skipif(_has_driver(), reason="the real driver would be handed made-up handles")


@needs_gpu
@pytest.mark.parametrize("name", PROGRAMS)
def test_on_a_gpu(name):
    run = artifact_of(name, "sm_80").load()
    for _ in range(3):  # The first call launches, the second records a graph, and the third replays it.
        assert_right(name, run)


@needs_no_driver
def test_with_no_driver_the_error_says_so():
    with pytest.raises(ArtifactError, match=r"sm_90.*no NVIDIA driver"):
        artifact_of("vectors", "sm_90").load()


class FakeDriver:
    """Answers the driver's calls with the simulator. The real bindings first check that they accept the arguments."""

    def __init__(self, monkeypatch, module):
        self.version, self.capability, self.init, self.free = 12040, (9, 0), SUCCESS, 1 << 30
        self.plan = launch_plan.decode(unpack(bytes(module.artifact))[1]["plan"])
        self.device = module.device()
        self.memory, self.graphs, self.captured, self.contexts, self.replays = {}, [], None, 0, 0
        for name in (name for name in dir(self) if name.startswith("cu")):
            monkeypatch.setattr(driver, name, self._after(getattr(driver, name), getattr(self, name)))

    @staticmethod
    def _after(real, fake):
        @functools.wraps(real)
        def call(*arguments):
            with pytest.raises(RuntimeError):  # The arguments convert, and then the library is not found.
                real(*arguments)
            result = fake(*arguments)
            return (result,) if isinstance(result, driver.CUresult) else (SUCCESS, *[result] * (result is not None))

        return call

    def cuInit(self, flags):
        return self.init

    def cuDriverGetVersion(self):
        return self.version

    def cuCtxGetDevice(self):
        return driver.CUdevice(0)

    def cuDeviceGetAttribute(self, attribute, device):
        return self.capability[attribute.name.endswith("MINOR")]

    def cuDevicePrimaryCtxRetain(self, device):
        return driver.CUcontext(1)

    def cuCtxPushCurrent(self, context):
        self.contexts += 1

    def cuCtxPopCurrent(self):
        self.contexts -= 1

    def cuModuleLoadData(self, image):
        assert b".target sm_" in image
        assert image.endswith(b"\0")
        return driver.CUmodule(1)

    def cuModuleGetFunction(self, module, name):
        return driver.CUfunction(1 + [kernel.name for kernel in self.plan.kernels].index(name.decode()))

    def cuMemAlloc(self, size):
        assert self.contexts
        assert size
        if size > self.free:
            return driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        allocation = self.device.allocate(size)
        self.memory[allocation.address] = allocation, size
        return driver.CUdeviceptr(allocation.address)

    def cuMemFree(self, pointer):
        assert self.contexts
        del self.memory[int(pointer)]

    def cuMemcpy(self, destination, source, size):
        assert self.contexts
        self.device.copy(destination, source, size)

    def cuLaunchKernel(self, function, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra):
        assert (gy, gz, by, bz, shared, extra, bool(int(stream))) == (1, 1, 1, 1, 0, 0, self.captured is not None)
        name = self.plan.kernels[int(function) - 1].name
        count = len(self.device.program.module.functions[name].parameters)
        *addresses, argument = (
            ctypes.c_uint64.from_address(at).value for at in (ctypes.c_uint64 * count).from_address(parameters)
        )
        buffers = [
            (at, next(start + size - at for start, (_, size) in self.memory.items() if start <= at < start + size))
            for at in addresses
        ]
        call = BoundLaunch(launch_plan.EntryPoint(name, gx, bx), buffers, argument)
        self.device.launch([call]) if self.captured is None else self.captured.append(call)

    def cuStreamCreate(self, flags):
        return driver.CUstream(7)

    def cuStreamBeginCapture(self, stream, mode):
        self.captured = []

    def cuStreamEndCapture(self, stream):
        self.graphs.append(self.captured)
        self.captured = None
        return driver.CUgraph(len(self.graphs))

    def cuGraphInstantiate(self, graph, flags):
        return driver.CUgraphExec(int(graph))

    def cuGraphLaunch(self, instance, stream):
        self.replays += 1
        self.device.launch(self.graphs[int(instance) - 1])

    def _nothing(self, handle):
        pass

    cuStreamSynchronize = cuStreamDestroy = cuGraphDestroy = cuGraphExecDestroy = cuModuleUnload = _nothing


@needs_no_driver
def test_a_straight_plan_replays_as_one_graph_and_frees_its_memory(monkeypatch):
    artifact = artifact_of("long_scan", "sm_90")
    fake = FakeDriver(monkeypatch, module_of("long_scan", "sm_90"))
    run = artifact.load()
    for _ in range(4):
        assert_right("long_scan", run)
    assert [len(graph) for graph in fake.graphs] == [artifact.manifest["launches"]]
    assert fake.replays == 3
    del run
    gc.collect()
    assert (fake.memory, fake.contexts) == ({}, 0)


@needs_no_driver
@pytest.mark.parametrize(
    ("setting", "error", "message"),
    [
        ({"init": driver.CUresult.CUDA_ERROR_NO_DEVICE}, ArtifactError, "no usable GPU.*NO_DEVICE"),
        ({"version": 11080}, ArtifactError, "driver is too old: it has CUDA 11.8, not 12.1"),
        ({"capability": (8, 6)}, ArtifactError, "GPU is too old: it is sm_86"),
        ({"free": 100}, DeviceError, "cuMemAlloc failed with CUDA_ERROR_OUT_OF_MEMORY"),
    ],
)
def test_the_error_says_what_is_lacking(monkeypatch, setting, error, message):
    artifact = artifact_of("odd_length", "sm_90")
    vars(FakeDriver(monkeypatch, module_of("odd_length", "sm_90"))).update(setting)
    with pytest.raises(error, match=message):
        artifact.load()(np.zeros(1031, np.float32))
    gc.collect()
