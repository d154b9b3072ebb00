"""Small updates of a large array stay small in a loop, and give the same bits as the dense operations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.emitters.passes.loops.test_loops import in_loops
from tests.emitters.support import check, compiled, cpu_and_gpu, loaded, lower, normal, whole

N = 2000
PLACES = np.array([5, 7, 5, 0, N - 1, N + 3, -4, 6] * 4, np.int32)


def at_each(step):
    return lambda x, places: lax.scan(lambda x, i: (step(x, i), None), x, places)[0]


def assert_no_pass_over_the_array(artifact):
    for kernel in in_loops(artifact):
        assert not any(f"{N}] {opcode}(" in kernel for opcode in ("add", "copy", "select")), kernel


@pytest.mark.parametrize(
    "step",
    [
        lambda x, i: jnp.where(x[i] > 0, x.at[i].add(-1), x),
        lambda x, i: jnp.where(x[i] > 0, x, lax.dynamic_update_slice(x, x[:3] + 1, (i,))),
        lambda x, i: jnp.where(x[i] > x[1], x.at[i].set(x[1]).at[1].set(x[i]), x.at[i + 1].mul(-1)),
    ],
)
@pytest.mark.parametrize("batch", [(), (3,)])
def test_a_choice_between_updates(step, batch):
    f = jax.vmap(at_each(step)) if batch else at_each(step)
    places = np.stack([np.roll(PLACES, n) for n in range(3)]) if batch else PLACES
    assert_no_pass_over_the_array(check(f, whole(*batch, N), places))


READS = [
    lambda x, i: x[i] * x[i + 1] * x[i - 1] * x[5],
    lambda x, i: (lax.dynamic_slice(x, (i,), (4,)) ** 2).sum(),
    lambda x, i: x[jnp.array([1, 1, 2]) * i].sum() * x[jnp.array([5, 6]) + i].sum() + x[i],
]


@cpu_and_gpu
@pytest.mark.parametrize("read", READS)
def test_the_gradient_of_a_loop_that_indexes(read, target):
    f = jax.grad(lambda x, places: lax.map(lambda i: read(x, i), places).sum())
    (result,) = loaded(lower(f, whole(N), PLACES), target)(whole(N), PLACES)
    np.testing.assert_array_equal(result, f(whole(N), PLACES))
    assert_no_pass_over_the_array(compiled(f, whole(N), PLACES, target=target))


def test_overlapping_windows_are_added_together_before_they_meet_the_total():
    f = at_each(lambda x, i: x + jnp.zeros(N).at[jnp.full(4, i)].add(1.0))
    x = np.full(N, 2.0**24, np.float32)  # Adding one at a time would change nothing.
    artifact = compiled(f, x, PLACES)
    assert artifact.load()(x, PLACES)[0][7] == 2.0**24 + 16
    assert_no_pass_over_the_array(artifact)


@pytest.mark.parametrize(
    "term", [lambda i: jnp.zeros(N).at[i].add(1), lambda i: lax.dynamic_update_slice(jnp.zeros(N), -jnp.zeros(1), (i,))]
)
@pytest.mark.parametrize("turns", [0, 1, 30])
def test_adding_zero_still_turns_a_negative_zero_positive(term, turns):
    def f(x, places):
        return lax.fori_loop(0, turns, lambda n, x: x + term(places[n]), x)

    x = np.where(normal(N) > 0, np.float32(-0.0), normal(N))
    x[PLACES[0]], want = -0.0, x
    for place in PLACES[:turns]:
        want = want + np.asarray(term(place))
    assert compiled(f, x, PLACES).load()(x, PLACES)[0].tobytes() == want.tobytes()


def test_a_window_that_is_out_of_bounds_at_compile_time():
    check(
        lambda x, i: jnp.zeros(N).at[i].add(x[0]) + jnp.zeros(N).at[np.array([N, N + 1])].add(x[:2]),
        whole(9),
        np.int32(3),
    )


def test_a_loop_does_not_compute_a_whole_table_to_read_a_few_entries():
    def f(x, places):
        return lax.fori_loop(0, 32, lambda n, total: total + jnp.tanh(x)[places[n]], 0.0)

    assert check(f, normal(100_000), PLACES, tolerance=1e-5).manifest["arena_bytes"] < 1000


def test_long_padding_and_long_pieces():
    check(lambda x: jnp.concatenate([jnp.pad(x, (301, 999)), x[::-1] * 2, x[3:]]) + 1, whole(777))
