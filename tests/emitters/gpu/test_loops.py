"""Tests the three ways that a loop runs: on one thread, on one block, and as launches from the host."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from emitters.simulator import SimulatedModule
from hlokiln.runtime.artifact import contents_of
from hlokiln.runtime.gpu.executable import GpuExecutable
from hlokiln.runtime.gpu.walk import Walker
from tests.emitters.gpu.assemble import assemble
from tests.emitters.support import lower, whole

LARGE = 20_000  # A loop over this many elements is left to the host.


def _assert_right(run, function, *arguments):
    for got, want in zip(run(*arguments), jax.tree.leaves(jax.jit(function)(*arguments)), strict=True):
        np.testing.assert_array_equal(got, np.asarray(want), strict=True)


def _turn(i, x):
    return jnp.flip(x) * 3 + i


def _counted(turns):
    return lambda x: lax.fori_loop(0, turns, _turn, x)


def _nested(x):
    def outer(i, x):
        x = lax.while_loop(lambda x: x[0] % 4 != 0, lambda x: x + 1, _counted(9)(x))
        return lax.cond(i == 1, _counted(11), jnp.flip, x)

    return lax.fori_loop(0, 3, outer, x)


@pytest.fixture
def waits(monkeypatch):
    """Collect the type of each scalar that the host reads back to make a decision."""
    types, read = [], Walker._scalar
    monkeypatch.setattr(Walker, "_scalar", lambda self, *args: (types.append(args[2]), read(self, *args))[1])
    return types


@pytest.mark.parametrize("turns", [9, 141])
def test_the_host_does_not_wait_for_a_counted_loop(waits, turns):
    x = whole(LARGE, dtype=np.int32)
    module = SimulatedModule(lower(_counted(turns), x))
    _assert_right(module.load(), _counted(turns), x)
    assert all(module.artifact.manifest["trip_counts"])
    assert not waits


@pytest.mark.parametrize(
    ("start", "direction", "limit", "step", "turns"),
    [
        (0, "LT", 100, 3, 34),
        (2, "LE", 100, 7, 15),
        (100, "GT", -5, -7, 15),
        (100, "GE", -5, -7, 16),
        (0, "LT", 100, -7, None),
        (0, "NE", 98, 7, None),
    ],
)
def test_the_count_is_known_only_if_it_is_sure(start, direction, limit, step, turns):
    module = f"""
    test {{ s = (s8[], f32[{LARGE}]) parameter(0)  i = s8[] get-tuple-element(s), index=0  n = s8[] constant({limit})
      ROOT more = pred[] compare(i, n), direction={direction} }}
    turn {{ s = (s8[], f32[{LARGE}]) parameter(0)  i = s8[] get-tuple-element(s), index=0  d = s8[] constant({step})
      x = f32[{LARGE}] get-tuple-element(s), index=1  j = s8[] add(i, d)  y = f32[{LARGE}] sine(x)
      ROOT t = (s8[], f32[{LARGE}]) tuple(j, y) }}
    ENTRY e {{ x = f32[{LARGE}] parameter(0)  i = s8[] constant({start})  s = (s8[], f32[{LARGE}]) tuple(i, x)
      ROOT w = (s8[], f32[{LARGE}]) while(s), condition=test, body=turn }}"""
    assert SimulatedModule(module).artifact.manifest["trip_counts"] == [turns]


@pytest.mark.parametrize(("start", "limit", "reads"), [(-100, 120, 2), (5, 11, 2), (9, 2, 2), (122, 127, 89)])
def test_a_count_that_is_known_only_at_run_time_is_read_once(waits, start, limit, reads):
    """In the last case the counter wraps around, so the host has to ask after each turn."""

    def function(start, limit, x):
        return lax.while_loop(lambda s: s[0] < limit, lambda s: (s[0] + 3, s[1] * 3 + s[0]), (start, x))

    arguments = np.int8(start), np.int8(limit), whole(LARGE, dtype=np.int32)
    _assert_right(SimulatedModule(lower(function, *arguments)).load(), function, *arguments)
    assert len(waits) == reads


def test_counted_and_other_loops_nest_and_the_plan_runs_without_its_counts(waits):
    x = whole(LARGE, dtype=np.int32)
    module = SimulatedModule(lower(_nested, x))
    manifest, sections = contents_of(module.artifact)
    assert None in manifest["trip_counts"]
    _assert_right(module.load(), _nested, x)
    with_counts = len(waits)
    # An earlier release does not know the counts.
    earlier = {key: value for key, value in manifest.items() if key != "trip_counts"}
    _assert_right(GpuExecutable(earlier, sections, module.device()), _nested, x)
    assert len(waits) > 3 * with_counts


def _every_kind(x, w, at):
    def turn(state):
        i, x = state
        x = (x @ w) % 13 + jnp.sort(x, 1).T % 5 + lax.cumsum(x, 0) % 7 - x.max(1, keepdims=True) % 3
        x = x.at[at].add(x[:7]).at[i].set(x.sum(0) % 11)
        return i + 1 + x[0, 0] % 2, lax.cond(i % 2 == 0, lambda: x % 17, lambda: x[::-1] % 19)

    return lax.while_loop(lambda state: state[0] < 5, turn, (0, x))


def test_a_small_loop_is_one_kernel_of_one_block(waits):
    arguments = whole(40, 40, dtype=np.int32), whole(40, 40, dtype=np.int32).T.copy(), np.int32([3, 9, 3, 0, 39, 3, 8])
    module = SimulatedModule(lower(_every_kind, *arguments))
    assert "trip_counts" not in module.artifact.manifest
    assert assemble(module.artifact) == 0
    _assert_right(module.load(), _every_kind, *arguments)
    assert not waits
