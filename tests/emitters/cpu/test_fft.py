"""The CPU's Fourier transforms agree with SciPy's in a wider type, by every route that a transform can take."""

import math
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.fft
from jax import lax

import emitters
from emitters.cpu.fft.lowering import lower_fft
from emitters.cpu.fft.tables import roots_of_unity
from emitters.hlo.module import post_order
from emitters.hlo.readers import read
from emitters.machine import MACHINES
from tests.differential.compare import RUNNABLE_TARGETS
from tests.emitters.cpu.aarch64 import IS_AVAILABLE, run_under_qemu
from tests.emitters.passes.support import module_text, normal, shape_of
from tests.emitters.support import check

TRANSFORMS = {"FFT": scipy.fft.fftn, "IFFT": scipy.fft.ifftn, "RFFT": scipy.fft.rfftn, "IRFFT": scipy.fft.irfftn}
RAGGED = [
    ("FFT", (19,), (120,), 4),  # One round of rows.
    ("IFFT", (), (21 * 35,), 4),  # Two rounds.
    ("RFFT", (), (2 * 33 * 35,), 4),  # Two rounds, and a kernel that untangles.
    ("IRFFT", (2,), (2 * 18 * 27,), 4),
    ("RFFT", (2,), (18, 38), 4),  # A round that untangles, and a round of columns.
    ("IRFFT", (), (17, 9, 44), 4),
    ("IFFT", (), (263, 17), 4),  # Bluestein's algorithm within a round.
    ("IRFFT", (17,), (2 * 131,), 4),
    ("RFFT", (19,), (45,), 4),  # Odd real lengths.
    ("IRFFT", (19,), (131,), 4),
]


def module_of(kind, x, lengths):
    real = np.finfo(x.dtype).dtype
    dims = (*x.shape[:-1], lengths[-1] // 2 + 1 if kind == "RFFT" else lengths[-1])
    result = shape_of(np.zeros((), real if kind == "IRFFT" else np.result_type(real, 1j)), dims)
    return module_text(f"{result} fft(p0), fft_type={kind}, fft_length={{{','.join(map(str, lengths))}}}", x)


def case(kind, batch, lengths, precision):
    """Return a module, its argument and its exact result."""
    dims = (*batch, *lengths[:-1], lengths[-1] // 2 + 1 if kind == "IRFFT" else lengths[-1])
    x = normal(dims, f"f{precision}" if kind == "RFFT" else f"c{2 * precision}")
    wide = x.astype(np.result_type(x, np.float64 if precision == 4 else np.longdouble))
    return module_of(kind, x, lengths), x, TRANSFORMS[kind](wide, lengths, range(-len(lengths), 0))


def assert_accurate(got, want, lengths):
    """The bound that docs/numerics.md gives."""
    assert got.shape == want.shape
    error = np.sqrt((abs(got - want) ** 2).sum() / (abs(want) ** 2).sum())
    assert error <= (1 + math.log2(math.prod(lengths)) / 5) * np.finfo(got.dtype).eps


@pytest.mark.parametrize(
    ("kind", "batch", "lengths", "precision"),
    [
        *RAGGED,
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


def test_ragged_ends_stay_between_guard_pages():
    code = """
import emitters
from tests.emitters.cpu.guarded import guard, guarded_copy
from tests.emitters.cpu.test_fft import RAGGED, assert_accurate, case
for arguments in RAGGED:
    module, x, want = case(*arguments)
    artifact = emitters.compile(module)
    for at_end in (False, True):
        argument = guarded_copy(x, guard(at_end))
        assert_accurate(*artifact.load()(argument), want, arguments[2])
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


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
