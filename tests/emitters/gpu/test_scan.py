"""Tests the GPU's scans as executed PTX."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import emitters
from tests.emitters.gpu.assemble import assemble
from tests.emitters.gpu.support import counted, waste
from tests.emitters.support import lower, normal, whole


def _recurrence(shape, axis):
    """Return a scan of h = a * h + b, whose reducer is not commutative, and whose initial value is no identity."""
    array = f"s32[{','.join(map(str, shape))}]"
    size = "x".join(str(extent if at == axis else 1) for at, extent in enumerate(shape))
    pad = "x".join(f"{extent - 1 if at == axis else 0}_0" for at, extent in enumerate(shape))
    return f"""
    then {{ a = s32[] parameter(0)  b = s32[] parameter(1)  c = s32[] parameter(2)  d = s32[] parameter(3)
      ac = s32[] multiply(a, c)  bc = s32[] multiply(b, c)  h = s32[] add(bc, d)
      ROOT t = (s32[], s32[]) tuple(ac, h) }}
    ENTRY e {{ a = {array} parameter(0)  b = {array} parameter(1)  three = s32[] constant(3)
      ROOT s = ({array}, {array}) reduce-window(a, b, three, three),
        window={{size={size} pad={pad}}}, to_apply=then }}"""


@pytest.mark.parametrize(
    ("shape", "axis", "launches"),
    [
        ((37, 6), 1, 1),
        ((3, 200), 1, 1),
        ((3, 2052), 1, 1),
        ((2, 301, 3), 1, 1),
        ((20, 40), 0, 1),
        ((2, 333, 9), 1, 3),
        ((8231,), 0, 3),
        ((2, 33004), 1, 3),
    ],
)
def test_a_general_reducer(shape, axis, launches):
    a, b = whole(*shape, dtype=np.int32) | 1, whole(*shape, seed=1, dtype=np.int32)
    expected, state = np.empty((2, *shape), np.int32), (3, 3)
    for step, (scale, shift) in enumerate(zip(*(np.moveaxis(x[None], axis + 1, 0) for x in (a, b)))):
        state = state[0] * scale, state[1] * scale + shift
        np.moveaxis(expected, axis + 1, 1)[:, step] = np.concatenate(state)
    counts = counted(_recurrence(shape, axis), a, b, expected=list(expected))
    assert (counts.launches, counts.bank_conflicts) == (launches, 0)


def test_a_scan_of_many_rows_touches_each_sector_once():
    x = whole(5, 4096)
    counts = counted(lower(lambda x: jnp.cumsum(x, 1), x), x, expected=[x.cumsum(1)])
    assert (counts.launches, waste(counts), counts.wide_bytes) == (1, 1, 2 * x.nbytes)


def test_a_long_sum_keeps_its_error_small_without_a_wider_type():
    x = np.abs(normal(100_000))
    expected = x[::-1].cumsum(dtype=np.float64)[::-1].astype(np.float32)
    counted(lambda x: lax.cumsum(x, reverse=True), x, tolerance=1e-6, expected=[expected])


def test_a_long_scan_does_not_spill():
    assert assemble(emitters.compile(_recurrence((1 << 26,), 0), "sm_80")) == 0
