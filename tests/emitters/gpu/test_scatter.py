"""Tests the GPU's scatters as executed PTX."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.emitters.gpu.support import counted
from tests.emitters.support import whole


def _add(target, at, updates):
    return target.at[at].add(updates)


def test_an_f32_sum_keeps_subnormals_and_signed_zeros():
    """Each pair of a special target and a special update gets an element of its own."""
    sizes = [0.0, 2.0**-149, 2.0**-127, 2.0**-126 - 2.0**-149, 2.0**-126, 2.0**-103, 2.0**-102, 2.0**-101, 1, np.inf]
    sizes += [np.nextafter(np.float32(size), np.float32(1)) for size in sizes[4:8]]
    numbers = np.float32([*sizes, *(-size for size in sizes)])
    target, updates = (array.ravel() for array in np.meshgrid(numbers, numbers))
    with np.errstate(invalid="ignore"):
        expected = target + updates

    def with_signs(*arguments):
        total = _add(*arguments)
        return total, jnp.signbit(total) & ~jnp.isnan(total)

    at = np.arange(target.size, dtype=np.int32)
    counted(with_signs, target, at, updates, expected=[expected, np.signbit(expected) & ~np.isnan(expected)])


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.float16, np.complex64])
@pytest.mark.parametrize(("bins", "window"), [(1, ()), (7, (3,)), (50, ())])
def test_crowded_updates_with_some_out_of_range(dtype, bins, window):
    at = np.random.default_rng(0).integers(0, bins + 2, 333, dtype=np.int32)
    counted(_add, whole(bins, *window, dtype=dtype), at, whole(333, *window, dtype=dtype))


@pytest.mark.parametrize("combine", ["add", "max"])
def test_a_warp_updates_an_element_once(combine):
    at, updates = np.zeros(1024, np.int32), np.abs(whole(1024)) + 1
    counts = counted(lambda x, at, updates: getattr(x.at[at], combine)(updates), whole(8), at, updates)
    # A warp reads 8 sectors. If its threads retried against each other, that would take dozens more.
    assert counts.sectors <= 32 * (8 + (1 if combine == "add" else 6)) + 2
