"""What the tests of the GPU's schedules share."""

import dataclasses

import jax
import numpy as np
import pytest

from emitters.hlo.readers import read
from emitters.machine import MACHINES
from emitters.simulator import SimulatedModule
from emitters.simulator.counts import SECTOR_BYTES, Counts
from hlokiln.runtime.artifact import contents_of
from hlokiln.runtime.gpu.executable import GpuExecutable
from tests.emitters.gpu import on_hardware
from tests.reference import evaluate


def lower_for_gpu(function, *arguments):
    """JAX refuses TF32 when it lowers for a CPU."""
    with jax.enable_x64(any(np.dtype(argument.dtype).itemsize == 8 for argument in arguments)):
        traced = jax.jit(function, keep_unused=True).trace(*arguments)
        return traced.lower(lowering_platforms=("cuda",)).compiler_ir("hlo").as_serialized_hlo_module_proto()


def counted(function, *arguments, tolerance=0.0, options=None, expected=None):
    """Execute a function's PTX, compare its results with the reference evaluator's, and return the total counts."""
    module = function if isinstance(function, str | bytes) else lower_for_gpu(function, *arguments)
    simulated = SimulatedModule(module, options=options)
    device = simulated.device()
    counts = device.counts = {}
    results = GpuExecutable(*contents_of(simulated.artifact), device)(*arguments)
    if on_hardware.is_active:
        results = simulated.load()(*arguments)
    for got, want in zip(results, expected or evaluate(read(module), *arguments), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        np.testing.assert_allclose(got.astype(np.complex128), want.astype(np.complex128), tolerance, tolerance)
    return sum(counts.values(), Counts())


def waste(counts):
    """Return the bytes in the sectors that were touched, for each byte that was needed."""
    return counts.sectors * SECTOR_BYTES / counts.needed_bytes


@pytest.fixture
def one_multiprocessor(monkeypatch):
    """Make a small array get the schedule that a large one gets on a real GPU."""
    monkeypatch.setitem(MACHINES, "sm_90", dataclasses.replace(MACHINES["sm_90"], multiprocessors=1))
