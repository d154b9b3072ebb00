"""Tiny kernels inside a loop, which become straight code on arrays in registers."""

import jax.numpy as jnp
import pytest
from jax import lax

from hlokiln.format.targets import why_not_runnable
from tests.emitters.support import check, compiled, whole

TARGETS = [target for target in ("x86-64-v2", "x86-64-v4") if not why_not_runnable(target)]


def step(x):
    """Mix every form of stage. The results are small whole numbers, so any order of summing gives the same."""
    pairs = x[:, None] * jnp.roll(x, 2)[:3]
    mixed = pairs.sum(1) + pairs.max(0)[0] + jnp.roll(x, 1) - x[::-1] + jnp.cumsum(x) + x.sum() + jnp.argmax(x)
    return jnp.where(x > 2, mixed, jnp.pad(x[1:], (0, 1))) % 5


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("size", "dtype"), [(3, "float32"), (13, "int32"), (16, "float32"), (50, "float32")])
def test_a_loop_on_small_arrays(size, dtype, target):
    check(lambda x: lax.scan(lambda x, _: (step(x),) * 2, x, length=30), abs(whole(size, dtype=dtype)), target=target)


def test_a_shifted_vector_is_read_from_registers():
    def f(x):
        return lax.fori_loop(0, 30, lambda _, x: jnp.roll(x, 1) * 0.5 + x, x)

    entry = compiled(f, whole(50), target="x86-64-v4").text("llvm").split("; next module")[0]
    assert "shufflevector" in entry and "masked" not in entry
