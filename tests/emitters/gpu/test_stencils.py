"""Tests the tiles in which the GPU reads the inputs of stencils, as executed PTX."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.emitters.gpu.support import counted, one_multiprocessor, waste  # noqa: F401
from tests.emitters.support import whole


def _cross(u):
    return u[..., 2:, 1:-1] + 2 * u[..., :-2, 1:-1] + 3 * u[..., 1:-1, 2:] - u[..., 1:-1, :-2]


def _padded(u):
    return _cross(jnp.pad(u, 1, constant_values=3))


def _in_three_dimensions(u):
    return _cross(u[1:-1]) + u[2:, 1:-1, 1:-1] - u[:-2, 1:-1, 1:-1]


def _far_apart(u):
    return u[:-7, 30:] + 2 * u[3:-4, 21:-9] + 3 * u[4:-3, 17:-13] - u[7:, :-30] * u[5:-2, 18:-12]


@pytest.mark.parametrize("dtype", [np.float32, np.int16, np.float64, np.int8])
@pytest.mark.parametrize(("function", "shape"), [(_cross, (2, 13, 144)), (_padded, (19, 208))])
def test_ragged_tiles_of_each_width(function, shape, dtype):
    counts = counted(function, whole(*shape, dtype=dtype))
    assert counts.shared_passes


@pytest.mark.parametrize(("function", "shape"), [(_in_three_dimensions, (4, 11, 80)), (_far_apart, (20, 176))])
def test_offsets_beyond_the_halo_are_read_from_global_memory(function, shape):
    assert counted(function, whole(*shape)).shared_passes


@pytest.mark.usefixtures("one_multiprocessor")
def test_tall_tiles_read_little_twice_and_only_whole_vectors():
    counts = counted(lambda u, v: _padded(u) * _padded(v), whole(64, 256), whole(64, 256, seed=1))
    assert waste(counts) < 1.13
    assert (counts.wide_bytes, counts.bank_conflicts) == (counts.requested_bytes, 0)
