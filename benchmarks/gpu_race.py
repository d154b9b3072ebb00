"""Races hlokiln against XLA:GPU on the same programs and inputs, and prints kernels' shares of the copy bandwidth.

Each workload is scaled up by mapping it over as many copies of its inputs as fill --megabytes. Arrays stay on the
device, and each time is the median of whole calls, including the wait for their results. A kernel is credited with the
full size of its buffers, so its share of the bandwidth means little if it is bound by arithmetic or touches only part
of them.
"""

import argparse
import functools
import math
import os
import re
import runpy
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import emitters
from emitters.simulator import SimulatedModule
from hlokiln.errors import Error
from hlokiln.format.container import unpack
from hlokiln.runtime.artifact import Artifact
from hlokiln.runtime.gpu.arrays import on_device
from hlokiln.runtime.gpu.device import BoundLaunch, Device
from hlokiln.runtime.gpu.executable import GpuExecutable

_MAX_COPIES = 256  # Without a limit, a workload that computes a great deal on few bytes would take too long.
_LISTED_KERNELS = 5  # Only the kernels that take the most time are listed.


class Stopwatch:
    """Wraps a device so that it waits for each kernel, and records the kernel's time and the bytes of its buffers."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.bytes: dict[str, int] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)

    def launch(self, calls: Sequence[BoundLaunch]) -> None:
        for call in calls:
            self._device.synchronize()
            start = time.perf_counter()
            self._device.launch([call])
            self._device.synchronize()
            self.seconds[call.kernel.name].append(time.perf_counter() - start)
            self.bytes[call.kernel.name] = sum(size for _, size in call.buffers)

    def record(self, calls: Sequence[BoundLaunch]) -> Callable[[], None]:
        return functools.partial(self.launch, calls)


def median_time(function: Callable[[], object], calls: int) -> float:
    times = []
    for _ in range(3 + calls):  # The first three calls are not counted: they allocate and record CUDA graphs.
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times[3:])


def copy_bandwidth(device: Device, size: int, calls: int) -> float:
    """Return the bytes that the driver's own copy reads and writes in a second."""
    with device.current():
        source, destination = device.allocate(size // 2), device.allocate(size // 2)

        def copy() -> None:
            device.copy(destination.address, source.address, size // 2)
            device.synchronize()

        return size / median_time(copy, calls)


def scaled_up(function: Callable[..., Any], arguments: Any, size: int) -> tuple[Callable[..., Any], Any]:
    """Return `function` mapped over copies of its `arguments`, which with the results take about `size` bytes."""
    arrays = jax.tree.leaves((arguments, jax.eval_shape(function, *arguments)))
    copies = min(_MAX_COPIES, math.ceil(size / sum(array.size * array.dtype.itemsize for array in arrays)))
    return jax.vmap(function), jax.tree.map(lambda array: jax.device_put(np.stack([array] * copies)), arguments)


def check(name: str, ours: Sequence[Any], theirs: Any) -> None:
    for got, want in zip(map(np.asarray, ours), map(np.asarray, jax.tree.leaves(theirs)), strict=True):
        tolerance = {"bfloat16": 3e-2, "float16": 4e-3, "float32": 5e-4}.get(want.dtype.name, 0)
        if got.dtype == want.dtype == jax.numpy.bfloat16:  # NumPy cannot compare these itself.
            got, want = got.astype(np.float32), want.astype(np.float32)
        np.testing.assert_allclose(got, want, tolerance, tolerance * float(abs(want).max()), err_msg=name, strict=True)


def compile_for_device(module: bytes, target: str, simulate: bool) -> tuple[Artifact, Device]:
    """Return the module's artifact, and the GPU or the simulator that holds its kernels."""
    if simulate:
        simulated = SimulatedModule(module, target)
        return simulated.artifact, simulated.device()
    from hlokiln.runtime.gpu.cuda import CudaDevice

    artifact = emitters.compile(module, target)
    return artifact, CudaDevice(target, bytes(unpack(bytes(artifact))[1]["ptx"]))


def race_workload(name: str, build: Callable[[], Any], options: argparse.Namespace) -> float:
    """Print one workload's times, and return XLA's time divided by hlokiln's."""
    size, calls = options.megabytes << 20, options.calls
    function, arguments = scaled_up(*build(), size)
    traced, flat = jax.jit(function, keep_unused=True).trace(*arguments), jax.tree.leaves(arguments)
    # What JAX lowers for CUDA may hold operations and library calls that are XLA:GPU's alone.
    module = traced.lower(lowering_platforms=("cpu",)).compiler_ir("hlo").as_serialized_hlo_module_proto()
    artifact, device = compile_for_device(module, options.target, options.simulate)
    # Each side takes arrays of its own kind, so that neither pays for an exchange in every call.
    flat = [on_device(array, device, number) or array for number, array in enumerate(flat)]
    stopwatch: Any = Stopwatch(device)
    theirs, ours = traced.lower().compile(), GpuExecutable(*unpack(bytes(artifact)), device)
    # Results are checked against XLA in full f32. Times are against XLA's default, which rounds f32 operands to TF32.
    with jax.default_matmul_precision("highest"):
        check(name, ours(*flat, on_device=True), jax.jit(function)(*arguments))
    xla_time = median_time(lambda: jax.block_until_ready(theirs(*arguments)), calls)
    our_time = median_time(lambda: ours(*flat, on_device=True), calls)
    print(f"{name:18}{1e3 * xla_time:12.3f}{1e3 * our_time:12.3f}{xla_time / our_time:8.2f}")

    timed, bandwidth = GpuExecutable(*unpack(bytes(artifact)), stopwatch), copy_bandwidth(device, size, calls)
    for _ in range(calls):
        timed(*flat, on_device=True)
    for kernel, seconds in sorted(stopwatch.seconds.items(), key=lambda item: -sum(item[1]))[:_LISTED_KERNELS]:
        each, moved = statistics.median(seconds), stopwatch.bytes[kernel]
        print(
            f"  {kernel:12}{len(seconds) // calls:6} x {1e6 * each:10.1f} us {moved / 1e6:9.1f} MB"
            f"{moved / each / bandwidth:7.0%} of {bandwidth / 1e9:.0f} GB/s"
        )
    return xla_time / our_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    default = Path(__file__).with_name("gpu_workloads.py")
    parser.add_argument("workloads", type=Path, nargs="?", default=default, help="a Python file that has WORKLOADS")
    parser.add_argument("-k", default="", help="only workloads whose name matches this pattern")
    parser.add_argument("--target", default="sm_90", help="the GPU to compile for")
    parser.add_argument("--megabytes", type=int, default=512, help="the size of a workload's arguments and results")
    parser.add_argument("--calls", type=int, default=9, help="the number of calls that are timed")
    parser.add_argument("--simulate", action="store_true", help="try this script with no GPU; the figures mean nothing")
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # By default JAX reserves most of the GPU's memory.
    if jax.default_backend() != "gpu" and not options.simulate:
        sys.exit("JAX sees no GPU: the race needs one, and pip install 'jax[cuda12]'")

    workloads = runpy.run_path(str(options.workloads))["WORKLOADS"]
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}; a ratio above 1 is a win")
    print(f"{'':18}{'XLA ms':>12}{'ours ms':>12}{'ratio':>8}")
    ratios, failures = [], 0
    for name in (name for name in workloads if re.search(options.k, name)):
        try:
            ratios.append(race_workload(name, workloads[name], options))
        except (AssertionError, Error) as error:
            failures += 1
            print(f"{name:18}FAILED: {' '.join(str(error).split())[:400]}")
    if ratios:
        print(f"geometric mean of {len(ratios)}: {statistics.geometric_mean(ratios):.2f}x")
    sys.exit(1 if failures or not ratios else 0)


if __name__ == "__main__":
    main()
