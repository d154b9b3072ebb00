"""Tests the sorts by keys, bit for bit, at lengths that reach counting, the network, the radix sort and parts."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax

from tests.differential.compare import RUNNABLE_TARGETS
from tests.emitters.support import compiled, normal, whole

LONG = 20_011


def assert_same_bits(got, want):
    np.testing.assert_array_equal(got.view(np.uint8), np.ascontiguousarray(want).view(np.uint8))


@pytest.mark.parametrize("target", RUNNABLE_TARGETS[-2:])
@pytest.mark.parametrize("shape", [(170, 25), (4, 1100), (LONG,)])
def test_a_sort_keeps_the_order_of_zeros_and_of_nans(target, shape):
    plain = normal(*shape)
    odd = np.choose(whole(*shape, dtype=int) + 4, [0.0, -0.0, np.nan, -np.nan, -np.inf, *[plain] * 4]).astype("f")
    run = compiled(lambda x: (jnp.sort(x), jnp.argsort(x)), plain, target=target).load()
    for x in plain, odd, np.sort(plain), np.ones_like(plain), np.minimum(plain, -2):
        order = np.argsort(x, stable=True)
        values, positions = run(x)
        assert_same_bits(values, np.take_along_axis(x, order, -1))
        np.testing.assert_array_equal(positions, order)


@pytest.mark.parametrize("dtype", [np.int16, np.uint64, ml_dtypes.bfloat16, np.float64])
def test_values_of_each_type_are_rebuilt_from_their_keys(dtype):
    x = np.random.default_rng(0).integers(256, size=LONG * np.dtype(dtype).itemsize, dtype=np.uint8).view(dtype)
    x = np.where(x == x, x, x[:1]) if dtype is not ml_dtypes.bfloat16 else normal(LONG, dtype=dtype)
    with jax.enable_x64(True):
        (got,) = compiled(jnp.sort, x).load()(x)
    assert_same_bits(got, np.sort(x, stable=True))


@pytest.mark.parametrize("shape", [(9, 40), (2, 700), (LONG,)])
def test_keys_that_need_several_words(shape):
    keys = [whole(*shape, seed=seed, dtype=dtype) for seed, dtype in enumerate([np.int8, "f", np.int32, np.int16])]
    artifact = compiled(
        lambda *keys: lax.sort((*keys, lax.broadcasted_iota(int, shape, len(shape) - 1)), num_keys=4), *keys
    )
    assert "radix_sort" in artifact.text("llvm") or shape[-1] < 100
    np.testing.assert_array_equal(artifact.load()(*keys)[-1], np.lexsort(keys[::-1]))


@pytest.mark.parametrize("target", [RUNNABLE_TARGETS[0], "host"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("shape", [(3, 257), (LONG,)])
def test_bytes_are_tallied(target, dtype, shape):
    x = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8).view(dtype)
    artifact = compiled(lambda x: (jnp.sort(x), jnp.sort(x, descending=True)), x, target=target)
    assert "tally_sort" in artifact.text("llvm")
    for values in x, x // 100:
        rising, falling = artifact.load()(values)
        assert_same_bits(rising, np.sort(values))
        assert_same_bits(falling, np.sort(values)[..., ::-1])
