"""Updates at constant positions."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.emitters.support import check, whole


@pytest.mark.parametrize("method", ["set", "add", "multiply", "min"])
@pytest.mark.parametrize("place", [(2, 3), (7, 3), (-1, slice(1, 5)), (slice(1, 6), slice(1, 11)), (slice(None), 4)])
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_an_update_at_a_constant_position(method, place, dtype):
    def f(x):
        return getattr(x.at[place], "add" if method == "min" and dtype is np.complex64 else method)(x[::-1][place] + 1)

    check(f, whole(7, 12, dtype=dtype))


def test_a_stencil_on_the_interior_is_one_pass():
    manifest = check(lambda u: u.at[1:-1, 1:-1].add(u[2:, 1:-1] - u[1:-1, :-2]), whole(90, 70)).manifest
    assert (manifest["launches"], manifest["arena_bytes"]) == (1, 0)


def test_hundreds_of_single_updates_take_few_kernels():
    def f(values):
        table = jnp.zeros((31, 31))
        for n in range(200):
            table = table.at[n % 31, n // 7].set(values[n] * 2)
        return table

    assert check(f, whole(200)).manifest["kernels"] <= 3


@pytest.mark.parametrize("start", [(2, 3), (-5, 100)])
def test_one_element_among_constants_is_not_stored(start):
    def f(x, *start):
        return lax.dynamic_update_slice(jnp.ones_like(x), x[:1, :1], start, allow_negative_indices=False)[::-1] * x

    assert check(f, whole(70, 12), *map(np.int32, start)).manifest["launches"] == 1
