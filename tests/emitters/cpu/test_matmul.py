"""Tests the forms that the CPU gives to narrow products and convolutions. The inputs' sums are exact in any order."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from emitters.cpu.matmul import lowering
from emitters.passes import dilation
from tests.differential.compare import RUNNABLE_TARGETS
from tests.emitters.support import check, compiled, whole

FIRST, LAST = ("NCHW", "OIHW", "NCHW"), ("NHWC", "HWIO", "NHWC")


def microkernels(artifact):
    return set(re.findall(r"define void @(\w+)_microkernel", artifact.text("llvm")))


def multiplications(artifact):
    """Return how many products the artifact's matmuls sum."""
    dims, total = {}, 0
    for name, sizes, operation in re.findall(r"(%\S+) = \w+\[([\d,]+)\] (.*)", artifact.text("optimized-hlo")):
        dims[name] = list(map(int, sizes.split(",")))
        if found := re.match(r"matmul\((%\w+), .*depth=(\d+)", operation):
            total += np.prod(dims[name]) * np.prod(dims[found[1]][-int(found[2]) :])
    return total


@pytest.mark.parametrize(
    ("equation", "left", "right", "form"),
    [
        ("mk,nk->mn", (3, 301), (37, 301), "inner"),  # Both operands are read in place.
        ("mk,kn->mn", (101, 4999), (4999, 3), "inner"),  # The right one is packed, in several slabs.
        ("mk,k->m", (53, 203), (203,), "inner"),
        ("km,kn->mn", (77, 45), (77, 2), "outer"),  # The operands are swapped, and the last vector overlaps.
        ("mk,kn->mn", (2, 530), (530, 523), "outer"),  # The right operand is streamed, a few rows at a time.
        ("bmk,bkn->bmn", (9, 7, 9), (9, 9, 5), "outer"),
        ("mk,kn->mn", (301, 300), (300, 128), "outer"),  # The last tile overlaps, and stores the result itself.
    ],
)
def test_narrow_products(equation, left, right, form):
    a, b = whole(*left), whole(*right)
    for target in RUNNABLE_TARGETS[-2:]:
        artifact = compiled(lambda a, b: jnp.einsum(equation, a, b), a, b, target=target)
        np.testing.assert_array_equal(artifact.load()(a, b)[0], np.einsum(equation, a, b))
    # The forms are those of AVX2, whatever this machine runs.
    artifact = compiled(lambda a, b: jnp.einsum(equation, a, b), a, b, target="x86-64-v3")
    assert microkernels(artifact) == {form}


@pytest.mark.parametrize(("equation", "depth"), [("bkm,bkn->bmn", 300), ("bkm,bkn->bnm", 2100)])
def test_a_transposed_left_operand_is_packed(equation, depth):
    artifact = check(partial(jnp.einsum, equation), whole(2, depth, 131), whole(2, depth, 133))
    assert "materialize" in artifact.text("optimized-hlo")


@pytest.mark.parametrize(
    ("layout", "image", "kernel", "stride", "groups"),
    [
        (FIRST, (2, 1, 21, 37), (1, 1, 5, 4), 1, 1),
        (FIRST, (1, 3, 30, 70), (3, 1, 3, 5), 2, 3),
        (LAST, (1, 19, 35, 3), (3, 3, 3, 2), 1, 1),
    ],
)
def test_filters_of_few_channels_and_their_gradients(layout, image, kernel, stride, groups):
    def output_and_gradients(x, w):
        y, back = jax.vjp(
            lambda *xw: lax.conv_general_dilated(*xw, (1, stride), "SAME", None, None, layout, groups), x, w
        )
        return y + 1, back(jnp.sign(y))

    assert microkernels(check(output_and_gradients, whole(*image), whole(*kernel))) == {"inner", "outer"}


@pytest.mark.parametrize(
    ("image", "kernel", "groups"), [((2, 3, 13, 37), (3, 1, 11, 10), 3), ((1, 2, 7, 6, 20), (1, 2, 2, 5, 5), 1)]
)
def test_a_large_filter_takes_two_rows_at_a_time(monkeypatch, image, kernel, groups):
    monkeypatch.setattr(lowering, "_LEAST_PAIRED_PRODUCTS", 0)
    strides = (1,) * (len(image) - 2)
    convolve = partial(lax.conv_general_dilated, window_strides=strides, padding="SAME", feature_group_count=groups)
    assert check(convolve, whole(*image), whole(*kernel)).text("optimized-hlo").count(" matmul(") == 2


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_narrow_integers_are_multiplied_in_pairs_over_their_whole_range(target):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-(1 << 15), 1 << 15, (19, 45), np.int16), rng.integers(-(1 << 15), 1 << 15, (45, 37), np.int16)
    a[0], b[:, 0] = -(1 << 15), -(1 << 15)
    artifact = compiled(lambda a, b: jnp.matmul(a, b, preferred_element_type=np.int32).T, a, b, target=target)
    np.testing.assert_array_equal(artifact.load()(a, b)[0], (a.astype(np.int32) @ b.astype(np.int32)).T)
    assert ("pmadd" in artifact.text("llvm")) == target.startswith("x86")


def transposed(taps, dilations, strides=(1, 1), kernel_dilations=(1, 1)):
    padding = ((taps[0] - 1, 1), (-1, taps[1]))
    return lambda x, w: lax.conv_general_dilated(x, w, strides, padding, dilations, kernel_dilations, LAST, 2)


@pytest.mark.parametrize(
    ("taps", "dilations", "strides", "kernel_dilations"),
    [((4, 4), (2, 2), (1, 1), (1, 1)), ((3, 2), (2, 3), (1, 1), (1, 1)), ((4, 3), (3, 2), (2, 1), (1, 2))],
)
def test_a_dilated_input_is_convolved_without_its_zeros(monkeypatch, taps, dilations, strides, kernel_dilations):
    monkeypatch.setattr(dilation, "_LEAST_SAVING", 0)
    function, x, w = transposed(taps, dilations, strides, kernel_dilations), whole(2, 13, 14, 8), whole(*taps, 4, 32)
    with_zeros = jax.eval_shape(function, x, w).size * w[..., 0].size
    assert 0 < multiplications(check(function, x, w)) < with_zeros / 3


def test_an_infinity_reaches_only_the_outputs_whose_windows_hold_it(monkeypatch):
    monkeypatch.setattr(dilation, "_LEAST_SAVING", 0)
    x, w = whole(1, 9, 9, 8), np.ones((3, 3, 4, 16), np.float32)
    x[0, 4, 4, 0] = np.inf
    (y,) = compiled(transposed((3, 3), (2, 2)), x, w).load()(x, w)
    assert (np.isposinf(y).sum(), np.isnan(y).sum()) == (3 * 3 * 8, 0)


def recurrence(change):
    def run(w, u, xs):
        def step(state, x):
            h, w = state
            return (jnp.sign(h @ w.T + x @ u), change(w)), None

        return lax.scan(step, (jnp.zeros((3, 37)), w), xs)[0][0]

    return run


@pytest.mark.parametrize(("change", "packed"), [(lambda w: w, 2), (jnp.negative, 1)])
def test_a_loop_s_invariant_weights_are_packed_before_it(change, packed):
    artifact = check(recurrence(change), whole(37, 37), whole(21, 37), whole(30, 3, 21))
    steps = artifact.text("optimized-hlo").partition("ENTRY")[2]
    before, _, inside = steps.partition("while")
    assert (before.count("materialize"), inside.count("materialize")) == (packed, 0)
