"""Tests that kernels which are bound by memory touch few more sectors than they need, as executed PTX."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import emitters
from emitters.pipeline import assembly
from emitters.simulator.counts import SECTOR_BYTES
from tests.emitters.gpu.support import counted, lower_for_gpu, one_multiprocessor, waste  # noqa: F401
from tests.emitters.support import normal, whole


def _standardized(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5)


@pytest.mark.parametrize("function", [jax.nn.softmax, _standardized])
@pytest.mark.parametrize("shape", [(24, 128), (9, 1000)])
def test_a_kernel_of_several_stages_reads_its_rows_once(function, shape):
    counts = counted(function, normal(*shape), tolerance=1e-5)
    assert (counts.launches, waste(counts), counts.bank_conflicts) == (1, 1, 0)
    assert counts.wide_bytes == counts.requested_bytes


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float64])
def test_a_transpose_takes_whole_sectors_and_has_no_conflicts(dtype):
    counts = counted(lambda x, y: x.mT + y, whole(2, 48, 80, dtype=dtype), whole(2, 80, 48, dtype=dtype))
    assert (waste(counts), counts.bank_conflicts) == (1, 0)
    assert counts.wide_bytes == (counts.requested_bytes if dtype is np.float32 else 0)


@pytest.mark.usefixtures("one_multiprocessor")
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x[1:] - x[:-1], (9001,)),
        (lambda x: x[:, 1:-1] * 2, (67, 130)),
        (lambda x: jnp.pad(x, ((1, 0), (2, 3))), (70, 131)),
        (lambda x: x * x[0], (41, 211)),
        (lambda u: u.at[1:-1, 1:-1].set(u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]), (40, 128)),
    ],
)
def test_vectors_that_would_be_misaligned_still_coalesce(function, shape):
    counts = counted(function, whole(*shape))
    # A warp's 128 bytes lie in five sectors if they are not aligned, and in six if they span two rows.
    assert counts.sectors * SECTOR_BYTES < 1.3 * counts.requested_bytes


def test_column_sums_of_narrow_floats_have_no_conflicts():
    counts = counted(lambda x: x.sum(0, np.float32), whole(64, 512, dtype=jnp.bfloat16))
    assert counts.shared_passes
    assert (counts.bank_conflicts, waste(counts) < 1.1) == (0, True)


@pytest.mark.usefixtures("one_multiprocessor")
def test_a_long_row_with_a_ragged_end():
    assert waste(counted(lambda x: (x.sum(1), x.argmax(1)), whole(3, 5208))) < 1.01


@pytest.mark.usefixtures("one_multiprocessor")
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, bias: x + bias, [(64, 256), (256,)]),
        (lambda x, mask: x * mask, [(14, 9, 128), (9, 128)]),
        (lambda x, a, b, c: x * a + b * c, [(8192,), (), (), ()]),
    ],
)
def test_a_thread_keeps_what_its_vectors_share(function, shapes):
    assert waste(counted(function, *(whole(*shape, seed=n) for n, shape in enumerate(shapes)))) <= 1.1


@pytest.mark.usefixtures("one_multiprocessor")
def test_a_thread_loads_all_its_rows_before_it_stores_any():
    module = lower_for_gpu(lambda x, bias: jnp.tanh(x + bias), whole(64, 256), whole(256))
    accesses = re.findall(r"(ld|st)\.global", assembly(emitters.compile(module, "sm_90")))
    assert accesses == ["ld"] * 9 + ["st"] * 8


@pytest.mark.usefixtures("one_multiprocessor")
def test_a_block_reads_a_gain_and_a_bias_once_for_eight_rows():
    arguments = normal(32, 768), normal(768), normal(768, seed=1)
    counts = counted(lambda x, gain, bias: _standardized(x) * gain + bias, *arguments, tolerance=1e-5)
    assert (counts.sectors * SECTOR_BYTES, counts.bank_conflicts) == ((2 * 32 + 2 * 4) * 768 * 4, 0)


@pytest.mark.usefixtures("one_multiprocessor")
@pytest.mark.parametrize("combine", ["add", "max"])
def test_a_scatter_reads_each_start_for_several_elements(combine):
    def function(target, at, updates):
        return getattr(target.at[at], combine)(updates, mode="drop")

    at = np.random.default_rng(0).permutation(310).astype(np.int32) % 305
    arguments = whole(300, 32, dtype=np.int32), at, whole(310, 32, dtype=np.int32)
    counts = counted(function, *arguments)
    assert counts.sectors * SECTOR_BYTES < 1.02 * counts.requested_bytes
