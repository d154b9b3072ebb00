"""The CPU's Fourier transforms agree with SciPy's in a wider type, by every route that a transform can take."""

import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import emitters
from emitters.cpu.fft.lowering import lower_fft
from emitters.cpu.fft.tables import roots_of_unity
from emitters.hlo.module import post_order
from emitters.hlo.readers import read
from emitters.machine import MACHINES
from tests.differential.compare import RUNNABLE_TARGETS
from tests.emitters.cpu.aarch64 import IS_AVAILABLE, run_under_qemu
from tests.emitters.cpu.transforms import TRANSFORMS, assert_accurate, case
from tests.emitters.passes.support import normal
from tests.emitters.support import check


@pytest.mark.parametrize(
    ("kind", "batch", "lengths", "precision"),
    [
        *((kind, (), (n,), 8) for kind in TRANSFORMS for n in (1, 2, 4)),
        ("RFFT", (), (45 * 45,), 4),
        ("IRFFT", (), (45 * 45,), 4),
        ("FFT", (16,), (61,), 4),
        ("FFT", (), (1009,), 8),
        ("IFFT", (), (131 * 137,), 8),
        ("IRFFT", (), (2 * 2003,), 8),
        ("FFT", (), (32_771,), 8),
        ("FFT", (), (40_000, 2), 8),
        ("FFT", (8,), (1024,), 8),
        ("FFT", (), (1 << 20,), 4),
        ("IRFFT", (), (200_000,), 8),
    ],
)
def test_a_transform_is_accurate(kind, batch, lengths, precision):
    module, x, want = case(kind, batch, lengths, precision)
    assert_accurate(*emitters.compile(module).load()(x), want, lengths)


@pytest.mark.parametrize("target", [*RUNNABLE_TARGETS[:-1], *["aarch64"] * IS_AVAILABLE])
def test_the_other_targets(target):
    module, x, want = case("RFFT", (), (22, 24), 4)
    (got,) = run_under_qemu(module, x) if target == "aarch64" else emitters.compile(module, target).load()(x)
    assert_accurate(got, want, (22, 24))


def test_nothing_is_contracted_unless_that_is_allowed():
    module, x, want = case("FFT", (16,), (9,), 4)
    artifact = emitters.compile(module, options={"allow_contraction": False})
    assert "llvm.fma" not in artifact.text("llvm")
    assert_accurate(*artifact.load()(x), want, (9,))


def test_ragged_ends_are_accurate_and_stay_between_guard_pages():
    done = subprocess.run([sys.executable, "-m", "tests.emitters.cpu.transforms"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_nan_stays_in_its_own_row():
    module, x, _ = case("RFFT", (19,), (24,), 4)
    x[4, 3] = np.nan
    (got,) = emitters.compile(module).load()(x)
    assert np.isnan(got).any(1).nonzero()[0].tolist() == [4]


@pytest.mark.parametrize(
    ("function", "launches"),
    [
        (lambda x: jnp.fft.ifft2(jnp.fft.fft2(x)), 4),
        (lambda x: jnp.fft.fft(x, axis=0).reshape(-1), 1),
        (lambda x: jnp.fft.fft(x).reshape(-1), 1),
    ],
)
def test_interleaved_arrays_are_not_copied(function, launches):
    assert check(function, normal((16, 32), "c8"), tolerance=1e-5).manifest["launches"] == launches


def test_parts_that_are_swapped_are_not_taken_for_the_array():
    check(lambda x: lax.complex(x.imag, x.real), normal((4, 2), "c8"))


def test_transforms_in_a_loop():
    def smooth(x):
        return lax.fori_loop(0, 3, lambda _, x: jnp.fft.irfft(jnp.fft.rfft(x) * jnp.linspace(1, 0, 9)), x)

    check(smooth, normal((16,), "f4"), tolerance=1e-5)


@pytest.mark.parametrize(
    ("n", "most"), [(1 << 24, 1 << 21), (3**15, 1 << 21), (1_000_003, 1 << 21), (1 << 34, 1 << 10)]
)
def test_the_tables_of_a_long_transform_are_small(n, most):
    module = read(
        f"ENTRY e {{ x = c64[{n}] parameter(0)  ROOT y = c64[{n}] fft(x), fft_type=FFT, fft_length={{{n}}} }}"
    )
    graph = post_order([lower_fft(module.entry.root, MACHINES["x86-64-v4"])], lambda node: node.operands)
    assert 0 < sum(node.array.size for node in graph if node.opcode == "constant") < most


def test_roots_of_unity_are_within_an_ulp():
    n, k = 1000, np.arange(-1000, 2000)
    angle = -8 * np.arctan(np.longdouble(1)) * (k % n) / n
    assert abs(roots_of_unity(k, n) - np.stack([np.cos(angle), np.sin(angle)], -1)).max() < np.finfo(float).eps
    assert roots_of_unity(range(4), 4).tolist() == [[1, 0], [0, -1], [-1, 0], [0, 1]]
