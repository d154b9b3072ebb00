"""Callbacks get the arrays that XLA would give them, and no exception in one is ever lost."""

import ctypes
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.buffer_callback import buffer_callback

import hlokiln
from hlokiln.format.imports import Import, ImportedArray
from hlokiln.runtime.host import python_calls
from hlokiln.runtime.host.structures import take_failure

NARROW = [jnp.int2, jnp.uint2, jnp.int4, jnp.uint4, jnp.float4_e2m1fn]


def values(dtype, shape):
    return np.random.default_rng(0).integers(-8, 8, shape).astype(dtype)


@pytest.mark.parametrize("dtype", NARROW)
def test_narrow_elements_reach_a_callback_and_come_back(enabled, dtype):
    arrays, seen = [values(dtype, shape) for shape in [(3, 5), (), (0, 2)]], []

    def transpose(*arrays):
        seen.extend(map(np.array, arrays))
        return [np.asarray(x).T for x in arrays]

    results = jax.jit(lambda *xs: jax.pure_callback(transpose, [x.T for x in xs], *xs))(*arrays)
    assert [x.tolist() for x in seen] == [x.tolist() for x in arrays]
    assert [x.tolist() for x in results] == [x.T.tolist() for x in arrays]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.int2, jnp.int4])
def test_a_handler_sees_the_bytes_that_xla_would_give_it(dtype):
    x, seen = values(dtype, (3, 4)), []
    size = x.size * jax.dtypes.itemsize_bits(dtype) // 8

    def reverse_bytes(context, result, operand):
        source, destination = (np.asarray(buffer).reshape(-1).view(np.uint8)[:size] for buffer in (operand, result))
        seen.append(source.tobytes())
        destination[:] = source[::-1]

    def run():
        return jax.jit(lambda x: buffer_callback(reverse_bytes, x)(x[::-1])[:, ::-1])(x).tolist()

    theirs = run()
    hlokiln.enable(fallback=False)
    try:
        assert run() == theirs
    finally:
        hlokiln.disable()
    assert seen[0] == seen[1]


def test_an_error_of_jaxlibs_own_in_a_buffer_callback_reaches_the_caller(enabled):
    x = np.ones(3, np.float32)
    with pytest.raises(jax.errors.JaxRuntimeError, match="GPU context is not available"):
        jax.jit(buffer_callback(lambda context, result, operand: context.stream, x))(x).block_until_ready()


def call(entry):
    return ctypes.CFUNCTYPE(*[ctypes.c_void_p] * 4)(entry.call)(ctypes.byref(entry), (ctypes.c_void_p * 1)(), None)


def test_an_exception_that_cannot_be_described_is_still_a_failure():
    entry = python_calls.bind(Import("callback", "", (ImportedArray("token", (), ()),), (), True), lambda token: 1 / 0)
    assert "ZeroDivisionError" in take_failure(call(entry))[1]
    entry.describe = int
    assert "describing it raised again" in take_failure(call(entry))[1]


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
def test_a_signal_that_arrives_before_a_callback_ends_the_call(enabled, kind):
    """The signal arrives in compiled code, so its handler runs at the first bytecode of the callback."""

    def stop(*_):
        raise kind("the alarm rang")

    @jax.jit
    def program(turns):
        x = jax.lax.fori_loop(0, turns, lambda _, x: jnp.sin(x) + 1, 0.0)
        return jax.pure_callback(lambda x: x, x, x)

    program(1).block_until_ready()
    previous = signal.signal(signal.SIGVTALRM, stop)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"{kind.__name__}: the alarm rang"):
            program(5_000_000).block_until_ready()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
