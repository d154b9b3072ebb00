"""The CUDA layer: on a GPU if there is one, and otherwise on a stand-in for the driver's library."""

import ctypes
import functools
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver
from jax import lax

from emitters.simulator import SimulatedModule
from hlokiln.errors import ArtifactError, DeviceError
from hlokiln.format import launch_plan
from hlokiln.format.container import unpack
from hlokiln.runtime.gpu.device import BoundLaunch
from tests.emitters.gpu.programs import PROGRAMS, artifact_of, assert_right, module_of
from tests.emitters.support import lower, whole
from tests.hlokiln.runtime.gpu.test_executable import ALIASED, X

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


@needs_gpu
def test_graphs_are_built_while_another_thread_synchronises():
    context, is_done = driver.cuDevicePrimaryCtxRetain(driver.cuDeviceGet(0)[1])[1], threading.Event()

    def synchronise():
        driver.cuCtxSetCurrent(context)
        while not is_done.is_set():
            assert driver.cuCtxSynchronize() == (SUCCESS,)

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(synchronise)
        try:
            for _ in range(10):
                test_on_a_gpu("long_scan")
        finally:
            is_done.set()
        other.result()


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
        self.memory, self.graphs, self.contexts, self.replays, self.has_graphs = {}, [], 0, 0, True
        self.other_work = []  # Another library has queued these functions on a stream of its own.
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
        self.memory.pop(int(pointer))[0].owner.bytes.fill(0xFF)

    def cuMemcpy(self, destination, source, size):
        assert self.contexts
        self.device.copy(destination, source, size)

    def cuLaunchKernel(self, function, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra):
        assert (gy, gz, by, bz, shared, stream, extra) == (1, 1, 1, 1, 0, 0, 0)
        self.device.launch([self._bound(function, gx, bx, parameters)])

    def _bound(self, function, blocks, threads, parameters):
        name = self.plan.kernels[int(function) - 1].name
        count = len(self.device.program.module.functions[name].parameters)
        *addresses, argument = (
            ctypes.c_uint64.from_address(at).value for at in (ctypes.c_uint64 * count).from_address(parameters)
        )
        buffers = [
            (at, next(start + size - at for start, (_, size) in self.memory.items() if start <= at < start + size))
            for at in addresses
        ]
        return BoundLaunch(launch_plan.EntryPoint(name, blocks, threads), buffers, argument)

    def cuCtxSynchronize(self):
        assert self.contexts
        while self.other_work:
            self.other_work.pop()()

    def cuGraphCreate(self, flags):
        self.graphs.append([])
        return driver.CUgraph(len(self.graphs))

    def cuGraphAddKernelNode(self, graph, dependencies, count, node):
        nodes = self.graphs[int(graph) - 1]
        assert [int(each) for each in dependencies[:count]] == [len(nodes)] * bool(nodes)  # The nodes form a chain.
        assert (node.gridDimY, node.gridDimZ, node.blockDimY, node.blockDimZ, node.sharedMemBytes) == (1, 1, 1, 1, 0)
        nodes.append(self._bound(node.func, node.gridDimX, node.blockDimX, node.kernelParams))
        return driver.CUgraphNode(len(nodes))

    def cuGraphInstantiate(self, graph, flags):
        return driver.CUgraphExec(int(graph)) if self.has_graphs else driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY

    def cuGraphLaunch(self, instance, stream):
        self.replays += 1
        self.device.launch(self.graphs[int(instance) - 1])

    def _nothing(self, handle):
        pass

    cuStreamSynchronize = cuGraphDestroy = cuGraphExecDestroy = cuModuleUnload = _nothing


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
def test_a_graph_that_cannot_be_built_costs_only_speed(monkeypatch):
    fake = FakeDriver(monkeypatch, module_of("long_scan", "sm_90"))
    fake.has_graphs = False
    run = artifact_of("long_scan", "sm_90").load()
    for _ in range(3):
        assert_right("long_scan", run)
    assert (len(fake.graphs), fake.replays) == (1, 0)
    del run
    gc.collect()


@needs_no_driver
def test_a_counted_loop_replays_a_graph_of_many_turns(monkeypatch):
    def function(x):
        return lax.fori_loop(0, 300, lambda i, x: x * 3 + i, x)

    x = whole(20_000, dtype=np.int32)
    module = SimulatedModule(lower(function, x))
    fake = FakeDriver(monkeypatch, module)
    np.testing.assert_array_equal(module.artifact.load()(x)[0], function(x))
    assert 1 <= fake.replays < 10
    gc.collect()


@needs_no_driver
@pytest.mark.parametrize("then", ["call again", "donate", "free"])
def test_a_result_outlasts_the_work_that_its_consumer_has_queued(monkeypatch, then):
    module = SimulatedModule(ALIASED)
    fake = FakeDriver(monkeypatch, module)
    run, seen = module.artifact.load(), []
    (result,) = run(X, on_device=True)
    memory = np.frombuffer((ctypes.c_uint8 * X.nbytes).from_address(result.memory.address), X.dtype)
    result.__dlpack__(stream=7)  # The consumer queues a read, and lets go of the capsule at once.
    fake.other_work.append(lambda: seen.append(memory.copy()))
    if then == "donate":
        run(result, donate=True, on_device=True)
    del result
    if then == "call again":
        run(X + 1)
    del run
    gc.collect()
    np.testing.assert_array_equal(seen, [2 * X.ravel()])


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
