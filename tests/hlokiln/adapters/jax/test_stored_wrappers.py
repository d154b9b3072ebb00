"""XLA's executable for a wrapper is kept in the disk cache, so that a warm run has XLA compile nothing either."""

import functools

import jax
import numpy as np
import pytest
from jax._src import compiler

import hlokiln


@pytest.fixture
def xla_compiles(tmp_path, monkeypatch):
    """Enable hlokiln with an empty cache, and return a list that gains an entry whenever XLA compiles."""
    compiles, original = [], compiler.backend_compile_and_load

    @functools.wraps(original)
    def counting(*args):
        compiles.append(args)
        return original(*args)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compiler, "backend_compile_and_load", counting)
    hlokiln.enable(fallback=False)
    yield compiles
    hlokiln.disable()


def scaled(factor):
    """Scale a donated array with a function that JAX has not seen before, and check that it was scaled in place."""
    x = jax.device_put(np.arange(3, dtype=np.float32)).copy().block_until_ready()
    address = x.unsafe_buffer_pointer()
    result = jax.jit(lambda x: x * factor, donate_argnums=0)(x)
    assert result.unsafe_buffer_pointer() == address
    return result.tolist()


def test_a_wrapper_is_compiled_once_and_runs_its_own_program(xla_compiles):
    assert [scaled(2), scaled(3)] == [[0, 2, 4], [0, 3, 6]]
    xla_compiles.clear()
    assert [scaled(2), scaled(3)] == [[0, 2, 4], [0, 3, 6]]
    assert not xla_compiles


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:99] + b"?" + data[99:]]
)
def test_a_damaged_wrapper_is_replaced(xla_compiles, tmp_path, damage):
    scaled(2)
    for file in tmp_path.rglob("*.attachment"):
        file.write_bytes(damage(file.read_bytes()))
    xla_compiles.clear()
    assert [scaled(2), scaled(2)] == [[0, 2, 4]] * 2
    assert len(xla_compiles) == 1
