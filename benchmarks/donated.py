"""Workloads that update their state in place. The first argument is donated, and the first result replaces it."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

from benchmarks.workloads import block, block_weights, normal


def bf16_train_step():
    """Build a step of gradient descent with momentum, on two transformer blocks in bf16."""
    rng = np.random.default_rng(2)

    def loss(blocks, x):
        for p in blocks:
            x = block(p, x, heads=4)
        return (x.astype(jnp.float32) ** 2).mean()

    def step(state, x):
        weights, velocity = state
        velocity = jax.tree.map(lambda v, g: 0.9 * v + g, velocity, jax.grad(loss)(weights, x))
        return (jax.tree.map(lambda w, v: w - 1e-3 * v, weights, velocity), velocity), None

    weights = [block_weights(rng, 256) for _ in range(2)]
    arguments = (weights, jax.tree.map(np.zeros_like, weights)), normal(rng, 128, 256)
    return step, jax.tree.map(lambda x: x.astype(ml_dtypes.bfloat16), arguments)


def decode_step():
    """Build the decoding of one token by 8 layers. Each attends to 4,096 cached keys and values, 201 MB in all."""
    rng, heads, depth, length = np.random.default_rng(2), 12, 64, 4096
    width = heads * depth

    def step(cache, weights, x, position):
        updated = []
        for (keys, values), (qkv, out) in zip(cache, weights):
            q, k, v = (x @ qkv).reshape(3, heads, 1, depth)
            keys, values = (
                lax.dynamic_update_slice(old, new, (0, position, 0)) for old, new in ((keys, k), (values, v))
            )
            scores = jnp.where(jnp.arange(length) <= position, q @ keys.swapaxes(1, 2) / 8, -1e9)
            x = x + (jax.nn.softmax(scores) @ values).reshape(width) @ out
            updated.append((keys, values))
        return updated, x

    cache = [(normal(rng, heads, length, depth), normal(rng, heads, length, depth)) for _ in range(8)]
    weights = [(normal(rng, width, 3 * width, scale=0.03), normal(rng, width, width, scale=0.03)) for _ in range(8)]
    return step, (cache, weights, normal(rng, width), np.int32(3000))


WORKLOADS = {builder.__name__: builder for builder in (bf16_train_step, decode_step)}
