"""Python's division and modulo by a power of two."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.emitters.support import check, compiled


def numbers(dtype):
    limits = np.iinfo(dtype)
    return np.array([*range(-20, 21), limits.min, limits.min + 1, limits.max], dtype)


@pytest.mark.parametrize("dtype", [np.int8, np.int32])
@pytest.mark.parametrize("divisor", [2, 64, 3, 12, -4])
def test_only_a_power_of_two_becomes_a_shift_and_a_mask(dtype, divisor):
    x = numbers(dtype)
    artifact = compiled(lambda x: (x // divisor, x % divisor), x)
    np.testing.assert_array_equal(artifact.load()(x), np.divmod(x, dtype(divisor)), strict=True)
    assert ("remainder" in artifact.text("optimized-hlo")) == (divisor not in (2, 64))


def test_a_correction_by_the_sign_of_something_else_stays():
    def f(x, y):
        quotient, remainder = lax.div(x, 4), lax.rem(x, 4)
        return (
            jnp.where((jnp.sign(y) != 1) & (remainder != 0), quotient - 1, quotient),
            jnp.where((y < 0) & (remainder != 0), remainder + 4, remainder),
        )

    check(f, numbers(np.int32), numbers(np.int32)[::-1].copy())
