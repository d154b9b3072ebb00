"""Programs that say how or where JAX is to store their arrays: layouts, kinds of memory, and narrow element types."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout, with_layout_constraint

pytestmark = pytest.mark.usefixtures("enabled")

X = np.arange(15, dtype=np.float32).reshape(3, 5) % 7
needs_recent_jax = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="JAX 0.10 lacks this feature.")


def sharding(memory_kind=None):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "device")
    return jax.NamedSharding(mesh, jax.P(), memory_kind=memory_kind)


def test_a_layout_constraint_changes_no_value():
    result = jax.jit(lambda x: with_layout_constraint(x + 1, Layout((1, 0))) * 2)(X)
    np.testing.assert_array_equal(result, 2 * X + 2)


def test_a_result_goes_to_the_kind_of_memory_that_was_asked_for():
    result = jax.jit(lambda x: x + 1, out_shardings=sharding("pinned_host"))(X)
    assert result.sharding.memory_kind == "pinned_host"
    np.testing.assert_array_equal(result, X + 1)


@needs_recent_jax
def test_a_pinned_reference_is_updated():
    def add_to_a_row(x):
        reference = jax.new_ref(x, pin=True)
        reference[1] += 10
        return jax.freeze(reference)

    np.testing.assert_array_equal(jax.jit(add_to_a_row)(X), X + np.array([[0], [10], [0]]))


@pytest.mark.parametrize("major_to_minor", [(0, 1), (1, 0)])
def test_a_packed_array_may_have_a_sharding_and_a_layout(major_to_minor):
    format = Format(Layout(major_to_minor), sharding())
    packed = jax.jit(lambda x: x.astype(jnp.int4), out_shardings=format)(X)
    np.testing.assert_array_equal(np.asarray(packed).astype(int), X)
    np.testing.assert_array_equal(jax.jit(lambda x: x.astype(int) + 1)(packed), X + 1)


@needs_recent_jax
@pytest.mark.parametrize("dtype", [ml_dtypes.float6_e2m3fn, ml_dtypes.float6_e3m2fn])
def test_six_bit_floats_are_arguments_and_results(dtype):
    x, factor = X.astype(dtype), (X / -4).astype(dtype)
    assert np.asarray(jax.jit(jax.lax.mul)(x, factor)).tobytes() == (x * factor).tobytes()
