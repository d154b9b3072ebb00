"""Concatenations of many pieces."""

import jax.numpy as jnp
import pytest

from tests.emitters.support import check, whole


@pytest.mark.parametrize(("dims", "axis"), [((), 0), ((3,), 1), ((50,), 0), ((50,), 1), ((5, 7, 2), 2), ((20, 9), 1)])
def test_many_pieces_are_written_once_each(dims, axis):
    listing = check(lambda x: jnp.stack([x * n for n in range(11)], axis), whole(*dims)).text("optimized-hlo")
    assert listing[listing.index("ENTRY plan") :].count("= broadcast") == 0


def test_columns_of_different_widths():
    artifact = check(lambda x: jnp.concatenate([x[:, n : n + 1 + n % 3] * n for n in range(12)], 1), whole(40, 20))
    assert "masked.scatter" not in artifact.text("llvm")
