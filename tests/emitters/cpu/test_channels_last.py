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


def pool(x):
    return lax.reduce_window(x, -np.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), "SAME")


def test_the_layout_passes_through_a_dense_layer_and_into_a_loop():
    def block(x, w):
        y = convolve(x, w).transpose(0, 2, 3, 1) @ w[:, :, 0, 0] % 5
        return convolve(y.transpose(0, 3, 1, 2) + x.argmax(1, keepdims=True), w) % 7

    check(lambda x, w: lax.fori_loop(0, 9, lambda _, y: block(y, w), x), whole(*IMAGE), whole(*FILTER))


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

    arguments = np.sign(whole(4, CHANNELS, 14, 18)), np.sign(whole(*FILTER)), whole(CHANNELS, 1, 3, 3)
    assert check(jax.grad(loss, (0, 1, 2)), *arguments).text("optimized-hlo").count("is_lanewise") == 3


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
