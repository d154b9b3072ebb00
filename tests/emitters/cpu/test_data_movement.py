"""Tests the loops for edges, short axes, small tables, scatters and windows, at sizes that reach them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.differential.compare import RUNNABLE_TARGETS
from tests.emitters.support import check, compiled, normal, whole

lowest_and_best = pytest.mark.parametrize("target", [RUNNABLE_TARGETS[0], "host"])


def indices(low, high, *shape):
    return np.random.default_rng(0).integers(low, high, shape, dtype=np.int32)


@lowest_and_best
def test_loops_with_edges(target):
    def function(line, field):
        shifted = jnp.pad(line[40:], (3, 37)) + jnp.roll(line, 20_000)[::-1]
        stencil = jnp.roll(field, 1, 1) - jnp.roll(field, (2, -19), (0, 1))
        return shifted, (stencil * field).sum(1), jnp.roll(field.reshape(-1, 3), 1, 0) * field[0, :3]

    check(function, whole(50_003), whole(9, 203), target=target)


@lowest_and_best
def test_vectors_that_hold_several_small_matrices(target):
    def function(*batches):
        return [a + a.mT * a[:, :1] + jnp.triu(a) for a in batches]

    check(function, whole(301, 2, 2), whole(301, 3, 3), whole(50, 6, 6), target=target)


@pytest.mark.parametrize("length", [3, 33, 128])
def test_small_tables(length):
    def function(table, rows, at):
        return table[at], jnp.take_along_axis(rows, at[:, :2], 1, mode="clip")

    with jax.enable_x64(True):
        check(function, normal(length), normal(101, length // 2 + 1, dtype=float), indices(0, length, 101, 7))


def test_short_rows_in_blocks():
    check(jax.nn.log_softmax, normal(1003, 10), tolerance=1e-5)


@lowest_and_best
def test_scatters_of_costly_elements_keep_their_order_and_skip_what_lies_outside(target):
    def function(values, at):
        rows, columns = at[..., 0] * 3 % 11 - 1, at[..., 1] // 2
        return jnp.ones((9, 12)).at[rows, columns].set(values * values, mode="drop", wrap_negative_indices=False)

    check(function, normal(403, 3), indices(0, 28, 403, 3, 2), target=target)


def test_a_scatter_whose_updates_are_the_view_that_it_updates():
    def function(x, at):
        rows = x.reshape(4, 6)
        return rows.at[at].set(rows)

    check(function, whole(24), np.array([2, 1, 0, 3], np.int32))


@pytest.mark.parametrize("count", [3, 301])
def test_a_scatter_along_a_batch(count):
    def function(values, at):
        spread = jnp.full((len(values), 9, 11), 2.0).at[:, at[0], at[1]].add(values)
        return spread, jnp.zeros((2, 40, 3, 9, 2)).at[:, :, 1:, at[0]].max(values[:, None, :, None][None])

    check(function, whole(40, count), indices(-2, 11, 2, count))


@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [((7, 5), (1, 2), "SAME"), ((1, 53), (2, 1), "SAME"), ((25, 36), (1, 1), ((3, 0), (40, 2)))],
)
def test_large_windows(window, strides, padding):
    def function(x):
        return [
            lax.reduce_window(x, *reducer, window, strides, padding) for reducer in ((0.0, lax.add), (1.0, lax.max))
        ]

    assert check(function, whole(40, 130)).manifest["launches"] > 1


@pytest.mark.parametrize(
    ("window", "strides", "padding"), [((2, 2), (2, 3), "VALID"), ((3, 3), (2, 1), "SAME"), ((5, 4), (1, 1), "SAME")]
)
def test_the_gradient_of_max_pooling(window, strides, padding):
    def function(x):
        pooled, back = jax.vjp(lambda x: lax.reduce_window(x, -jnp.inf, lax.max, window, strides, padding), x)
        return back(jnp.arange(pooled.size, dtype=float).reshape(pooled.shape))

    check(function, whole(11, 38))


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_division_of_64_bit_lanes_on_both_sides_of_two_to_the_53(dtype):
    rng = np.random.default_rng(0)
    x, y = ((rng.integers(-(2**63), 2**63, 999) >> rng.integers(0, 64, 999)).astype(dtype) for _ in range(2))
    x[:6] = np.array([2**53 - 1, 2**53, 2**53 + 1, -(2**53) - 1, -(2**63), 7]).astype(dtype)
    y[:6] = np.array([3, 1, 1, 1, -1, 0]).astype(dtype)
    with jax.enable_x64(True):
        run = compiled(lambda x, y: (lax.div(x, y), lax.rem(x, y), lax.div(x, dtype(7))), x, y).load()
        np.testing.assert_array_equal(run(x, y), [lax.div(x, y), lax.rem(x, y), lax.div(x, dtype(7))])


def test_the_gradient_of_a_pairwise_sum_stores_no_pairs():
    def energy(x, y):
        return (jnp.exp(-((x[:, None] - y) ** 2).sum(-1)).sum(1) ** 2).sum() / 1e6

    artifact = check(jax.grad(energy, (0, 1)), normal(1200, 3), normal(1001, 3), tolerance=1e-4)
    assert artifact.manifest["arena_bytes"] < 1200 * 1001


def test_long_chains_in_several_vectors():
    def function(key, table, x):
        bits = jax.random.bits(jax.random.wrap_key_data(key), x.shape)
        return bits, (bits >> 20).sum(), jnp.searchsorted(table, x), jnp.searchsorted(table[::7], x)

    check(function, np.uint32([1, 2]), np.sort(normal(300)), normal(1003))


@pytest.mark.parametrize(("window", "padding"), [((2, 3), "VALID"), ((4, 6), "SAME"), ((3, 3), "SAME")])
def test_the_gradient_of_sum_pooling(window, padding):
    check(jax.grad(lambda x: (lax.reduce_window(x, 0.0, lax.add, window, (2, 3), padding) ** 2).sum()), whole(11, 38))


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.complex64])
def test_a_scatter_that_threads_share_by_halves_of_its_target(dtype):
    def function(grid, at, values):
        return jnp.ones_like(grid).at[at[0], at[1]].set(values), grid.at[at[1], at[0]].add(values)

    with jax.enable_x64(True):
        check(function, whole(131, 133, dtype=dtype), indices(-140, 140, 2, 5503, 3), whole(5503, 3, dtype=dtype))


@pytest.mark.parametrize("dims", [(12, 3001), (3001, 12), (9, 17), (5, 90, 101), (20_000, 7)])
def test_transposes_whose_tiles_overhang_the_array(dims):
    check(lambda x: x.T.reshape(-1), whole(*dims))


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_a_gather_whose_offsets_have_few_bits(target):
    check(lambda x: jnp.broadcast_to(x, (7, 16, 8)).reshape(-1)[39:855], whole(16, 8, dtype=np.int32), target=target)
