"""Tests the GPU's attention as executed PTX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import emitters
from emitters.gpu import backend
from tests.emitters.attention import attend, causal, count, heads
from tests.emitters.gpu.assemble import assemble
from tests.emitters.gpu.support import counted, lower_for_gpu
from tests.emitters.support import normal

BF16 = jnp.bfloat16


def _fused(function, *arguments, tolerance=2**-7):
    assert count(emitters.compile(lower_for_gpu(function, *arguments), "sm_90")) == 1
    return counted(function, *arguments, tolerance=tolerance)


@pytest.mark.parametrize("dtype", [BF16, np.float16])
def test_every_step_rounds_as_the_module_says(dtype):
    """The scores are exact, and the values pick out single weights, so every bit must be the evaluator's."""
    q, k, _ = (np.round(x).astype(dtype) for x in heads(1, 2, 40, 64, 16))
    v = np.broadcast_to(np.eye(64, dtype=dtype), (1, 2, 64, 64))
    assert _fused(attend, q, k, v, tolerance=0).bank_conflicts == 0


@pytest.mark.parametrize("sizes", [(17, 19, 7, 5), (70, 100, 80, 24), (33, 66, 128, 128)])
def test_ragged_sizes_under_a_causal_mask(sizes):
    def function(q, k, v, bias):
        scores = jnp.einsum("bhqd,bhkd->bhqk", q, k, preferred_element_type=np.float32) / 8 + bias
        return jax.nn.softmax(causal(scores)).astype(BF16) @ v

    assert _fused(function, *heads(1, 2, *sizes, dtype=BF16), normal(*sizes[:2])).bank_conflicts == 0


def test_grouped_heads_with_a_residual():
    def function(q, k, v):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, return_residual=True)

    _fused(function, *(normal(1, 40, number, 16, seed=seed).astype(BF16) for seed, number in enumerate((4, 2, 2))))


def test_transposed_keys_and_values_with_dropout():
    def function(q, k, v, keep):
        return jnp.where(keep, jax.nn.softmax(q @ k), 0) @ v.mT

    q, k, v = (np.round(x) for x in heads(1, 1, 48, 40, 16, dtype=BF16))
    _fused(function, q, k.mT.copy(), v.mT.copy(), normal(48, 40) > -1, tolerance=2**-6)


def test_hidden_keys_cost_less_and_still_spread_infinities():
    def function(q, k, v, keep):
        return attend(q, k, v, lambda s: jnp.where(keep, s, -jnp.inf))

    q, k, v = heads(1, 1, 128, 128, 16, dtype=BF16)
    everything = _fused(function, q, k, v, np.ones((128, 128), bool))
    keep = np.tri(128, dtype=bool)
    keep[5], v[0, 0, 120, 3] = False, np.inf
    assert _fused(function, q, k, v, keep).instructions < 0.9 * everything.instructions


def test_on_one_thread(monkeypatch):
    monkeypatch.setattr(backend, "_MAX_SERIAL_ELEMENTS", 1 << 20)

    def function(q, k, v):
        return jax.lax.while_loop(lambda x: x[0, 0, 0, 0] > 3, lambda x: attend(x, k, v, causal), q)

    q, k, v = heads(1, 1, 16, 16, 4, dtype=BF16)
    q[0, 0, 0, 0] = 4
    assert _fused(function, q, k, v).matrix_instructions == 0


@pytest.mark.parametrize(("depth", "target"), [(64, "sm_80"), (128, "sm_90")])
def test_memory_is_linear_in_the_length_and_nothing_spills(depth, target):
    shape = jax.ShapeDtypeStruct((1, 8192, 4, depth), BF16)
    module = lower_for_gpu(lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=True), shape, shape, shape)
    artifact = emitters.compile(module, target)
    assert artifact.manifest["arena_bytes"] < 5 * shape.size
    assert assemble(artifact) == 0
