"""Tests each CPU schedule at sizes that need several blocks, ragged ends and several threads.

Most inputs are small whole numbers, whose sums are exact in any order.
"""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax

import emitters
from tests.differential.compare import RUNNABLE_TARGETS
from tests.emitters.support import check, compiled, loaded, lower, normal, whole

every_target = pytest.mark.parametrize("target", RUNNABLE_TARGETS)


@every_target
@pytest.mark.parametrize(
    ("m", "k", "n"), [(131, 67, 203), (7, 4999, 70), (300, 2500, 33), (2, 300, 128), (1, 500, 301), (401, 77, 3)]
)
def test_matmul_in_every_orientation(target, m, k, n):
    def products(a, b, a_t, b_t):
        return a @ b, a_t.T @ b + 1, (a @ b_t.T).T

    check(products, whole(m, k), whole(k, n), whole(k, m), whole(n, k), target=target)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.float16, ml_dtypes.bfloat16])
def test_matmul_of_narrow_types_accumulates_in_the_wide_type(dtype):
    wide = np.int32 if np.issubdtype(dtype, np.integer) else np.float32
    a, b = whole(3, 37, 600, dtype=dtype), whole(3, 600, 41, dtype=dtype)
    check(lambda a, b: jnp.matmul(a, b, preferred_element_type=wide), a, b)


@pytest.mark.parametrize("layout", [("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")])
@pytest.mark.parametrize(("stride", "groups"), [(1, 1), (2, 2), (1, 12)])
def test_convolution_and_its_gradients(layout, stride, groups):
    image = {"N": 3, "H": 29, "W": 23, "C": 12}
    kernel = {"H": 3, "W": 3, "I": 12 // groups, "O": 24}

    def output_and_gradients(x, w):
        y, back = jax.vjp(
            lambda *xw: lax.conv_general_dilated(*xw, (stride, 1), "SAME", None, None, layout, groups), x, w
        )
        return y, back(jnp.sign(y))

    check(output_and_gradients, whole(*map(image.get, layout[0])), whole(*map(kernel.get, layout[1])))


@every_target
def test_the_gradient_of_a_grouped_pointwise_convolution(target):
    """The kernel is read through a reshape, which wraps around for the lanes past a group's 15 features."""

    def loss(x, w):
        return (lax.conv_general_dilated(x, w, (1, 1), "VALID", feature_group_count=2) ** 2).sum()

    check(jax.grad(loss), whole(1, 30, 5, 7), whole(10, 15, 1, 1), target=target)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((200003,), 0),
        ((3001, 37), 0),
        ((70001, 3), 0),
        ((3, 70001), 1),
        ((9, 20, 31, 31), (0, 2, 3)),
        ((1031, 2, 17), (0, 1)),
    ],
)
def test_long_reductions_apply_their_initial_value_once(shape, axes):
    x = whole(*shape)
    (got,) = compiled(lambda x: lax.reduce(x, np.float32(7), lax.add, np.atleast_1d(axes).tolist()), x).load()(x)
    np.testing.assert_array_equal(got, x.sum(axes) + 7)


@pytest.mark.parametrize(
    ("shape", "function"),
    [
        ((1 << 22,), lambda x: x.sum()),
        ((1 << 18, 16), lambda x: x.sum(0)),
        ((16, 1 << 16), lambda x: x.T.sum(0)),
        ((1 << 20,), lambda x: x @ x),
        ((1 << 17, 8), lambda x: x.T @ x),
        ((1 << 20,), lambda x: x.cumsum()),
    ],
)
def test_long_sums_keep_their_precision(shape, function):
    x = np.full(shape, 0.1, np.float32)
    np.testing.assert_allclose(compiled(function, x).load()(x)[0], function(x.astype(np.float64)), rtol=2e-5)


@every_target
@pytest.mark.parametrize(("shape", "axis"), [((5, 1000), 1), ((100003,), 0), ((1009, 40), 0), ((9, 5), 1)])
def test_argmax_takes_the_first_of_ties_and_of_nans(target, shape, axis):
    ties = whole(*shape)
    nans = np.where(ties == 4, np.nan, ties)
    run = compiled(lambda x: jnp.argmax(x, axis), ties, target=target).load()
    for x in (ties, nans):
        np.testing.assert_array_equal(run(x)[0], x.argmax(axis))


@pytest.mark.parametrize(("shape", "axis"), [((70, 1001), 1), ((301, 70), 0), ((3, 50, 5), 1), ((40, 3), 1)])
def test_scans(shape, axis):
    check(lambda x: (lax.cumsum(x, axis), lax.cummax(x, axis, reverse=True)), whole(*shape))


@pytest.mark.parametrize("target", ["host", "sm_90"])
@pytest.mark.parametrize(("shape", "axis"), [((3, 150), 1), ((41, 19), 0)])
def test_a_backward_scan_keeps_the_order_of_its_terms(target, shape, axis):
    def compose(first, second):
        """Compose two maps x -> ax + b. This is exactly associative, because integers wrap, but is not commutative."""
        return first[0] * second[0], first[1] * second[0] + second[1]

    def suffixes(a, b):
        window = [size if at == axis else 1 for at, size in enumerate(shape)]
        return lax.reduce_window((a, b), (1, 0), compose, window, (1, 1), [(0, size - 1) for size in window])

    # The numbers are odd, so that no product wraps around to zero.
    maps = np.random.default_rng(0).integers(-99, 99, (2, *shape), np.int32) | 1
    artifact = compiled(suffixes, *maps, target=target)
    assert "prefix-scan" in artifact.text("optimized-hlo")
    run = loaded(lower(suffixes, *maps), target)
    want = lax.associative_scan(lambda later, earlier: compose(earlier, later), (*maps,), reverse=True, axis=axis)
    np.testing.assert_array_equal(run(*maps), want)


def test_cumlogsumexp_takes_linear_work_backward():
    artifact = check(lambda x: lax.cumlogsumexp(x, 1, reverse=True), normal(5, 3000), tolerance=1e-5)
    assert "prefix-scan" in artifact.text("optimized-hlo")


@every_target
@pytest.mark.parametrize(("shape", "axis"), [((1,), 0), ((300, 13), 1), ((190, 9), 0), ((7, 1000), 1), ((70001,), 0)])
def test_sorts_are_stable_with_nans_and_zeros(target, shape, axis):
    x = np.where(whole(*shape) == 4, np.nan, whole(*shape, seed=1) * np.round(normal(*shape), 1)).astype(np.float32)
    second = whole(*shape, dtype=np.int8)
    check(
        lambda x, y: (jnp.argsort(x, axis), jnp.argsort(y, axis, descending=True), lax.sort((y, x), axis, num_keys=2)),
        x,
        second,
        target=target,
    )


def test_a_sort_by_an_invalid_comparator_is_still_a_permutation():
    module = """always { a = s32[] parameter(0)  b = s32[] parameter(1)  ROOT t = pred[] compare(a, b), direction=NE }
    ENTRY e { x = s32[1001] parameter(0)  ROOT s = s32[1001] sort(x), dimensions={0}, to_apply=always }"""
    assert sorted(emitters.compile(module).load()(np.arange(1001, dtype=np.int32))[0]) == list(range(1001))


@every_target
@pytest.mark.parametrize(("length", "k"), [(8, 2), (31, 17), (32, 31), (5000, 40), (300, 200)])
def test_top_k(target, length, k):
    check(lambda x, y: (lax.top_k(x, k), lax.top_k(y, k)), whole(37, length), normal(5, length), target=target)


@every_target
@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32])
def test_transposes(target, dtype):
    check(
        lambda x, y: (x.T + 1, y.transpose(2, 0, 1)),
        whole(301, 203, dtype=dtype),
        whole(5, 33, 19, dtype=dtype),
        target=target,
    )


@every_target
@pytest.mark.parametrize("inner", [2, 3, 4, 5, 7])
def test_short_innermost_axes(target, inner):
    def function(x, y):
        columns = [x[:, at] * at for at in range(inner)]
        pooled = lax.reduce_window(y, -jnp.inf, lax.max, (3,), (inner,), "SAME")
        return x * x.sum(1, keepdims=True), jnp.stack(columns[::-1], 1), pooled

    check(function, whole(20011, inner), whole(5003), target=target)


def test_matmul_with_few_results_and_a_long_sum():
    check(lambda x, y: x.T @ y, whole(20011, 23), whole(20011, 9))


def test_a_ragged_store_of_one_byte_leaves_its_neighbours_unchanged():
    module = """ENTRY e {
      x = s8[4,40] parameter(0)  y = f32[4,33] parameter(1)  zero = s32[] constant(0)
      narrow = s8[4,33] convert(y)  ROOT r = s8[4,40] dynamic-update-slice(x, narrow, zero, zero)
    }"""
    (got,) = emitters.compile(module).load()(np.full((4, 40), 9, np.int8), np.ones((4, 33), np.float32))
    assert got.tolist() == [[1] * 33 + [9] * 7] * 4


def test_a_concatenation_of_many_pieces_shares_one_kernel():
    artifact = check(lambda xs: jnp.stack(xs, 1), [whole(50, 3, seed=seed) for seed in range(40)])
    assert artifact.manifest["kernels"] <= 2


def test_indices_past_two_to_the_31():
    module = """add { a = s64[] parameter(0)  b = s64[] parameter(1)  ROOT s = s64[] add(a, b) }
    ENTRY e {
      x = u8[2147483748] parameter(0)  start = s64[] parameter(1)  at = s64[40] parameter(2)
      tail = u8[100] slice(x), slice={[2147483648:2147483748]}
      window = u8[50] dynamic-slice(x, start), dynamic_slice_sizes={50}
      picked = u8[40] gather(x, at), offset_dims={}, collapsed_slice_dims={0}, start_index_map={0},
        index_vector_dim=1, slice_sizes={1}
      spread = u8[33] slice(x), slice={[5:2147483748:67108864]}
      ROOT t = (u8[100], u8[50], u8[40], u8[33]) tuple(tail, window, picked, spread)
    }"""
    x = np.zeros(2**31 + 100, np.uint8)  # Only the pages that are touched take any memory.
    x[-200:] = np.arange(200)
    at = np.arange(40) * 3 + 2**31 - 50
    for got, want in zip(
        emitters.compile(module).load()(x, 2**31 - 10, at), (x[-100:], x[-110:-60], x[at], x[5 :: 2**26])
    ):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("rows", [40000, 40003])
def test_a_scatter_of_many_updates_into_a_small_array(rows):
    ids = np.random.default_rng(0).integers(-3, 40, rows, dtype=np.int32)
    check(
        lambda table, x, ids: (table.at[ids].add(x), table[:, 0].at[ids].max(x[:, 1])),
        whole(37, 5),
        whole(rows, 5),
        ids,
    )
