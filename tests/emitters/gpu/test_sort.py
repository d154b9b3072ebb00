"""Tests the bitonic sort in the simulator, at lengths on both sides of one tile."""

import numpy as np
import pytest
from jax import lax

import emitters
from emitters.gpu import simulate
from emitters.gpu.sort import MAX_TILE_LENGTH
from emitters.simulator import SimulatedModule
from tests.emitters.gpu.assemble import assemble
from tests.emitters.gpu.support import counted
from tests.emitters.support import whole

_PAIRS = "a = f32[] parameter(0)  b = f32[] parameter(1)  i = s32[] parameter(2)  j = s32[] parameter(3)"
TOTAL_ORDER = f"{_PAIRS}  ROOT l = pred[] compare(a, b), direction=LT, type=TOTALORDER"
# This comparator is not of the form f(a) < f(b), so the sort has to call it instead of comparing keys.
NANS_LAST = f"""{_PAIRS}  below = pred[] compare(a, b), direction=LT  number = pred[] compare(a, a), direction=EQ
  nan = pred[] compare(b, b), direction=NE  only = pred[] and(number, nan)  ROOT l = pred[] or(below, only)"""


def _argsort(shape, axis, comparator):
    dims = ",".join(map(str, shape))
    return f"""less {{ {comparator} }}
    ENTRY e {{ x = f32[{dims}] parameter(0)  at = s32[{dims}] iota(), iota_dimension={axis}
      ROOT s = (f32[{dims}], s32[{dims}]) sort(x, at), dimensions={{{axis}}}, is_stable=true, to_apply=less }}"""


def _assert_sorts(run, shape, axis):
    """Assert that `run` stably sorts an array with many ties and some NaNs."""
    rng = np.random.default_rng(shape)
    x = rng.integers(-20, 20, shape).astype(np.float32)
    x[rng.random(shape) < 0.05] = np.nan
    values, order = run(x)
    np.testing.assert_array_equal(order, np.argsort(x, axis, kind="stable"))
    np.testing.assert_array_equal(values, np.sort(x, axis))


@pytest.mark.parametrize("length", [0, 1, 2, 3, 33, MAX_TILE_LENGTH - 1, MAX_TILE_LENGTH, MAX_TILE_LENGTH + 1, 20_011])
def test_lengths(length):
    _assert_sorts(simulate(_argsort([length], 0, TOTAL_ORDER)), [length], 0)


@pytest.mark.parametrize(("shape", "axis"), [((37, 5), 1), ((3, 70, 4), 1), ((2 * MAX_TILE_LENGTH + 5, 3), 0)])
def test_any_dimension_and_any_comparator_in_either_order(shape, axis):
    module = SimulatedModule(_argsort(shape, axis, NANS_LAST), "sm_80")
    for reverse in (False, True):
        _assert_sorts(module.load(reverse), shape, axis)
    assert assemble(module.artifact) == 0


def test_the_steps_within_a_tile_are_one_launch():
    def launches(length):
        return emitters.compile(_argsort([length], 0, TOTAL_ORDER), "sm_90").manifest["launches"]

    assert launches(MAX_TILE_LENGTH) == 1
    # The tiles are sorted in one launch. Then two merges take one and two global steps, and a launch in tiles each.
    assert launches(4 * MAX_TILE_LENGTH) == 1 + (1 + 1) + (2 + 1)


def test_a_sort_by_an_invalid_comparator_is_still_a_permutation():
    run = simulate(_argsort([MAX_TILE_LENGTH + 9], 0, f"{_PAIRS}  ROOT l = pred[] compare(a, b), direction=NE"))
    x = np.arange(MAX_TILE_LENGTH + 9, dtype=np.float32)
    np.testing.assert_array_equal(np.sort(run(x)[0]), x)


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(1, 300), (20, 13)])
def test_a_tile_has_no_bank_conflicts(shape, dtype):
    counts = counted(lambda x: lax.sort_key_val(x, -x), whole(*shape, dtype=dtype) * 2 + 1)
    assert counts.shared_passes
    assert counts.bank_conflicts == 0
