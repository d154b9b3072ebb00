"""Tests the tiles, the shared folds and the pieces that short rows get. `test_guard_pages.py` has random modules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.differential.compare import RUNNABLE_TARGETS
from tests.emitters.support import check, compiled, loaded, lower, normal, whole

every_target = pytest.mark.parametrize("target", RUNNABLE_TARGETS)


def with_ties_and_nans(*shape):
    x = whole(*shape)
    return np.where(normal(*shape) > 1.7, np.nan, x).astype(np.float32)


@every_target
@pytest.mark.parametrize("length", [7, 20, 60])
def test_a_search_finds_the_first_of_equals_and_the_first_nan(target, length):
    check(lambda x: (x.argmin(1), x.argmax(1), x.max(1), x.argmax(0)), with_ties_and_nans(203, length), target=target)


def test_so_does_a_search_in_straight_code():
    check(lambda x: lax.map(lambda a: (a.argmax(0), a[0].argmin(), a.min(0)), x), with_ties_and_nans(60, 7, 4))


@pytest.mark.parametrize("target", [RUNNABLE_TARGETS[0], "host", "sm_90"])
@pytest.mark.parametrize("shape", [(8, 2), (64, 3), (40, 50)])
def test_so_does_a_search_whose_loops_follow_the_memory_of_a_transposed_array(target, shape):
    ties, nans = whole(6, *shape), with_ties_and_nans(6, *shape)
    search = loaded(lower(lambda x: lax.map(lambda a: a.T.reshape(-1).argmax(), x), ties), target)
    for x in ties, nans:
        np.testing.assert_array_equal(search(x)[0], x.mT.reshape(6, -1).argmax(1))


def test_positions_that_wrap_around_are_compared():
    def least_position_of_greatest(x):
        def pick(a, b):
            keeps = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
            return jnp.where(keeps, a[0], b[0]), jnp.where(keeps, a[1], b[1])

        return lax.reduce((x, lax.iota(jnp.int8, len(x))), (np.float32(-9), np.int8(127)), pick, [0])[1]

    x = np.ones(250, np.float32)
    assert compiled(least_position_of_greatest, x).load()(x)[0] == -128


@every_target
@pytest.mark.parametrize("length", [17, 40])
def test_a_row_has_the_same_sum_alone_as_among_many(target, length):
    x = normal(100, length)
    (together,), alone = (
        compiled(lambda x: x.sum(1), x, target=target).load()(x),
        compiled(jnp.sum, x[0], target=target),
    )
    np.testing.assert_array_equal(together, [alone.load()(row)[0] for row in x])


@every_target
def test_columns_of_one_array_are_one_kernel(target):
    assert check(lambda x: list(x.T), whole(999, 12), target=target).manifest["launches"] == 1


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4"])
def test_the_stores_of_short_rows_need_no_masks(target):
    artifact = compiled(lambda x, at: x[at], whole(50, 3), whole(1024, dtype=np.int32), target=target)
    assert "masked.store" not in artifact.text("llvm")


@every_target
def test_a_tile_that_starts_before_its_array(target):
    check(lambda x, y: jnp.pad(x, ((3, 2), (5, 0))).T + y, whole(4, 300), whole(305, 9), target=target)


@every_target
def test_a_gather_clamps_each_coordinate_before_it_combines_them(target):
    def function(grids, at):
        points = jax.vmap(lambda grid, at: grid.at[at[:, 0], at[:, 1]].get(mode="clip"))(grids, at)
        return points, grids.at[:, at[0, :, 0], at[0, :, 1], 1].get(mode="clip")

    check(function, normal(2, 5, 3, 3), 2 * whole(2, 40, 2, dtype=np.int32), target=target)


def test_padding_is_left_out_of_a_sum_only_where_it_changes_nothing():
    x = whole(5, 6)
    assert "pad(" not in check(lambda x: jnp.pad(x, ((0, 0), (3, 900))).sum(1), x).text("optimized-hlo")
    check(lambda x: (jnp.pad(x, 2).sum(1), jnp.pad(x, 2, constant_values=1).sum(), jnp.pad(x - 9, 2).max()), x)
    check(lambda x: lax.pad(x, np.float32(0), [(0, 0, 0), (-2, 7, 0)]).sum(1), x)


@every_target
def test_short_rows_times_a_vector_are_a_reduction(target):
    assert "matmul" not in check(jnp.dot, whole(503, 10), whole(10), target=target).text("optimized-hlo")


@every_target
def test_a_scatter_of_gathered_elements(target):
    def function(values, x, rows, columns):
        return jnp.zeros(9).at[rows].add(values * x[columns])

    at = [whole(1003, seed=seed, dtype=np.int32) for seed in (1, 2)]
    check(function, whole(1003), whole(9), *at, target=target)


@pytest.mark.parametrize("target", ["x86-64-v3", "x86-64-v4"])
def test_a_truncated_store_of_one_lane_has_no_mask_for_llvm_to_miscompile(target):
    artifact = compiled(lambda x: x.astype(np.int8), whole(17, dtype=np.int32), target=target)
    assert "masked.store" not in artifact.text("llvm")
