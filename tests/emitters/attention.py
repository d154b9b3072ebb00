"""What the tests of attention share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import emitters
from emitters.cpu.attention import shape
from emitters.hlo.readers import read
from tests.emitters.support import lower, normal
from tests.reference import evaluate

LOWEST = np.finfo(np.float32).min


@pytest.fixture
def small_sizes_are_fused(monkeypatch):
    for name in ("_LEAST_SIDE", "LEAST_SHALLOW_SIDE", "_LEAST_RECOMPUTED_SIDE", "_LEAST_RECOMPUTED_MASKED_SIDE"):
        monkeypatch.setattr(shape, name, 8)


def heads(batch, count, queries, keys, depth, value_depth=None, dtype=np.float32):
    """Queries, keys and values, each as [batch, head, position, feature]."""
    shapes = (queries, depth), (keys, depth), (keys, value_depth or depth)
    return [normal(batch, count, *dims, seed=seed, dtype=dtype) for seed, dims in enumerate(shapes)]


def attend(q, k, v, score=lambda s: s, weight=lambda p: p, softmax=jax.nn.softmax):
    return weight(softmax(score(q @ k.mT * q.shape[-1] ** -0.5))) @ v


def causal(scores, fill=-jnp.inf):
    queries, keys = scores.shape[-2:]
    return jnp.where(jnp.arange(queries)[:, None] + (keys - queries) >= jnp.arange(keys), scores, fill)


def with_gradients(function):
    """Return the function of queries, keys and values that also gives the gradients of a loss."""

    def both(q, k, v, *others):
        result, back = jax.vjp(lambda *qkv: function(*qkv, *others), q, k, v)
        return result, back(jnp.cos(result))

    return both


def count(artifact, opcode="attention"):
    return artifact.text("optimized-hlo").count(f" {opcode}(")


def checked(function, *arguments, target="host", tolerance=2e-5):
    """Compile a function, compare it with the reference evaluator, and return the artifact."""
    module = lower(function, *arguments)
    artifact, arguments = emitters.compile(module, target), jax.tree.leaves(arguments)
    for got, want in zip(artifact.load()(*arguments), evaluate(read(module), *arguments), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        np.testing.assert_allclose(np.asarray(got, np.float64), want.astype(np.float64), tolerance, tolerance)
    return artifact
