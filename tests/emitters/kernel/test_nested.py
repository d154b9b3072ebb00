"""Tests nested computations that are emitted as functions of their own, and random numbers inside control flow."""

import numpy as np
import pytest

import emitters
from hlokiln.errors import UnsupportedModule
from tests.emitters.gcds import assert_gcds, gcd_module


def test_a_reducer_a_map_and_a_combiner_may_contain_a_loop():
    assert_gcds(emitters.compile(gcd_module(301)).load(), 301)


def test_a_comparator_may_contain_arrays_and_a_dot():
    module = """
    norm { a = f32[] parameter(0)  m = f32[20,20] broadcast(a), dimensions={}  i = f32[20,20] iota(), iota_dimension=1
      n = f32[20,20] add(m, i)  table = f32[2] constant({1, 0})
      p = f32[20,20] dot(n, n), lhs_contracting_dims={0}, rhs_contracting_dims={0}
      c = f32[1,1] slice(p), slice={[0:1], [0:1]}  r = f32[] reshape(c)
      one = f32[1] slice(table), slice={[0:1]}  o = f32[] reshape(one)  ROOT s = f32[] multiply(r, o) }
    less { a = f32[] parameter(0)  b = f32[] parameter(1)  x = f32[] call(a), to_apply=norm
      y = f32[] call(b), to_apply=norm  ROOT l = pred[] compare(x, y), direction=LT }
    ENTRY e { x = f32[9] parameter(0)  ROOT s = f32[9] sort(x), dimensions={0}, to_apply=less }"""
    x = [3, -1, 0, 8, -7, 2, -4, 6, 5]
    assert emitters.compile(module).load()(np.float32(x))[0].tolist() == sorted(x, key=abs)


DRAW = "low = f32[] constant(0)  high = f32[] constant(1)  r = f32[] rng(low, high), distribution=rng_uniform"


def test_each_loop_iteration_and_each_map_element_draws_a_new_random_number():
    module = f"""
    draw {{ x = f32[] parameter(0)  {DRAW}  ROOT y = f32[] add(x, r) }}
    more {{ s = (s32[], f32[4,8]) parameter(0)  i = s32[] get-tuple-element(s), index=0  n = s32[] constant(4)
      ROOT go = pred[] compare(i, n), direction=LT }}
    step {{ s = (s32[], f32[4,8]) parameter(0)  i = s32[] get-tuple-element(s), index=0
      x = f32[4,8] get-tuple-element(s), index=1  zero = s32[] constant(0)  one = s32[] constant(1)
      row = f32[1,8] dynamic-slice(x, i, zero), dynamic_slice_sizes={{1,8}}
      drawn = f32[1,8] map(row), dimensions={{0,1}}, to_apply=draw
      y = f32[4,8] dynamic-update-slice(x, drawn, i, zero)  j = s32[] add(i, one)
      ROOT t = (s32[], f32[4,8]) tuple(j, y) }}
    ENTRY e {{ s = (s32[], f32[4,8]) parameter(0)  ROOT w = (s32[], f32[4,8]) while(s), condition=more, body=step }}"""
    run, zeros = emitters.compile(module).load(), np.zeros((4, 8), np.float32)
    _, first = run(0, zeros, seed=1)
    assert len(set(first.flat)) == 32
    np.testing.assert_array_equal(run(0, zeros, seed=1)[1], first)
    assert not np.array_equal(run(0, zeros)[1], run(0, zeros)[1])


def test_a_random_reducer_is_refused():
    module = f"""noisy {{ a = f32[] parameter(0)  b = f32[] parameter(1)  {DRAW}  ROOT y = f32[] add(a, r) }}
    ENTRY e {{ x = f32[8] parameter(0)  z = f32[] constant(0)
      ROOT total = f32[] reduce(x, z), dimensions={{0}}, to_apply=noisy }}"""
    with pytest.raises(UnsupportedModule, match=r"total.*rng"):
        emitters.compile(module)
