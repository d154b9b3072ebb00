"""What the loop passes leave inside a loop, and that the results stay right."""

import re

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.emitters.support import check, compiled, cpu_and_gpu, loaded, lower, normal, whole


def in_loops(artifact):
    """Return the text of each kernel that is launched inside a loop, once for each launch."""
    listing = artifact.text("optimized-hlo")
    kernels = dict(re.findall(r"(?ms)^(\S+) \{\n(.*?)^\}", listing))
    return [kernels[name] for name in re.findall(r"(?m)^    +.* = (\S+)\(", listing[listing.index("ENTRY plan") :])]


def repeat(turns, step, state):
    return lax.fori_loop(0, turns, lambda _, state: step(state), state)


def test_invariant_work_is_done_once():
    def f(x, w):
        return repeat(30, lambda x: jnp.tanh(x @ (w @ w.T) + jnp.exp(w).sum(0)), x)

    loop = "".join(in_loops(check(f, normal(8, 40), normal(40, 40) / 20, tolerance=1e-5)))
    assert "exponential" not in loop and loop.count(" matmul(") <= 2 and "f32[40,40] matmul" not in loop


def test_the_condition_s_invariant_work_is_done_once():
    def f(x, y):
        return lax.while_loop(lambda x: x.sum() < jnp.exp(y).sum(), lambda x: x + 1, x)

    assert "exponential" not in "".join(in_loops(check(f, whole(500), whole(500, seed=1))))


def test_a_large_pairwise_array_is_not_stored_for_the_sake_of_hoisting():
    def f(x, y):
        return repeat(30, lambda v: (jnp.exp(x[:, None] - y) * v).sum(1), y)

    assert compiled(f, normal(4000), normal(4000)).manifest["arena_bytes"] < 1 << 20


def test_a_loop_that_makes_no_turn_does_not_run_an_endless_invariant_loop():
    def f(turns, x):
        return lax.fori_loop(0, turns, lambda _, y: y + lax.while_loop(lambda z: z > 0, lambda z: z * 1.5, x), x)

    artifact = compiled(f, np.int32(0), np.float32(1))
    assert "multiply" in "".join(in_loops(artifact)) and "\n    while" in artifact.text("optimized-hlo")
    assert artifact.load()(np.int32(0), np.float32(1))[0] == 1


def test_nothing_is_hoisted_across_a_barrier():
    artifact = check(lambda x, w: repeat(30, lambda x: x + lax.optimization_barrier(w) ** 3, x), whole(9), whole(9))
    assert "multiply" in "".join(in_loops(artifact))


def test_state_that_nothing_reads_is_not_computed():
    def f(x):
        return lax.while_loop(lambda s: s[0][0] < 50, lambda s: (s[0] + 1, jnp.sin(s[1] + s[0])), (x, x))[0]

    assert "sine" not in check(f, whole(100)).text("optimized-hlo")


@pytest.mark.parametrize("turns", [0, 1, 7])
def test_a_short_loop_becomes_one_kernel(turns):
    manifest = check(lambda x: repeat(turns, lambda x: x * 2 + 1, x), whole(5000)).manifest
    assert manifest["launches"] == 1


def test_a_counter_that_wraps_around_is_not_taken_for_a_short_one():
    def f(x):
        return lax.while_loop(lambda s: s[0] < 126, lambda s: (s[0] + 9, s[1] + 1), (jnp.int8(120), x))

    turns = next(n for n in range(256) if (120 + 9 * n) % 256 in (126, 127))
    assert compiled(f, np.int32(0)).load()(np.int32(0))[1] == turns > 1


@cpu_and_gpu
@pytest.mark.parametrize("turns", [6, 7])
@pytest.mark.parametrize(
    "step",
    [
        lambda s: (jnp.roll(s[0], 1) - s[0], s[1]),
        lambda s: (s[0].at[1:-1].add(s[0][2:] - s[0][:-2]).at[0].set(1), s[1]),
        lambda s: (jnp.roll(s[0], 1) - s[1], s[0]),
    ],
    ids=["a stencil", "its interior", "two time levels"],
)
def test_a_stencil_s_state_is_not_copied_in_each_turn(step, turns, target):
    state = whole(2500), whole(2500, seed=1)

    def f(*state):
        return repeat(turns, step, state)

    np.testing.assert_equal(list(loaded(lower(f, *state), target)(*state)), list(map(np.asarray, f(*state))))
    assert not any("f32[2500] copy" in kernel for kernel in in_loops(compiled(f, *state, target=target)))


def test_small_state_stays_in_registers_even_if_it_is_a_result():
    artifact = check(lambda x: lax.while_loop(lambda x: x[0] < 1000, lambda x: x * 2 + x[1], x), abs(whole(3)) + 1)
    assert artifact.text("llvm").count("llvm.memcpy.inline") == 2


@cpu_and_gpu
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("turns", [30, 31])
def test_a_scan_s_outputs_are_not_filled_first(turns, reverse, target):
    def f(x, rows):
        return lax.scan(lambda x, row: (jnp.roll(x, 1) + row, (x[:3], x[3:6])), x, rows, reverse=reverse)[1]

    arguments = whole(2500), whole(turns, 2500)
    np.testing.assert_equal(list(loaded(lower(f, *arguments), target)(*arguments)), [*map(np.asarray, f(*arguments))])
    assert f"f32[{turns},3] broadcast" not in compiled(f, *arguments, target=target).text("optimized-hlo")


@pytest.mark.parametrize(
    "step",
    [
        lambda i, x: lax.dynamic_update_slice(x, jnp.ones((1, 3)), (i + 1, 0)),
        lambda i, x: lax.dynamic_update_slice(x, jnp.ones((1, 3)), (i - i, 0)),
        lambda i, x: lax.dynamic_update_slice(x, jnp.ones((1, 2)), (i, 0)),
        lambda i, x: lax.dynamic_update_slice(x, x[-1:] + 1, (i, 0)),
    ],
    ids=["a row is missed", "one row", "part of each row", "a row is read"],
)
def test_state_that_is_not_wholly_overwritten_keeps_its_contents(step):
    check(lambda x: lax.fori_loop(0, 30, step, x), whole(30, 3))


def test_an_invariant_matrix_with_short_rows_is_transposed_before_the_loop():
    artifact = check(lambda w, x: repeat(10, lambda x: (w @ x)[:9] % 5 + x, x), whole(40, 9), whole(9))
    assert "f32[9,40] multiply" in "".join(in_loops(artifact)) and "transpose" not in "".join(in_loops(artifact))
