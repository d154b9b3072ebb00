"""Each complex function agrees with mpmath over the whole range, and has the special values of C99's Annex G."""

import functools
import itertools

import mpmath
import numpy as np
import pytest

import emitters
from tests.emitters.passes.support import module_text, shape_of

# Every module has this many elements, enough for the grid of special values, so that each compiles once.
COUNT = 121
EXACT = {
    "acos": mpmath.acos,
    "acosh": mpmath.acosh,
    "asin": mpmath.asin,
    "asinh": mpmath.asinh,
    "atan": mpmath.atan,
    "atanh": mpmath.atanh,
    "cbrt": mpmath.cbrt,
    "cosh": mpmath.cosh,
    "cosine": mpmath.cos,
    "exponential": mpmath.exp,
    "exponential-minus-one": lambda z: mpmath.exp(z) - 1,
    "log": mpmath.log,
    "log-plus-one": lambda z: mpmath.log(1 + z),
    "log10": mpmath.log10,
    "log2": lambda z: mpmath.log(z, 2),
    "logistic": lambda z: 1 / (1 + mpmath.exp(-z)),
    "rsqrt": lambda z: 1 / mpmath.sqrt(z),
    "sign": mpmath.sign,
    "sine": mpmath.sin,
    "sinh": mpmath.sinh,
    "sqrt": mpmath.sqrt,
    "tan": mpmath.tan,
    "tanh": mpmath.tanh,
}
ANNEX_G = {
    "acos": np.arccos,
    "acosh": np.arccosh,
    "asin": np.arcsin,
    "asinh": np.arcsinh,
    "atanh": np.arctanh,
    "cosh": np.cosh,
    "cosine": np.cos,
    "exponential": np.exp,
    "log": np.log,
    "sine": np.sin,
    "sinh": np.sinh,
    "sqrt": np.sqrt,
    "tan": np.tan,
    "tanh": np.tanh,
}
both_types = pytest.mark.parametrize("dtype", [np.complex64, np.complex128])


@functools.cache
def compiled(opcode, dtype, arity, allow_contraction):
    x = np.zeros(COUNT, dtype)
    result = shape_of(x.real if opcode == "abs" else x)
    operands = ", ".join(f"p{n}" for n in range(arity))
    module = module_text(f"{result} {opcode}({operands})", *[x] * arity)
    return emitters.compile(module, options={"allow_contraction": allow_contraction}).load()


def apply(opcode, *operands, allow_contraction=True):
    padded = [np.resize(x, COUNT) for x in operands]
    return compiled(opcode, padded[0].dtype, len(padded), allow_contraction)(*padded)[0][: len(operands[0])]


def hard_points(dtype, seed=0):
    """Return points with parts of any size, and with parts near zeros, poles, branch points and overflow thresholds."""
    random, info = np.random.default_rng(seed), np.finfo(dtype)
    size = (2, COUNT // 2)
    choices = [
        2 ** random.uniform(info.minexp - info.nmant, info.maxexp - 0.01, size),
        2 ** random.uniform(-info.nmant, 6, size),
        random.uniform(0, 3, size),
        random.choice([1, np.pi / 2, np.pi], size) + random.normal(size=size) * 2 ** random.uniform(-40, -2, size),
        np.log(info.max) + random.uniform(-2, 1, size),
        random.choice([info.max, info.smallest_subnormal], size),
    ]
    real, imag = np.choose(random.choice([0, 0, 1, 1, 2, 2, 3, 3, 4, 5], size), choices) * random.choice([-1, 1], size)
    return (real + 1j * imag).astype(dtype)


def assert_within(ulps, opcode, exact, *operands):
    info = np.finfo(operands[0].dtype)
    # Enough bits that 1 + z keeps every bit of the smallest z.
    with mpmath.workprec(2 * info.maxexp + 4 * info.nmant):
        points = list(zip(*(x.tolist() for x in operands)))
        wanted = [exact(*map(mpmath.mpc, point)) for point in points]
        for allow_contraction in (True, False):
            results = apply(opcode, *operands, allow_contraction=allow_contraction).tolist()
            for point, got, want in zip(points, results, wanted):
                if np.isinf(got):
                    assert max(abs(want.real), abs(want.imag)) > float(info.max * (1 - ulps * info.eps)), (point, got)
                else:
                    ulp = max(abs(want) * float(info.eps), float(info.smallest_subnormal))
                    assert abs(got - want) <= ulps * ulp, (point, got, complex(want), allow_contraction)


@both_types
@pytest.mark.parametrize("opcode", EXACT)
def test_accuracy(opcode, dtype):
    assert_within(16, opcode, EXACT[opcode], hard_points(dtype))


@both_types
def test_abs_and_divide_survive_any_scale(dtype):
    assert_within(4, "abs", abs, hard_points(dtype))
    assert_within(8, "divide", lambda a, b: a / b, hard_points(dtype), hard_points(dtype, 1))


@both_types
@pytest.mark.parametrize("base", [2, 10])
def test_exp2_and_exp10(base, dtype):
    real, imag = np.random.default_rng(0).uniform(-1.1, 1.1, (2, COUNT)) * np.log(np.finfo(dtype).max) / np.log(base)
    assert_within(16, f"exp{base}", lambda z: base**z, (real + 1j * imag).astype(dtype))
    many_turns = np.random.default_rng(1).uniform(-1e10, 1e10, COUNT) / np.log(base)
    assert_within(16, f"exp{base}", lambda z: base**z, (real / 2 + 1j * many_turns).astype(dtype))


@both_types
def test_power(dtype):
    random = np.random.default_rng(0)
    exponents = (random.uniform(-9, 9, COUNT) + 1j * random.uniform(-9, 9, COUNT)).astype(dtype)
    assert_within(128, "power", mpmath.power, hard_points(dtype), exponents[: COUNT // 2])
    bases, exponents = np.array([[0, 0, np.nan, 1, np.inf, np.inf], [0, 2.5, 0, np.inf, 2, -1]], dtype)
    np.testing.assert_array_equal(apply("power", bases, exponents), [1, 0, 1, 1, np.inf, 0])


def large_powers(dtype, size, seed=0):
    """Return bases anywhere, on the unit circle and next to 1, with exponents that make |w log z| about `size`."""
    random, third = np.random.default_rng(seed), COUNT // 3
    turns = np.exp(1j * random.uniform(-np.pi, np.pi, (2, third)))
    near_one = 1 + turns[1] * 2 ** random.uniform(-np.finfo(dtype).nmant, 0, third)
    bases = np.concatenate([hard_points(dtype, seed)[:third], turns[0], near_one]).astype(dtype)
    # Nearly all of w log z has to be a rotation, or the result would overflow or vanish.
    products = random.uniform(-20, 20, len(bases)) + 1j * size * random.choice([-1, 1], len(bases))
    logarithms = np.log(bases.astype(np.complex128))
    with np.errstate(all="ignore"):
        exponents = (products / logarithms).astype(dtype)
        in_range = abs((exponents * logarithms).real) < 60
    return bases[in_range], exponents[in_range]


@both_types
@pytest.mark.parametrize("size", [1e2, 1e4, 1e7, 1e10])
def test_the_error_of_power_does_not_grow_with_the_exponent(size, dtype):
    bases, exponents = large_powers(dtype, size)
    assert len(bases) > 10
    assert_within(128, "power", mpmath.power, bases, exponents)


@both_types
def test_large_whole_powers_of_minus_one_and_i_are_accurate(dtype):
    bases, exponents, want = np.array([[-1, 1j, -1j], [1_000_001, 4_000_002, 4001], [-1, -1, -1j]], dtype)
    np.testing.assert_allclose(apply("power", bases, exponents), want, rtol=np.finfo(dtype).eps)


@both_types
def test_atan2(dtype):
    def exact(y, x):
        return -1j * mpmath.log((x + 1j * y) / mpmath.sqrt(x * x + y * y))

    random = np.random.default_rng(0)
    sizes = 2 ** random.uniform(-20, 20, (2, COUNT)) * float(np.finfo(dtype).max) ** random.uniform(-0.7, 0.7, COUNT)
    y, x = (sizes * np.exp(1j * random.uniform(-np.pi, np.pi, (2, COUNT)))).astype(dtype)
    assert_within(128, "atan2", exact, y, x)


@both_types
@pytest.mark.parametrize("opcode", ANNEX_G)
def test_special_values(opcode, dtype):
    parts = [0.0, -0.0, 1, -1, 2, -2, 0.5, 1000, np.inf, -np.inf, np.nan]
    z = np.array([complex(*pair) for pair in itertools.product(parts, parts)], dtype)
    with np.errstate(all="ignore"):
        want = ANNEX_G[opcode](z)
    got = apply(opcode, z)
    # Annex G leaves some signs open when a part of the argument is NaN, or an angle is infinite.
    sign_is_fixed = np.isfinite(z) if opcode[0] != "a" and opcode not in ("log", "sqrt") else ~np.isnan(z)
    for got_part, want_part in ((got.real, want.real), (got.imag, want.imag)):
        wrong = ~np.isclose(abs(got_part), abs(want_part), rtol=1e-5, atol=1e-40, equal_nan=True)
        wrong |= sign_is_fixed & ~np.isnan(want_part) & (np.signbit(got_part) != np.signbit(want_part))
        assert not wrong.any(), list(zip(z[wrong], got[wrong], want[wrong]))


@both_types
def test_division_recovers_infinities_and_zeros(dtype):
    infinite, half_nan = complex(np.inf, np.inf), complex(np.inf, np.nan)
    dividends, divisors = np.array([[1 + 1j, infinite, half_nan, 1 + 1j, 3, 0], [0, 2, 1 + 1j, infinite, half_nan, 0]])
    quotients = apply("divide", dividends.astype(dtype), divisors.astype(dtype))
    assert np.isinf(quotients[:3]).all()
    assert (quotients[3:5] == 0).all()
    assert np.isnan(quotients[5])
