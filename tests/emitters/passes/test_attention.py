"""Attention is recognised however it is written, and what only resembles it is left alone."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

from tests.emitters.attention import LOWEST, attend, causal, checked, count, heads, with_gradients
from tests.emitters.attention import small_sizes_are_fused as small_sizes_are_fused
from tests.emitters.support import compiled, normal

pytestmark = pytest.mark.usefixtures("small_sizes_are_fused")

Q, K, V = heads(2, 4, 18, 20, 8, 12)
BIAS = normal(4, 18, 20)
KEEP = normal(2, 1, 18, 20) > -0.5
KEEP[0, 0, 3] = False


def safe_softmax(s):
    return jnp.where((s == -jnp.inf).all(-1, keepdims=True), 0, jax.nn.softmax(s))


def through_three_dimensions(q, k, v, bias):
    """PyTorch's `matmul` flattens the batch around each product."""
    s = (q.reshape(8, 18, 8) @ k.mT.reshape(8, 8, 20)).reshape(2, 4, 18, 20)
    return (jax.nn.softmax(s / 3 + bias).reshape(8, 18, 20) @ v.reshape(8, 20, 12)).reshape(2, 4, 18, 12)


def grouped_by_reshaping(q, k, v, bias):
    s = jnp.einsum("bgqd,bgkd->bgqk", q.reshape(2, 2, 36, 8), k[:, :2]).reshape(2, 4, 18, 20)
    return jnp.einsum("bgrqk,bgkd->bqgrd", jax.nn.softmax(s + bias).reshape(2, 2, 2, 18, 20), v[:, :2])


def dividing_last(q, k, v):
    s = q @ k.mT
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return e @ v / e.sum(-1, keepdims=True)


def with_log_sum_exp(q, k, v, keep):
    s = jnp.where(keep, q @ k.mT, -jnp.inf)
    return jax.nn.softmax(s) @ v, jax.nn.logsumexp(s, -1)


def in_a_loop(q, k, v):
    return jax.lax.scan(lambda x, _: (attend(x, k, v[..., :8], causal), None), q, length=3)[0]


FORMS = {
    "scaled operands": (lambda q, k, v: jax.nn.softmax((q * 0.5) @ (k.mT * 0.7)) @ v,),
    "keys first": (lambda q, k, v: v.mT @ jax.nn.softmax(k @ q.mT, axis=-2),),
    "one head": (lambda q, k, v: attend(q[0, 0], k[0, 0], v[0, 0]),),
    "one key head": (lambda q, k, v: jax.nn.softmax(q @ k[0, 0].T) @ v[0, 0],),
    "repeated key heads": (lambda q, k, v: attend(q, *(jnp.repeat(x[:, :2], 2, 1) for x in (k, v))),),
    "added mask": (lambda q, k, v, keep: attend(q, k, v, lambda s: s + jnp.where(keep, 0, LOWEST)), KEEP),
    "soft cap": (lambda q, k, v, bias: attend(q, k, v, lambda s: causal(jnp.tanh(s / 2) * 2 + bias)), BIAS),
    "any function": (lambda q, k, v: attend(q, k, v, lambda s: s * jnp.sin(s)),),
    "bias from a product": (lambda q, k, v: attend(q, k, v, lambda s: s + (q * q) @ k.mT),),
    "dropout": (lambda q, k, v, keep: attend(q, k, v, weight=lambda p: jnp.where(keep, p / 0.9, 0)), KEEP),
    "safe softmax": (
        lambda q, k, v, keep: attend(q, k, v, lambda s: jnp.where(keep, s, -jnp.inf), softmax=safe_softmax),
        KEEP,
    ),
    "softmax where": (lambda q, k, v, keep: attend(q, k, v, softmax=partial(jax.nn.softmax, where=keep)), KEEP),
    "three dimensions": (through_three_dimensions, BIAS),
    "grouped by reshaping": (grouped_by_reshaping, BIAS),
    "dividing last": (dividing_last,),
    "log-sum-exp": (with_log_sum_exp, KEEP),
    "in a loop": (in_a_loop,),
    "flax": (
        lambda q, k, v, keep: linen.dot_product_attention(*(x.swapaxes(1, 2) for x in (q, k, v)), mask=keep),
        KEEP,
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_forms(name):
    function, *others = FORMS[name]
    assert count(checked(function, Q, K, V, *others)) == 1


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (jnp.bfloat16, 2**-7)])
def test_jax_attention_with_grouped_heads_and_a_residual(dtype, tolerance):
    def function(q, k, v):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True, local_window_size=(5, 0), return_residual=True)

    q, k, v = (normal(2, 18, count, 8, seed=seed).astype(dtype) for seed, count in enumerate((6, 2, 2)))
    artifact = checked(function, q, k, v, tolerance=tolerance)
    assert (count(artifact), count(artifact, "matmul")) == (1, 0)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_a_narrow_softmax_rounds_at_every_step(dtype):
    """The scores are exact, and the values pick out single weights, so every bit must be the evaluator's."""
    q, k = (np.round(x).astype(dtype) for x in (Q, K[:, :, :16]))
    v = np.broadcast_to(np.eye(16, dtype=dtype), (2, 4, 16, 16))
    assert count(checked(attend, q, k, v, tolerance=0)) == 1


def test_a_result_that_becomes_the_scores_of_another():
    checked(lambda q, k, v: jax.nn.softmax(attend(q, k, v)) @ k[:, :, :12], Q, K, V)


def test_a_result_that_becomes_the_bias_of_another():
    def function(q, k, v):
        return attend(q, k[:, :, :12], v[:, :, :12], lambda s: s + attend(q, k, v).swapaxes(0, 1).reshape(s.shape))

    artifact = checked(function, Q, K, V)
    assert (count(artifact), count(artifact, "matmul")) == (2, 0)


def test_the_result_is_stored_in_the_order_that_its_user_wants():
    artifact = checked(lambda q, k, v: attend(q, k, v).swapaxes(1, 2).reshape(2, 18, 48), Q, K, V)
    assert artifact.manifest["launches"] == 1


@pytest.mark.parametrize(
    "name",
    ["scaled operands", "keys first", "repeated key heads", "soft cap", "dropout", "grouped by reshaping", "flax"],
)
def test_gradients(name):
    function, *others = FORMS[name]
    artifact = checked(with_gradients(function), Q, K, V, *others)
    assert [count(artifact, opcode) for opcode in ("attention", "attention-gradient", "matmul")] == [1, 1, 0]


def test_the_gradient_of_jax_attention_in_bfloat16():
    q, k, v = (normal(2, 18, count, 8, seed=seed).astype(jnp.bfloat16) for seed, count in enumerate((6, 2, 2)))
    function = with_gradients(partial(jax.nn.dot_product_attention, is_causal=True))
    assert count(checked(function, q, k, v, tolerance=2**-6), "attention-gradient") == 1


def test_a_gradient_from_the_log_sum_exp():
    """PyTorch computes the gradient in a module of its own, in this way."""

    def function(q, k, v, slopes):
        log_total, expected = q[..., :1] + 4, slopes[..., :1]
        weights = jnp.exp(causal(q @ k.mT * 0.3) - log_total)
        of_scores = weights * (slopes @ v.mT - expected) * 0.3
        return of_scores @ k, of_scores.mT @ q, weights.mT @ slopes

    artifact = checked(function, Q, K, V, normal(2, 4, 18, 12))
    assert (count(artifact, "attention-gradient"), count(artifact, "matmul")) == (1, 0)


def test_the_gradient_of_a_bias_needs_the_scores():
    def loss(q, k, v, bias):
        return jnp.sin(attend(q, k, v, lambda s: s + bias)).sum()

    artifact = checked(jax.grad(loss, (0, 1, 2, 3)), Q, K, V, BIAS)
    assert (count(artifact), count(artifact, "attention-gradient")) == (0, 0)


def scrambled(x, random):
    """Return a function that rearranges an array like `x` at random, and its inverse."""
    factors = [factor for size in x.shape for factor in ((2, size // 2) if size % 2 == 0 else (size,))]
    order = random.permutation(len(factors))
    moved = [factors[axis] for axis in order]
    return (
        lambda y: y.reshape(factors).transpose(order).reshape(moved[0] * moved[1], -1),
        lambda y: y.reshape(moved).transpose(np.argsort(order)).reshape(x.shape),
    )


@pytest.mark.parametrize("seed", range(4))
def test_steps_in_random_layouts(seed):
    random, scores = np.random.default_rng(seed), np.empty((2, 4, 18, 20))
    (there, back), (away, home), (out, _) = (scrambled(x, random) for x in (scores, scores, np.empty((2, 4, 18, 12))))

    def function(q, k, v, bias, keep):
        biased = back(there(q @ k.mT) + there(jnp.broadcast_to(bias, scores.shape)))
        return out(home(away(jax.nn.softmax(biased)) * away(jnp.broadcast_to(keep, scores.shape))) @ v)

    artifact = checked(with_gradients(function), Q, K, V, BIAS, KEEP)
    assert (count(artifact), count(artifact, "attention-gradient")) == (1, 1)


def with_a_sink(q, k, v):
    s = q @ k.mT
    peak = jnp.maximum(s.max(-1, keepdims=True), q[..., :1])
    return jnp.exp(s - peak) @ v


def with_values_from_the_sums(q, k, v):
    s = q @ k.mT
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return e @ (v / e.sum())


def with_values_from_the_peaks(q, k, v):
    s = q @ k.mT
    peak = s.max(-1, keepdims=True)
    return jnp.exp(s - peak) @ (v * peak[:, :, :1])


LOOKALIKES = {
    "the weights are a result": lambda q, k, v: (p := jax.nn.softmax(q @ k.mT), p @ v),
    "down the columns": lambda q, k, v: jax.nn.softmax(q @ k.mT, axis=-2) @ v,
    "across the heads": lambda q, k, v: jax.nn.softmax(q @ k.mT, axis=1) @ v,
    "rows that are not the product's": lambda q, k, v: attend(q, k, v, lambda s: s.mT.reshape(s.shape)),
    "another row's peak": lambda q, k, v: jnp.exp((s := q @ k[:, :, :18].mT) - s.max(-1)[:, :, None]) @ v[:, :, :18],
    "mixed heads": lambda q, k, v: attend(q, k, v, weight=lambda p: p[:, ::-1]),
    "a sink": with_a_sink,
    "values from the sums": with_values_from_the_sums,
    "values from the peaks": with_values_from_the_peaks,
    "a barrier": lambda q, k, v: attend(q, k, v, jax.lax.optimization_barrier),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes(name):
    assert count(checked(LOOKALIKES[name], Q / 2, K / 2, V)) == 0


@pytest.mark.parametrize("sizes", [(1, 512, 64), (128, 50_000, 64), (128, 1000, 768)], ids=str)
def test_decoding_and_large_layers_of_weights_are_left_alone(sizes, monkeypatch):
    monkeypatch.undo()
    queries, keys, depth = sizes
    q, k = (jax.ShapeDtypeStruct((rows, depth), np.float32) for rows in (queries, keys))
    assert count(compiled(attend, q, k, k)) == 0


def test_memory_is_linear_in_the_length(monkeypatch):
    monkeypatch.undo()

    def function(q, k, v, is_real):
        mask = causal(jnp.where(is_real[:, None, None], jnp.zeros((4096, 4096)), LOWEST), LOWEST)
        return attend(attend(q, k, v, lambda s: s + mask), k, v, lambda s: s + mask)

    shape = jax.ShapeDtypeStruct((1, 2, 4096, 64), np.float32)
    manifest = compiled(function, shape, shape, shape, np.ones((1, 4096), bool)).manifest
    assert manifest["arena_bytes"] + manifest["scratch_bytes_per_thread"] < 6 << 20
    manifest = compiled(with_gradients(function), shape, shape, shape, np.ones((1, 4096), bool)).manifest
    assert manifest["arena_bytes"] + manifest["scratch_bytes_per_thread"] < 40 << 20  # One head's scores take 64 MB.


def test_a_product_between_two_softmaxes_is_computed_once():
    def layers(x, a, b, c):
        return jax.nn.softmax(jax.nn.softmax(x @ a) @ b) @ c

    artifact = checked(layers, *(normal(16, 16, seed=seed) for seed in range(4)))
    assert (count(artifact), count(artifact, "matmul")) == (1, 1)
