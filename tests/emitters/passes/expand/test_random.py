"""`rng-bit-generator` gives XLA's bits exactly, and the draws of `rng` pass statistical tests."""

import ml_dtypes
import numpy as np
import pytest
import scipy.stats

import emitters
from tests.emitters.passes.support import module_text, run, shape_of
from tests.reference.xla import run_on_xla

DRAWS = 20_000
SIGNIFICANCE = 1e-4


@pytest.mark.parametrize(
    ("algorithm", "state_length", "output"),
    [
        *(("rng_three_fry", 2, output) for output in ("u32[]", "u32[3,4,6]", "u16[3,7,5]", "u8[1]", "u64[3,5]")),
        *(("rng_philox", 3, output) for output in ("u32[5,7]", "u64[9]", "u8[]")),
        ("rng_philox", 2, "u16[33]"),
        ("rng_default", 2, "u64[4,4]"),
    ],
)
def test_bits_match_xla(algorithm, state_length, output):
    # The counter's lower half is about to overflow, which tests the carry into its upper half.
    state = np.array([0x0123456789ABCDEF, 2**64 - 3, 7][:state_length], np.uint64)
    root = f"({shape_of(state)}, {output}) rng-bit-generator(p0), algorithm={algorithm}"
    for got, want in zip(run(root, state), run_on_xla(module_text(root, state), state), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def sampler(distribution, a, b, dtype):
    bounds = np.array(a, dtype), np.array(b, dtype)
    root = f"{shape_of(bounds[0], [DRAWS])} rng(p0, p1), distribution={distribution}"
    function = emitters.compile(module_text(root, *bounds)).load()
    return lambda **seed: function(*bounds, **seed)[0]


@pytest.mark.parametrize(("a", "b", "dtype"), [(-2, 5, "f4"), (0, 1, "f8"), (-3e38, 3e38, "f4"), (0, 1, "f2")])
def test_uniform_floats(a, b, dtype):
    x = sampler("rng_uniform", a, b, dtype)(seed=1).astype(float)
    assert a <= x.min() <= x.max() < b
    assert scipy.stats.kstest(x, "uniform", (a, b - a)).pvalue > SIGNIFICANCE


@pytest.mark.parametrize(
    ("a", "b", "dtype"),
    [(-3, 4, "i4"), (-128, 127, "i1"), (2**64 - 6, 2**64 - 1, "u8"), (128, 136, ml_dtypes.bfloat16)],
)
def test_every_value_of_a_small_range_is_equally_likely(a, b, dtype):
    values, counts = np.unique(sampler("rng_uniform", a, b, dtype)(seed=2), return_counts=True)
    assert values.tolist() == list(range(a, b))
    assert scipy.stats.chisquare(counts).pvalue > SIGNIFICANCE


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_normal_draws_are_independent_and_repeatable(dtype):
    draw = sampler("rng_normal", 3, 2, dtype)
    x = draw(seed=3)
    assert scipy.stats.kstest((x - 3) / 2, "norm").pvalue > SIGNIFICANCE
    assert scipy.stats.pearsonr(x[1:], x[:-1]).pvalue > SIGNIFICANCE
    assert scipy.stats.pearsonr(x, draw(seed=4)).pvalue > SIGNIFICANCE
    assert (x == draw(seed=3)).all()
    assert (draw() != draw()).any()


def test_a_loop_s_condition_and_body_draw_different_numbers():
    draw = "r = f32[] rng(f32[] constant(0), f32[] constant(1)), distribution=rng_uniform"
    module = f"""
    heads {{ last = f32[] parameter(0)  {draw}  ROOT go = compare(r, f32[] constant(0.5)), direction=LT }}
    step {{ last = f32[] parameter(0)  ROOT {draw} }}
    ENTRY e {{ none = f32[] constant(-1)  ROOT last = while(none), condition=heads, body=step }}"""
    function = emitters.compile(module).load()
    last = np.array([function(seed=seed)[0] for seed in range(400)])
    assert scipy.stats.kstest(last[last >= 0], "uniform").pvalue > SIGNIFICANCE
