"""Tests that a channels-first network is computed channels last. The inputs' sums are exact in any order."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from emitters.hlo.builder import HloArray, parameter
from emitters.hlo.shapes import F32, ArrayShape
from emitters.passes.axis_orders import operand_order, result_order
from tests.emitters.support import check, whole

CHANNELS = 16
IMAGE, FILTER = (2, CHANNELS, 6, 10), (CHANNELS, CHANNELS, 3, 3)


def convolve(x, w, stride=1, groups=1):
    return lax.conv_general_dilated(x, w, (stride, stride), "SAME", feature_group_count=groups)


def iota(dims):
    return lax.broadcasted_iota(np.float32, dims, 2)


def pool(x):
    return lax.reduce_window(x, -np.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), "SAME")


def last_in_window(x, window):
    """Reduce by a function that depends on the order in which it meets a window's elements."""
    return lax.reduce_window(x, np.float32(0), lambda a, b: jnp.where(b > 0, b, a), window, (1,) * 4, "VALID")


def in_groups(x):
    groups = x.reshape(2, 4, CHANNELS // 4, -1)
    return (groups - groups.max((2, 3), keepdims=True)).reshape(x.shape)


BETWEEN_LAYERS = {
    "statistics": lambda x: x - x.max((0, 2, 3), keepdims=True) + x.min(1, keepdims=True) + x.sum(2, keepdims=True) % 3,
    "pooling": pool,
    "ordered window": lambda x: last_in_window(x, (1, 1, 2, 3)) + last_in_window(x, (1, 2, 2, 3)).max(1, keepdims=True),
    "groups": in_groups,
    "groups, flattened": lambda x: jnp.sort(x.reshape(2, 4, -1)).reshape(x.shape),
    "shuffle": lambda x: x.reshape(2, 2, -1, 6, 10).swapaxes(1, 2).reshape(x.shape),
    "movement": lambda x: jnp.pad(jnp.concatenate([x[:, 1::2, ::-1], x[:, ::2]], 1), [(0, 0), (0, 0), (1, 2), (3, 0)]),
    "positions": lambda x: x + x.argmax(1, keepdims=True) + iota(x.shape),
    "dense": lambda x: (x.transpose(0, 2, 3, 1) @ whole(CHANNELS, CHANNELS)).transpose(0, 3, 1, 2) % 5,
    "loop": lambda x: lax.fori_loop(0, 9, lambda _, y: convolve(convolve(y, iota(FILTER) % 3), iota(FILTER)) % 7, x),
}


@pytest.mark.parametrize("between", BETWEEN_LAYERS)
def test_the_layout_passes_through_other_operations(between):
    def network(x, w):
        y = convolve(x, w)
        return convolve(BETWEEN_LAYERS[between](y), w), y

    check(network, whole(*IMAGE), whole(*FILTER))


def test_a_residual_block_needs_no_transposes_and_has_its_work_in_epilogues():
    def network(x, w, shift):
        x = jnp.maximum(convolve(x, w) + shift, 0)
        return pool(jnp.maximum(x + convolve(jnp.sign(convolve(x, w)), w) * shift, 0)).sum((2, 3))

    listing = check(network, whole(*IMAGE), whole(*FILTER), whole(CHANNELS, 1, 1)).text("optimized-hlo")
    assert "f32[2,6,10,16] maximum(" in listing
    assert not re.search(r"f32\[2,16,6,10\] (?!parameter)", listing)


def test_a_training_step_has_the_same_gradients():
    def loss(x, w, depthwise):
        y = pool(jnp.maximum(convolve(x, w), 0))
        return abs(convolve(convolve(y, depthwise, groups=CHANNELS), w, stride=2)).sum()

    check(jax.grad(loss, (0, 1, 2)), np.sign(whole(*IMAGE)), np.sign(whole(*FILTER)), whole(CHANNELS, 1, 3, 3))


@pytest.mark.parametrize("dims", [(6, 4), (2, 3, 4), (2, 1, 12, 1), (4, 6), (1, 2, 3, 2, 2), (24,)])
def test_an_order_that_crosses_a_reshape_keeps_the_bytes(dims):
    logical = np.arange(24).reshape(2, 3, 1, 4)
    reshape = HloArray(parameter(0, ArrayShape(F32, logical.shape))).reshape(dims).instruction
    crossed = {order: new for order in itertools.permutations(range(4)) if (new := result_order(reshape, order))}
    assert (0, 1, 2, 3) in crossed
    for order, new in crossed.items():
        stored = logical.reshape(dims).transpose(new).ravel()
        np.testing.assert_array_equal(logical.transpose(order).ravel(), stored)
        np.testing.assert_array_equal(logical.transpose(operand_order(reshape, new)).ravel(), stored)
