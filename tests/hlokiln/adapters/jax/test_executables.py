"""What `.lower().compile()` returns describes hlokiln's program, and can be serialised."""

import mmap
import os
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.serialize_executable import deserialize_and_load, serialize

from hlokiln.errors import ArtifactError

X = np.linspace(0, 1, 64 * 64, dtype=np.float32).reshape(64, 64)


def compile_products():
    return jax.jit(lambda x: jnp.tanh(x @ x) @ x).lower(X).compile()


def test_the_text_the_costs_and_the_memory_are_the_programs(enabled):
    compiled = compile_products()
    assert "tanh(" in compiled.as_text()
    assert compiled.cost_analysis()["flops"] == 2 * 2 * 64**3
    assert compiled.cost_analysis()["transcendentals"] == X.size
    assert compiled.memory_analysis().temp_size_in_bytes >= X.nbytes


def test_an_option_that_xla_does_not_know_gets_xlas_error(enabled):
    with pytest.raises(jax.errors.JaxRuntimeError, match="No such compile option"):
        jax.jit(lambda x: -x).lower(X).compile({"no_such_option": 1})


def test_a_serialised_executable_loads_here_and_in_another_process(enabled):
    compiled = compile_products()
    serialized, expected = serialize(compiled), np.asarray(compiled(X))
    assert np.array_equal(deserialize_and_load(*serialized)(X), expected)
    script = """if True:
        import pickle, sys
        from jax.experimental.serialize_executable import deserialize_and_load
        serialized, x = pickle.load(sys.stdin.buffer)
        sys.stdout.buffer.write(deserialize_and_load(*serialized)(x).tobytes())
    """
    environment = {**os.environ, "HLOKILN_ENABLE": "1"}
    output = subprocess.check_output(
        [sys.executable, "-c", script], input=pickle.dumps((serialized, X)), env=environment
    )
    assert output == expected.tobytes()


def test_a_serialised_executable_whose_artifact_is_gone_says_so(enabled):
    compiled = compile_products()
    data, *trees = serialize(compiled)
    key = compiled.as_text().split('program = "')[1][:64]
    with pytest.raises(ArtifactError, match="not in the disk cache"):
        deserialize_and_load(data.replace(key.encode(), b"0" * 64), *trees)


def test_a_very_large_workspace_is_not_kept(enabled):
    def address_space():
        return int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE

    def program(index):
        # The branch is never taken, so its 2 GiB are reserved and never touched.
        return jax.lax.cond(index < 0, lambda: jnp.zeros(2**29, jnp.int32).at[index].set(1)[index + 1], lambda: index)

    compiled = jax.jit(program).lower(1).compile()
    assert compiled.memory_analysis().temp_size_in_bytes >= 2**31
    before = address_space()
    assert int(compiled(1)) == 1
    assert address_space() - before < 2**30
