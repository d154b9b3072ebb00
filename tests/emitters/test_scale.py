"""Graphs that are too deep or too wide for a recursive pass still compile. benchmarks/scaling.py times bigger ones."""

import numpy as np
import pytest

import emitters
from benchmarks.scaling import calls, chain, wide
from emitters import limits
from emitters.hlo.readers import read
from tests.reference import evaluate

X = np.tile(np.float32([0, -1, 1, -0.5]), 64)


@pytest.mark.parametrize("shape", [chain, wide])
def test_thousands_of_instructions(shape):
    module = shape(3000)
    np.testing.assert_allclose(emitters.compile(module).load()(X)[0], evaluate(read(module), X)[0], rtol=1e-6)


def test_a_deep_stack_of_calls():
    assert emitters.compile(calls(6000)).load()(X)[0][:4].tolist() == [0, -np.inf, np.inf, -np.inf]


@pytest.mark.parametrize(
    "step",
    [
        "reverse({x}), dimensions={{0}}",
        "pad({x}, zero), padding=1_-1",
        "gather({x}, order), offset_dims={{}}, collapsed_slice_dims={{0}}, start_index_map={{0}},"
        " index_vector_dim=1, slice_sizes={{1}}",
        "reduce-window({x}, zero), window={{size=2 pad=1_0}}, to_apply=max",
    ],
)
def test_long_chains_of_data_movement(step):
    lines = "\n".join(f"v{n + 1} = f32[256] " + step.format(x=f"v{n}") for n in range(401))
    module = f"""max {{ a = f32[] parameter(0) b = f32[] parameter(1) ROOT c = f32[] maximum(a, b) }}
    ENTRY e {{ v0 = f32[256] parameter(0)  order = s32[256] parameter(1)  zero = f32[] constant(0)  {lines} }}"""
    order = np.random.default_rng(0).permutation(256).astype(np.int32)
    np.testing.assert_array_equal(emitters.compile(module).load()(X, order)[0], evaluate(read(module), X, order)[0])


def test_nesting_to_the_limit():
    depth, text = limits.NESTING - 1, "f0 { x = s32[] parameter(0) ROOT y = s32[] add(x, x) }\n"
    for n in range(depth):
        text += f"""f{n + 1} {{ x = s32[] parameter(0)  b = s32[2] broadcast(x), dimensions={{}}
          m = s32[2] map(b), dimensions={{0}}, to_apply=f{n}  s = s32[1] slice(m), slice={{[1:2]}}
          ROOT y = s32[] reshape(s) }}\n"""
    text += f"ENTRY e {{ x = s32[3] parameter(0)  ROOT y = s32[3] map(x), dimensions={{0}}, to_apply=f{depth} }}"
    assert emitters.compile(text).load()(np.int32([1, 2, 3]))[0].tolist() == [2, 4, 6]
