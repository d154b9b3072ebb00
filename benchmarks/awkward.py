"""Workloads at awkward sizes: prime lengths, batches of one, narrow rows and less common layouts.

They show whether the speed on `workloads.py` holds for shapes that suit no vector or tile.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.workloads import normal

WORKLOADS = {}


def workload(builder):
    WORKLOADS[builder.__name__] = lambda: builder(np.random.default_rng(1))
    return builder


def conv(x, w, stride=1, layout=("NHWC", "HWIO", "NHWC"), groups=1):
    return lax.conv_general_dilated(x, w, (stride,) * (x.ndim - 2), "SAME", None, None, layout, groups)


CHANNELS_FIRST = ("NCHW", "OIHW", "NCHW")


@workload
def prime_silu(rng):
    return lambda x, g: jax.nn.silu(x) * g, (normal(rng, 1009, 521), normal(rng, 521))


@workload
def narrow_normalise(rng):
    return lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True), (normal(rng, 200003, 3),)


@workload
def short_softmax(rng):
    return jax.nn.log_softmax, (normal(rng, 50021, 10),)


@workload
def long_softmax(rng):
    return jax.nn.softmax, (normal(rng, 1, 250007),)


@workload
def column_softmax(rng):
    return lambda x: jax.nn.softmax(x, 0), (normal(rng, 997, 1013),)


@workload
def total_sum(rng):
    return lambda x, y: ((x - y) ** 2).sum(), (normal(rng, 1000003), normal(rng, 1000003))


@workload
def narrow_columns(rng):
    return lambda x: (x.mean(0), x.max(0)), (normal(rng, 200003, 5),)


@workload
def batch_norm_nchw(rng):
    def f(x):
        return (x - x.mean((0, 2, 3), keepdims=True)) * lax.rsqrt(x.var((0, 2, 3), keepdims=True) + 1e-5)

    return f, (normal(rng, 8, 48, 29, 29),)


@workload
def rms_norm_grad(rng):
    def loss(x, g):
        return jnp.tanh(x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * g).sum()

    return jax.grad(loss, (0, 1)), (normal(rng, 1021, 509), normal(rng, 509))


@workload
def column_argmin(rng):
    return lambda x: jnp.argmin(x, 0), (normal(rng, 2003, 499),)


@workload
def nearest_centre(rng):
    return lambda x, c: ((x[:, None] - c) ** 2).sum(-1).argmin(1), (normal(rng, 10007, 7), normal(rng, 31, 7))


@workload
def permute_heads(rng):
    return lambda x: x.transpose(0, 3, 1, 2) * 2, (normal(rng, 8, 61, 61, 37),)


@workload
def rotary(rng):
    def f(x, cos, sin):
        even, odd = x[..., ::2], x[..., 1::2]
        return jnp.stack([even * cos - odd * sin, even * sin + odd * cos], -1).reshape(x.shape)

    return f, (normal(rng, 12, 509, 80), normal(rng, 509, 40), normal(rng, 509, 40))


@workload
def column_cumsum(rng):
    return lambda x: jnp.cumsum(x, 0), (normal(rng, 1009, 263),)


@workload
def max_pool(rng):
    def f(x):
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), "SAME")

    return f, (normal(rng, 4, 32, 113, 113),)


@workload
def max_pool_grad(rng):
    def loss(x):
        return (lax.reduce_window(x, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") ** 2).sum()

    return jax.grad(loss), (normal(rng, 8, 30, 30, 48),)


@workload
def short_sorts(rng):
    return jnp.sort, (normal(rng, 10007, 13),)


@workload
def two_key_sort(rng):
    return lambda a, b: lax.sort((a, b), num_keys=2), (rng.integers(0, 99, 50021, dtype=np.int32), normal(rng, 50021))


@workload
def top_2_experts(rng):
    return lambda x: lax.top_k(x, 2), (normal(rng, 8191, 8),)


@workload
def histogram(rng):
    return lambda ids: jnp.zeros(257, jnp.int32).at[ids].add(1), (rng.integers(0, 257, 500009, dtype=np.int32),)


@workload
def take_along(rng):
    ids = rng.integers(0, 503, (1009, 251), dtype=np.int32)
    return lambda x, ids: jnp.take_along_axis(x, ids, 1), (normal(rng, 1009, 503), ids)


@workload
def matvec(rng):
    return lambda w, x: jnp.tanh(w @ x), (normal(rng, 2039, 1021, scale=0.03), normal(rng, 1021))


@workload
def batch_1_mlp(rng):
    return lambda x, a, b: jax.nn.relu(x @ a) @ b, (normal(rng, 1, 769), normal(rng, 769, 3067), normal(rng, 3067, 769))


@workload
def batch_4_linear(rng):
    return lambda x, w: x @ w.T, (normal(rng, 4, 1021), normal(rng, 2039, 1021))


@workload
def prime_matmul(rng):
    return jnp.matmul, (normal(rng, 509, 521), normal(rng, 521, 499))


@workload
def gram(rng):
    return lambda x: x.T @ x, (normal(rng, 50021, 23),)


@workload
def small_batched(rng):
    return jnp.matmul, (normal(rng, 4099, 7, 9), normal(rng, 4099, 9, 5))


@workload
def conv_nchw(rng):
    def f(x, a, b):
        return conv(jax.nn.relu(conv(x, a, 1, CHANNELS_FIRST)), b, 2, CHANNELS_FIRST)

    return f, (normal(rng, 2, 24, 53, 53), normal(rng, 40, 24, 3, 3, scale=0.1), normal(rng, 56, 40, 3, 3, scale=0.1))


@workload
def conv_stem(rng):
    return lambda x, w: conv(x, w, 2), (normal(rng, 1, 223, 223, 3), normal(rng, 7, 7, 3, 32))


@workload
def depthwise(rng):
    return lambda x, w: jax.nn.relu(conv(x, w, groups=72)), (normal(rng, 2, 57, 57, 72), normal(rng, 3, 3, 1, 72))


@workload
def depthwise_nchw(rng):
    return lambda x, w: conv(x, w, 1, CHANNELS_FIRST, 40), (normal(rng, 2, 40, 57, 57), normal(rng, 40, 1, 5, 5))


@workload
def conv_grad(rng):
    def loss(x, a, b):
        return (conv(jnp.tanh(conv(x, a)), b, 2) ** 2).mean()

    weights = normal(rng, 3, 3, 19, 37, scale=0.1), normal(rng, 3, 3, 37, 43, scale=0.1)
    return jax.grad(loss, (0, 1, 2)), (normal(rng, 4, 29, 29, 19), *weights)


@workload
def attention_grad(rng):
    def loss(q, k, v):
        return (jax.nn.softmax(q @ k.swapaxes(1, 2) / 7) @ v).var()

    return jax.grad(loss, (0, 1, 2)), tuple(normal(rng, 6, 197, 48) for _ in range(3))


@workload
def kalman(rng):
    def f(a, gain, ys):
        def step(x, y):
            x = a @ x
            x = x + gain @ (y - x[:2])
            return x, x

        return lax.scan(step, jnp.zeros(4), ys)[1]

    return f, (normal(rng, 4, 4, scale=0.3), normal(rng, 4, 2, scale=0.2), normal(rng, 5003, 2))


@workload
def rnn_grad(rng):
    def loss(w, u, xs):
        return lax.scan(lambda h, x: (jnp.tanh(h @ w + x @ u), None), jnp.zeros((3, 67)), xs)[0].sum()

    return jax.grad(loss, (0, 1)), (
        normal(rng, 67, 67, scale=0.1),
        normal(rng, 29, 67, scale=0.1),
        normal(rng, 101, 3, 29),
    )


@workload
def rolled_stencil(rng):
    def step(_, u):
        return u + 0.1 * (jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0) + jnp.roll(u, 1, 1) + jnp.roll(u, -1, 1) - 4 * u)

    return lambda u: lax.fori_loop(0, 20, step, u), (normal(rng, 251, 257),)


@workload
def trivial_call(rng):
    return lambda x, y: x + y, (normal(rng, 4), normal(rng, 4))
