"""The programs that the GPU code is measured on: the main set, and products of the types that tensor cores take."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import workloads
from benchmarks.workloads import normal

WORKLOADS = {}


def workload(builder):
    """Add `builder` to `WORKLOADS`, with a seeded generator as its argument."""
    WORKLOADS[builder.__name__] = lambda: builder(np.random.default_rng(0))
    return builder


def _bf16(rng, *shape, scale=1.0):
    return normal(rng, *shape, scale=scale).astype(jnp.bfloat16)


@workload
def bf16_matmul(rng):
    return jnp.matmul, (_bf16(rng, 4096, 4096), _bf16(rng, 4096, 4096))


@workload
def bf16_mlp(rng):
    def f(x, up, bias, down):
        return x + jax.nn.gelu(x @ up + bias) @ down

    up, down = _bf16(rng, 768, 3072, scale=0.03), _bf16(rng, 3072, 768, scale=0.03)
    return f, (_bf16(rng, 2048, 768), up, _bf16(rng, 3072), down)


@workload
def bf16_attention(rng):
    def f(q, k, v):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True)

    return f, tuple(_bf16(rng, 2, 1024, 12, 64) for _ in range(3))


@workload
def int8_matmul(rng):
    x, w = (rng.integers(-128, 128, (2048, 2048), dtype=np.int8) for _ in range(2))
    return lambda x, w: jnp.matmul(x, w.T, preferred_element_type=jnp.int32), (x, w)


@workload
def small_matmuls(rng):
    return jnp.matmul, (normal(rng, 4096, 16, 16), normal(rng, 4096, 16, 16))


WORKLOADS |= workloads.WORKLOADS
