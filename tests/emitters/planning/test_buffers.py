"""Updates in place, loop state, and donation."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import emitters
from emitters.planning.arena import pack
from emitters.planning.plan import Buffer
from hlokiln.errors import ModuleTooLarge
from tests.emitters.support import check, compiled, whole


@pytest.mark.parametrize("size", [3, 5000])
@pytest.mark.parametrize(
    "body",
    [
        lambda a, b, c: (b, c, a),
        lambda a, b, c: (b, a, a),
        lambda a, b, c: (a + b, a, c[::-1]),
        lambda a, b, c: (b + 1, a - 1, c.at[1:].set(c[:-1])),
        lambda a, b, c: (a.at[0].add(b[1]), b.at[1].set(a[0]), a),
        lambda a, b, c: lax.cond(a[0] > 0, lambda: (a.at[0].add(-3), c, b), lambda: (b, b.at[2].set(a[1]), a)),
    ],
)
def test_a_loop_s_back_edge_is_a_parallel_copy(size, body):
    check(lambda *state: lax.fori_loop(0, 5, lambda _, s: body(*s), state), *(whole(size, seed=n) for n in range(3)))


def test_an_update_in_a_loop_needs_no_second_copy():
    def fill(x):
        return lax.fori_loop(1, 100, lambda i, x: lax.cond(i % 3 > 0, lambda: x.at[i].add(x[i - 1]), lambda: x), x)

    x = whole(100, 1000)
    assert check(fill, x).manifest["arena_bytes"] < x.nbytes // 10


def test_swapping_two_rows_in_a_loop_copies_only_the_rows():
    def shuffle(x):
        return lax.fori_loop(0, 100, lambda i, x: x.at[i].set(x[i * 7 % 100]).at[i * 7 % 100].set(x[i]), x)

    x = whole(100, 1000)
    assert check(shuffle, x).manifest["arena_bytes"] < x.nbytes // 10


def test_a_donated_cache_is_updated_where_it_lies():
    def step(cache, row, at):
        return lax.dynamic_update_slice(cache, row[None], (at, 0)), cache.sum(0)

    cache, row = whole(64, 100), whole(100)
    before = cache.copy()
    artifact = compiled(step, cache, row, np.int32(0), donate_argnums=0)
    assert "copy" not in artifact.text("optimized-hlo")

    kept, _ = artifact.load()(cache, row, 5)
    assert np.array_equal(cache, before) and not np.shares_memory(kept, cache)
    updated, total = artifact.load()(cache, row, 5, donate=True)
    assert np.shares_memory(updated, cache)
    np.testing.assert_array_equal(cache, jnp.asarray(before).at[5].set(row))
    np.testing.assert_array_equal(kept, cache)
    np.testing.assert_array_equal(total, before.sum(0))


def test_what_cannot_be_overwritten_is_copied_even_if_donated():
    run = compiled(lambda x, y: x + y[::-1], whole(999), whole(999), donate_argnums=0).load()
    x = whole(999)
    expected = x + x[::-1]
    np.testing.assert_array_equal(run(x, x, donate=True)[0], expected)
    x.flags.writeable = False
    np.testing.assert_array_equal(run(x, x.copy(), donate=True)[0], expected)
    np.testing.assert_array_equal(x, whole(999))


def test_buffers_that_are_live_together_never_overlap():
    rng = np.random.default_rng(0)
    starts = rng.integers(0, 300, 400).tolist()
    buffers = [Buffer(int(rng.integers(1, 5000)), first_use=at, last_use=at + int(rng.integers(20))) for at in starts]
    size = pack(buffers)
    peak = 0
    for time in range(320):
        live = sorted((b.place, b.place + b.size) for b in buffers if b.first_use <= time <= b.last_use)
        assert all(end <= start for (_, end), (start, _) in zip(live, [*live[1:], (size, size)]))
        peak = max(peak, sum(end - start for start, end in live))
    assert size < 1.5 * peak


def test_an_arena_past_the_limit_is_refused():
    module = """ENTRY e {
      x = f32[200000,16] parameter(0)
      y = f32[200000,200000] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={1}
      ROOT z = f32[200000,16] dot(y, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
    }"""
    with pytest.raises(ModuleTooLarge, match="intermediate arrays"):
        emitters.compile(module)
