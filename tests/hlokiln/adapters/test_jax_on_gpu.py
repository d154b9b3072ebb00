"""`hlokiln.jit` with a GPU target. With no GPU, JAX's CPU and a simulator stand in for the two sides of one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hlokiln.adapters.jax import on_gpu
from tests.emitters.support import whole
from tests.hlokiln.runtime.gpu.support import jit, pose_as_the_cpu, spy_on_copies


@pytest.fixture
def copies(monkeypatch):
    if jax.default_backend() == "gpu":
        from hlokiln.runtime.gpu.cuda import CudaDevice

        return spy_on_copies(monkeypatch, CudaDevice)
    monkeypatch.setattr(on_gpu, "_PLATFORM", "cpu")
    return pose_as_the_cpu(monkeypatch)


def _assert_same(got, want):
    assert [jax.typeof(each) for each in got] == [jax.typeof(each) for each in want]
    assert all(a.devices() == b.devices() and jnp.array_equal(a, b) for a, b in zip(got, want))


def test_arguments_weights_and_results_stay_on_the_device(copies):
    weights = whole(8, 8)

    def function(x, half, key, weak):
        return x @ weights, half * 2, jax.random.split(key)[1], weak + 1, x > 0

    arguments = jnp.asarray(whole(4, 8)), jnp.ones(5, jnp.bfloat16), jax.random.key(0), jnp.asarray(1.5)
    compiled = jit(function).lower(*arguments).compile("sm_80")
    compiled(*arguments)
    copies.clear()
    _assert_same(compiled(*arguments), jax.jit(function)(*arguments))
    assert not copies


def test_what_dlpack_cannot_carry_goes_through_the_host(copies):
    def function(narrow, empty, host, number):
        return narrow + 1, empty * 2, host * number

    arguments = jnp.ones(3, jnp.int4), jnp.ones((0, 2)), whole(6), 3
    _assert_same(jit(function).lower(*arguments).compile("sm_80")(*arguments), jax.jit(function)(*arguments))


def test_a_donated_array_is_deleted_and_earlier_results_are_kept(copies):
    x = jnp.arange(64.0)
    compiled = jit(lambda x: (x + 1, x * 2), donate_argnums=0).lower(x).compile("sm_80")
    first, doubled = compiled(x)
    second, _ = compiled(first)
    assert (x.is_deleted(), first.is_deleted()) == (True, True)
    np.testing.assert_array_equal([second, doubled], [np.arange(2, 66), np.arange(0, 128, 2)])
