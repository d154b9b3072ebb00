"""The sum of a row has the same bits whatever is fused into it, which iterative solvers rely on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hlokiln.format import targets
from tests.emitters.support import compiled, normal

RUNNABLE = [target for target in targets.CPU_FEATURES if not targets.why_not_runnable(target)]


def costly(library, x):
    return library.sin(x) * library.exp(x) + library.cos(x) * library.arctan(x) + library.log1p(x * x)


def both_sums(x):
    """Sum costly terms as they are computed, and again once they are stored."""
    terms = costly(jnp, x)
    return terms.sum(axis=-1), jax.lax.optimization_barrier(terms).sum(axis=-1)


def assert_same_sums(function, x, target):
    with jax.enable_x64():
        fused, stored = compiled(function, x, target=target).load()(x)
    np.testing.assert_array_equal(fused, stored)
    np.testing.assert_allclose(fused, costly(np, x.astype(np.float64)).sum(axis=-1), atol=4096 * np.finfo(x.dtype).eps)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize(("length", "dtype"), [(200, np.float64), (333, np.float32), (1001, np.float32)])
def test_a_costly_loop_adds_in_the_order_of_a_cheap_one(length, dtype, target):
    assert_same_sums(both_sums, normal(24, length, dtype=dtype), target)


@pytest.mark.parametrize("target", RUNNABLE)
def test_a_loop_that_gives_each_row_a_lane_adds_in_the_order_of_one_along_the_row(target):
    assert_same_sums(both_sums, normal(78, 17), target)


@pytest.mark.parametrize("target", RUNNABLE)
def test_unrolled_code_adds_in_the_order_of_a_loop(target):
    assert_same_sums(lambda x: jax.lax.map(both_sums, x), normal(24, 13), target)


@pytest.mark.parametrize("target", RUNNABLE)
def test_a_sum_of_exponentials_adds_in_the_order_of_a_plain_one(target):
    def sums(x):
        return jnp.exp(x).sum(axis=-1), jax.lax.optimization_barrier(jnp.exp(x)).sum(axis=-1)

    x = normal(24, 1001)
    np.testing.assert_array_equal(*compiled(sums, x, target=target).load()(x))
