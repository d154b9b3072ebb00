"""Products that use the dot-product instructions: on the CPU itself if it has them, and otherwise emulated."""

import re

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax

import emitters
from emitters.cpu.matmul import words
from emitters.pipeline import assembly
from hlokiln.format.targets import why_not_runnable
from tests.emitters.cpu.emulation import emulated
from tests.emitters.cpu.weights import Weights, integers, layer
from tests.emitters.support import compiled, whole

pytestmark = pytest.mark.skipif(bool(why_not_runnable("x86-64-v3")), reason="the emulation needs AVX2")
BF16 = ml_dtypes.bfloat16


def product(equation, dtype):
    return lambda a, b: jnp.einsum(equation, a, b, preferred_element_type=dtype)


def loaded(function, *arguments, target):
    with emulated(target) as name:
        return compiled(function, *arguments, target=name).load()


@pytest.mark.parametrize(
    ("left", "right", "contracted"),
    [("i1", "i1", (1, 2)), ("i1", "u1", (2, 1)), ("u1", "i1", (2, 2)), ("u1", "u1", (1, 1)), ("i2", "i1", (2, 2))],
)
def test_integers_over_their_whole_range(left, right, contracted):
    def extremes(dtype, side, axis):
        least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
        x = np.random.default_rng(side).integers(least, greatest, (2, side, 45), dtype, endpoint=True)
        x[:, 0], x[:, 1] = least, greatest
        return x.swapaxes(2, axis).copy()

    def multiply(a, b):
        return lax.dot_general(a, b, ((contracted[:1], contracted[1:]), ((0,), (0,))), preferred_element_type="i4")

    a, b = extremes(left, 19, contracted[0]), extremes(right, 37, contracted[1])
    rows, columns = a.astype("i4").swapaxes(2, contracted[0]), b.astype("i4").swapaxes(1, contracted[1])
    np.testing.assert_array_equal(loaded(multiply, a, b, target="x86-64-vnni")(a, b)[0], rows @ columns)


@pytest.mark.parametrize("equation", ["mk,nk->mn", "km,kn->nm"])
def test_bf16_in_pairs(equation):
    sizes = {"m": 130, "k": 129, "n": 137}
    a, b = (whole(*map(sizes.get, axes), dtype=BF16) for axes in equation[:5].split(","))
    a[3, 5], b[7, 7] = np.inf, np.nan
    (got,) = loaded(product(equation, "f4"), a, b, target="x86-64-zen4")(a, b)
    np.testing.assert_array_equal(got, np.einsum(equation, a.astype("f4"), b.astype("f4")))


@pytest.mark.parametrize("element", ["bf16", "s8"])
def test_steady_weights_are_put_in_words_as_they_are_packed(element):
    x, w = integers(-1, 2, (130, 128), element), integers(-1, 2, (139, 128), element)
    with emulated("x86-64-zen4") as target:
        module, arguments, _ = layer(x, Weights([w], lambda w: w, w), target, is_steady=True)
        artifact = emitters.compile(module, target)
    np.testing.assert_array_equal(artifact.load()(*arguments)[0], x.astype("i4") @ w.astype("i4").T + 1)
    assert "words=" in artifact.text("optimized-hlo")
    assert "materialize" not in artifact.text("optimized-hlo")


def test_no_subnormal_is_flushed(monkeypatch):
    def is_exact(function, first, second):
        a, b = np.zeros((2, 128, 128), BF16)
        a[5, :2], b[:2, 9] = first, second
        return function(a, b)[0][5, 9] == np.dot(first, second) != 0

    def cancelling(exponent):
        """Two products of normal numbers, whose sum is their last bit: 2 to the `exponent`."""
        return np.array([129, -128]) * 2.0**-60, np.array([129, 130]) * 2.0 ** (exponent + 60)

    subnormal = np.array([2.0**-130, 0]), np.array([2.0**100, 0])
    arguments = [np.zeros((128, 128), BF16)] * 2
    function = loaded(product("mk,kn->mn", "f4"), *arguments, target="x86-64-zen4")
    cases = [subnormal, subnormal[::-1], cancelling(-127), cancelling(-126)]
    assert all(is_exact(function, *case) for case in cases)
    # The check is needed, and is no stricter than it must be.
    monkeypatch.setattr(words, "_LEAST_EXPONENTS", words._LEAST_EXPONENTS - 1)
    assert not is_exact(loaded(product("mk,kn->mn", "f4"), *arguments, target="x86-64-zen4"), *cancelling(-127))


@pytest.mark.parametrize(
    ("target", "dtype", "result", "instructions"),
    [
        ("x86-64-v4", "i1", "i4", {"vpmaddwd"}),
        ("x86-64-vnni", "i1", "i4", {"vpdpbusd"}),
        ("x86-64-vnni", BF16, "f4", set()),
        ("x86-64-zen4", BF16, "f4", {"vdpbf16ps"}),
    ],
)
def test_llvm_selects_the_instruction(target, dtype, result, instructions):
    a = np.zeros((128, 192), dtype)
    listing = assembly(compiled(product("mk,kn->mn", result), a, a.T, target=target))
    assert set(re.findall(r"(vpmaddwd|vpdpbusd|vdpbf16ps)\s.*zmm", listing)) == instructions
