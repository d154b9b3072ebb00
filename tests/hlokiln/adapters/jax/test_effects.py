"""Python callbacks run when JAX says that they do, in order, and their exceptions reach the caller."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

pytestmark = pytest.mark.usefixtures("enabled")


def test_a_pure_callback_sees_logical_arrays_that_it_may_keep():
    kept = []

    def conjugate(z, nothing):
        kept.append(z)
        return np.conj(z), np.int32(nothing.size)

    z = (np.arange(6) * (1 + 2j)).astype(np.complex64).reshape(2, 3)
    shapes = jax.ShapeDtypeStruct((3, 2), z.dtype), jax.ShapeDtypeStruct((), np.int32)
    run = jax.jit(lambda z: jax.pure_callback(conjugate, shapes, z.T * 2, jnp.zeros((0, 4))))
    result, size = run(z)
    run(z + 1)
    assert np.array_equal(result, np.conj(z.T * 2)) and size == 0
    assert np.array_equal(kept[0], z.T * 2)


def test_prints_with_no_results_happen_in_order_and_are_not_merged(capsys):
    @jax.jit
    def prints(x):
        for text in ("a {}", "b {}", "a {}"):
            jax.debug.print(text, x)

    prints(1)
    jax.effects_barrier()
    assert capsys.readouterr().out == "a 1\nb 1\na 1\n"


@pytest.mark.parametrize("ordered", [False, True])
def test_callbacks_in_loops_conditions_and_branches(ordered):
    seen = []

    def note(label, value):
        jax.debug.callback(lambda value: seen.append((label, int(value))), value, ordered=ordered)

    def condition(turn):
        note("test", turn)
        return turn < 2

    def body(turn):
        lax.switch(turn, [lambda: note("first", turn), lambda: None])
        return turn + 1

    @jax.jit
    def program(start):
        lax.while_loop(condition, body, start)  # Nothing uses the loop's result.
        note("end", start)

    program(0)
    jax.effects_barrier()
    assert seen == [("test", 0), ("first", 0), ("test", 1), ("test", 2), ("end", 0)]


def test_an_ordered_io_callback_keeps_its_order_across_calls():
    tickets = iter(range(100))

    def take():
        return io_callback(lambda: np.int32(next(tickets)), jax.ShapeDtypeStruct((), np.int32), ordered=True)

    draw = jax.jit(lambda: lax.scan(lambda _, __: (None, take()), None, length=3)[1][::-1] + take() * 10)
    assert [draw().tolist() for _ in range(2)] == [[32, 31, 30], [76, 75, 74]]


def test_equal_modules_keep_their_own_callbacks():
    runs = [jax.jit(lambda x, n=n: jax.pure_callback(lambda x: x + np.float32(n), x, x)) for n in (1, 2)]
    assert [float(run(np.float32(0))) for run in (*runs, *runs)] == [1, 2, 1, 2]


def test_a_callback_may_run_jax():
    x = jnp.ones((200, 200))
    run = jax.jit(lambda x: jax.pure_callback(lambda y: jnp.asarray(y) @ y, x, x @ x) + x @ x)
    assert np.all(np.asarray(run(x)) == 200**3 + 200)


def test_an_exception_ends_the_call_and_the_process_goes_on():
    turns = []

    def fussy(turn):
        turns.append(int(turn))
        if turn == 2:
            raise ValueError("two is too many")

    run = jax.jit(lambda n: lax.fori_loop(0, n, lambda turn, x: (io_callback(fussy, None, turn), x + 1)[1], 0))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?s)CpuCallback error.*ValueError: two is too many"):
        run(5).block_until_ready()
    assert turns == [0, 1, 2]
    jax.effects_barrier()
    assert run(2) == 2
