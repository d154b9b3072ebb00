"""The part of the GPU loader that CUDA and the simulator share: arguments, results, donation and DLPack."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from emitters.gpu import simulate
from emitters.simulator.device import SimulatedDevice
from hlokiln.runtime.gpu.arrays import DeviceArray
from tests.emitters.support import whole
from tests.hlokiln.runtime.gpu.support import spy_on_copies

DOUBLE = "ENTRY e { x = f32[40,32] parameter(0)  ROOT y = f32[40,32] add(x, x) }"
ALIASED = f"HloModule m, input_output_alias={{ {{}}: (0, {{}}, may-alias) }}\n{DOUBLE}"
X = whole(40, 32)


class Foreign:
    """Another library's array on the simulated device, whose memory is the host's."""

    def __init__(self, array, device=SimulatedDevice.dlpack_device):
        self.array, self.device = array, device

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, stream):
        return self.array.__dlpack__()


@pytest.fixture
def copies(monkeypatch):
    return spy_on_copies(monkeypatch, SimulatedDevice)


def test_device_arrays_go_in_and_out_with_no_copy(copies):
    run = simulate(DOUBLE)
    (first,) = run(X, on_device=True)
    copies.clear()
    (second,) = run(Foreign(first), on_device=True)
    (third,) = run(second, on_device=True)
    assert isinstance(third, DeviceArray)
    assert not copies
    np.testing.assert_array_equal([first, second, third], [2 * X, 4 * X, 8 * X])


@pytest.mark.parametrize("view", [whole(32, 40).T, whole(80, 32)[::-2], whole(1281)[1:].reshape(40, 32)])
def test_any_strides_and_alignment(view):
    run = simulate(DOUBLE)
    for argument in view, Foreign(view):
        np.testing.assert_array_equal(run(argument)[0], 2 * view)


def test_a_capsule_keeps_its_result_alive_and_describes_it(monkeypatch):
    run = simulate("ENTRY e { x = f32[40,32] parameter(0)  ROOT y = f32[40,32]{0,1} negate(x) }")
    (result,) = run(X, on_device=True)
    monkeypatch.setattr(SimulatedDevice, "dlpack_device", (1, 0))  # NumPy accepts only an array on the CPU.
    shared, alive = np.from_dlpack(result), weakref.ref(result)
    del result
    run(2 * X)
    np.testing.assert_array_equal(shared, -X, strict=True)
    del shared
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("bf16", ml_dtypes.bfloat16), ("f8e5m2", ml_dtypes.float8_e5m2), ("c128", complex), ("pred", bool)],
)
def test_types_survive_dlpack(name, dtype):
    run = simulate(f"ENTRY e {{ x = {name}[5] parameter(0)  ROOT y = {name}[5] reverse(x), dimensions={{0}} }}")
    x = whole(5)
    np.testing.assert_array_equal(run(Foreign(*run(x.astype(dtype), on_device=True)))[0], x.astype(dtype), strict=True)


def test_the_error_names_the_wrong_argument():
    run = simulate(DOUBLE)
    with pytest.raises(TypeError, match="argument 0 has dtype float64"):
        run(Foreign(X.astype(float)))
    with pytest.raises(ValueError, match="argument 0 has shape"):
        run(X[1:])
    with pytest.raises(ValueError, match=r"argument 0 is on DLPack device \(2, 1\)"):
        run(Foreign(X, (2, 1)))
    with pytest.raises(TypeError, match="takes 1 arrays"):
        run()


def test_only_donated_arguments_are_updated_in_place(copies):
    run, host = simulate(ALIASED), X.copy()
    (state,) = run(host, on_device=True)
    run(state)
    np.testing.assert_array_equal([host, state], [X, 2 * X])
    copies.clear()
    assert run(state, donate=True, on_device=True)[0] is state
    assert not copies
    assert np.shares_memory(run(host, donate=True)[0], host)
    np.testing.assert_array_equal([host, state], [2 * X, 4 * X])


def test_the_same_seed_gives_the_same_numbers():
    run = simulate(
        "ENTRY e { a = f32[] constant(0)  b = f32[] constant(1)  ROOT r = f32[64] rng(a, b), distribution=rng_uniform }"
    )
    assert run(seed=1)[0].tolist() == run(seed=1)[0].tolist() != run()[0].tolist()


def test_calls_from_several_threads():
    run = simulate(DOUBLE)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: run(X + n)[0], range(16)))
    np.testing.assert_array_equal(results, [2 * (X + n) for n in range(16)])
