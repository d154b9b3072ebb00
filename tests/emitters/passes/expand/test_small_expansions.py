"""Batch normalisation, select-and-scatter, conversions, and the operations that are trivial on one device."""

import jax
import ml_dtypes
import numpy as np
import pytest

import emitters
from hlokiln.format.dtypes import DTYPES
from tests.emitters.passes.support import assert_close, module_text, normal, run, shape_of
from tests.reference.xla import run_on_xla

SCALAR_FUNCTIONS = """
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = f32[] add(a, b) }
at_least { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT r = pred[] compare(a, b), direction=GE }
"""


def test_batch_norm_and_its_gradient():
    x, output_grad = normal((5, 3, 7), "f4") + 100, normal((5, 3, 7), "f4", seed=1)
    scale, offset = normal((2, 3), "f4", seed=2)

    def normalise(x, scale, offset):
        centred = x - x.mean((0, 2), keepdims=True)
        return centred / (x.var((0, 2), keepdims=True) + 0.125) ** 0.5 * scale[:, None] + offset[:, None]

    with jax.enable_x64():
        want, backward = jax.vjp(normalise, *(v.astype(float) for v in (x, scale, offset)))
        want_grads = backward(output_grad.astype(float))
    triple, options = "(f32[5,3,7], f32[3], f32[3])", "epsilon=0.125, feature_index=1"
    trained, mean, variance = run(f"{triple} batch-norm-training(p0, p1, p2), {options}", x, scale, offset)
    assert_close(mean, x.mean((0, 2), float), 4)
    assert_close(variance, x.var((0, 2), float), 8)
    five = "p0, p1, p2, p3, p4"
    (inferred,) = run(f"f32[5,3,7] batch-norm-inference({five}), {options}", x, scale, offset, mean, variance)
    grads = run(f"{triple} batch-norm-grad({five}), {options}", x, scale, mean, variance, output_grad)
    # The mean is 100 times the deviation, so its rounding error is magnified about as much in the results.
    for got, expected in zip([trained, inferred, *grads], [want, want, *want_grads]):
        assert_close(got, np.asarray(expected), 200)


@pytest.mark.parametrize(
    ("window", "dims"),
    [("size=2x2 stride=2x2", (3, 3)), ("size=3x2", (4, 6)), ("size=3x3 stride=2x2 pad=1_1x2_0", (3, 4))],
)
def test_select_and_scatter_matches_xla_on_ties(window, dims):
    arguments = normal((6, 7), "f4").round() - 5, (8 * normal(dims, "f4")).round(), np.float32(0)
    root = f"f32[6,7] select-and-scatter(p0, p1, p2), window={{{window}}}, select=at_least, scatter=add"
    want = run_on_xla(module_text(root, *arguments, computations=SCALAR_FUNCTIONS), *arguments)
    np.testing.assert_array_equal(run(root, *arguments, computations=SCALAR_FUNCTIONS), want)


def test_select_and_scatter_drops_a_window_of_padding():
    root = "f32[2] select-and-scatter(p0, p1, p2), window={size=2 pad=2_0}, select=at_least, scatter=add"
    (got,) = run(root, np.float32([-9, -8]), np.float32([1, 2, 4]), np.float32(10), computations=SCALAR_FUNCTIONS)
    assert got.tolist() == [12, 14]


@pytest.mark.parametrize(
    ("wide", "narrow"),
    [("f32", "u8"), ("s64", "bf16"), ("c64", "f32"), ("c128", "s16"), ("c128", "c64"), ("u64", "c64")],
)
def test_bitcast_between_widths(wide, narrow):
    # No byte has its high exponent bits set, so there is no NaN.
    x = np.random.default_rng(0).integers(0, 112, 48, np.uint8).view(DTYPES[wide])
    pieces = x.view(DTYPES[narrow])
    if len(pieces) > len(x):
        pieces = pieces.reshape(len(x), -1)
    for source, want in ((x, pieces), (pieces, x)):
        (got,) = run(f"{shape_of(want)} bitcast-convert(p0)", source)
        np.testing.assert_array_equal(got, want, strict=True)


def test_bitcast_packs_nibbles_low_first():
    nibbles = np.array([[1, -2], [-8, 7]], ml_dtypes.int4)
    assert run("u8[2] bitcast-convert(p0)", nibbles)[0].tolist() == [0xE1, 0x78]
    assert run("s4[2,2] bitcast-convert(p0)", np.uint8([0xE1, 0x78]))[0].tolist() == nibbles.tolist()


def test_stochastic_convert():
    x = np.float16([2.25, 2.25, -2.75, -2.75, 3, 127.5, -1000, np.nan])
    random = np.uint16([0x3FFF, 0x4000, 0xBFFF, 0xC000, 0, 0, 0, 0])
    assert run("s8[8] stochastic-convert(p0, p1)", x, random)[0].tolist() == [3, 2, -3, -2, 3, 127, -128, 0]


@pytest.mark.parametrize(
    ("root", "want"),
    [
        ("f32[2] all-reduce(p0), replica_groups={}, to_apply=add", [[1, 2]]),
        ("(f32[2], f32[2]) all-reduce(p0, p1), replica_groups={{0}}, to_apply=add", [[1, 2], [3, 4]]),
        ("f32[2] all-gather(p1), replica_groups={{0}}, dimensions={0}", [[3, 4]]),
        ("f32[2] reduce-scatter(p0), replica_groups={{0}}, dimensions={0}, to_apply=add", [[1, 2]]),
        ("(f32[2]) all-to-all(p0), replica_groups={{0}}", [[1, 2]]),
        ("f32[2] collective-broadcast(p0), replica_groups={{0}}", [[1, 2]]),
        ("f32[2] collective-permute(p0), source_target_pairs={{0,0}}", [[1, 2]]),
        ("f32[2] collective-permute(p0), source_target_pairs={}", [[0, 0]]),
        ('f32[2] custom-call(p1), custom_call_target="Sharding"', [[3, 4]]),
        ('f32[2] custom-call(p1), custom_call_target="LayoutConstraint"', [[3, 4]]),
        ('f32[2] custom-call(p1), custom_call_target="annotate_device_placement"', [[3, 4]]),
        ('b(f32[2]{0}) custom-call(p1), custom_call_target="Pin"', [[3, 4]]),
        ('f32[3] custom-call(), custom_call_target="AllocateBuffer"', [[0, 0, 0]]),
        ('b(f32[3]) custom-call(), custom_call_target="CreateBuffer"', [[0, 0, 0]]),
        ('(f32[2], f32[2]) custom-call(p1, p0), custom_call_target="xla.sdy.GlobalToLocalShape"', [[3, 4], [1, 2]]),
        ("f32[2] copy-done((f32[2], f32[2], u32[]) copy-start(p0))", [[1, 2]]),
        ("s32[] get-dimension-size(p0), dimensions={0}", [2]),
        ("u32[] replica-id()", [0]),
    ],
)
def test_an_operation_is_trivial_on_one_device(root, want):
    results = run(root, np.float32([1, 2]), np.float32([3, 4]), computations=SCALAR_FUNCTIONS)
    assert [result.tolist() for result in results] == want


def test_an_annotation_with_no_result_adds_none():
    module = """ENTRY e {
      x = f32[2] parameter(0)
      mark = () custom-call(x), custom_call_target="xla.sdy.ShardingGroup"
      ROOT results = tuple(mark, negate(x))
    }"""
    assert [result.tolist() for result in emitters.compile(module).load()(np.float32([1, 2]))] == [[-1, -2]]
