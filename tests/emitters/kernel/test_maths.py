"""Checks the elementary functions against wider arithmetic, and remainder and fma against exact arithmetic."""

import re
from fractions import Fraction
from pathlib import Path

import mpmath
import numpy as np
import pytest

from emitters.hlo.shapes import F32, F64
from tests.differential.compare import RUNNABLE_TARGETS
from tests.emitters.kernel.accuracy import REFERENCES, WIDER, arguments, errors_in_ulp, samples
from tests.emitters.kernel.bare_loops import (
    BEST_TARGET,
    apply,
    compile_loop,
    each_target,
    literal,
    operation,
    parameter,
)
from tests.emitters.kernel.values import all_combinations, assert_same, edge_values

each_type = pytest.mark.parametrize("element", [F32, F64], ids=repr)


def documented_bounds():
    """Return each function's error bounds in ULP, read from the table in docs/numerics.md."""
    page = (Path(__file__).parents[3] / "docs/numerics.md").read_text()
    rows = re.findall(r"^\| `([\w-]+)` \| ([\d.]+) \| ([\d.]+) \|", page, re.MULTILINE)
    return {opcode: {F32: float(single), F64: float(double)} for opcode, single, double in rows}


def test_every_function_has_a_documented_bound_of_at_most_three_ulp():
    bounds = documented_bounds()
    assert bounds.keys() == REFERENCES.keys()
    assert max(bound for row in bounds.values() for bound in row.values()) <= 3


@each_type
@pytest.mark.parametrize("opcode", REFERENCES)
def test_error_is_within_the_documented_bound(opcode, element):
    inputs = arguments(opcode, element, 3000)
    want = REFERENCES[opcode](*(x.astype(WIDER[element]) for x in inputs))
    for target in RUNNABLE_TARGETS:
        got = apply(target, opcode, *inputs)
        errors = errors_in_ulp(got, want)
        at = errors.argmax()
        assert errors[at] <= documented_bounds()[opcode][element], (target, [x[at] for x in inputs], got[at], want[at])


@each_type
@pytest.mark.parametrize("opcode", ["exponential", "log", "rsqrt", "sine", "tan", "power", "remainder"])
def test_result_depends_on_neither_lane_count_nor_neighbours(opcode, element):
    inputs = arguments("power" if opcode == "remainder" else opcode, element, 200)
    alone = apply(BEST_TARGET, opcode, *inputs, lanes=1)
    for lanes in (2, 16, 32):
        assert_same(apply(BEST_TARGET, opcode, *inputs, lanes=lanes), alone, *inputs, what=f"{lanes} lanes")


@each_type
@each_target
def test_bounded_functions_stay_within_one_and_reach_it(target, element):
    x, p = np.linspace(-40, 40, 200_001).astype(element.dtype), parameter(element)
    roots = [operation(opcode, p) for opcode in ("tanh", "erf", "logistic", "sine", "cosine")]
    results = compile_loop(target, [p], roots)(x)
    assert max(abs(result).max() for result in results) == 1
    assert [result[-1] for result in results[:3]] == [1, 1, 1]


@each_type
@each_target
def test_round_numbers_give_exact_results(target, element):
    info = np.finfo(element.dtype)
    exponents = np.arange(info.minexp - info.nmant, info.maxexp)
    powers_of_two, small = np.ldexp(element.dtype.type(1), exponents), np.arange(-200, 200).astype(element.dtype)
    assert_same(apply(target, "exp2", exponents.astype(element.dtype)), powers_of_two)
    assert_same(apply(target, "log2", powers_of_two), exponents.astype(element.dtype))
    assert_same(apply(target, "cbrt", small**3), small)
    assert_same(apply(target, "rsqrt", powers_of_two[exponents % 2 == 0]), powers_of_two[exponents % 2 == 0] ** -0.5)
    base, exponent = all_combinations(np.arange(9), 2)
    got = apply(target, "power", base.astype(element.dtype), exponent.astype(element.dtype))
    assert_same(got, (base**exponent).astype(element.dtype), base, exponent)


@each_target
def test_the_angles_closest_to_a_multiple_of_half_pi_are_reduced_accurately(target):
    x = np.array([np.ldexp(6381956970095103.0, 797), np.ldexp(6411027962775774.0, -47), 1e22, 355.0])
    for opcode, function in (("sine", mpmath.sin), ("cosine", mpmath.cos), ("tan", mpmath.tan)):
        want = np.array([float(function(angle)) for angle in x])
        np.testing.assert_array_max_ulp(apply(target, opcode, x), want, 2)


@each_type
@each_target
def test_a_power_with_a_constant_exponent_is_within_the_bound(target, element):
    exponents, p = [-1, -0.5, 0, 0.5, 1, 2, 3, 4.5], parameter(element)
    (x,) = arguments("log", element, 1000)
    results = compile_loop(target, [p], [operation("power", p, literal(y, element)) for y in exponents])(x)
    for y, got in zip(exponents, results):
        want = np.power(x.astype(WIDER[element]), np.full(x.size, y, WIDER[element]))
        assert errors_in_ulp(got, want).max() <= documented_bounds()["power"][element], y


@each_type
@each_target
def test_remainder_is_exact(target, element):
    rng = np.random.default_rng(1)
    x, y = arguments("atan2", element, 2000)
    # These dividends are nearly multiples of the divisor, so the quotient may round up to an integer.
    multiples = (y * np.round(2 ** rng.uniform(0, 60, y.size))).astype(element.dtype)
    largest = np.full_like(y, np.finfo(element.dtype).max)
    parts = (largest / rng.integers(1, 99, y.size)).astype(element.dtype)
    x, y = np.concatenate([x, multiples, largest]), np.concatenate([y, y, parts])
    assert_same(apply(target, "remainder", x, y), np.fmod(x, y), x, y)


def exact_fma(x, y, z):
    """Return x * y + z, computed in fractions and rounded once."""
    if not np.isfinite([x, y]).all() or x == 0 or y == 0:
        return x * y + z
    if not np.isfinite(z):
        return z
    total, info = Fraction(float(x)) * Fraction(float(y)) + Fraction(float(z)), np.finfo(x.dtype)
    exponent = abs(total.numerator).bit_length() - total.denominator.bit_length()
    place = max(exponent, info.minexp) - info.nmant
    return np.copysign(np.ldexp(x.dtype.type(round(total / Fraction(2) ** place)), place), -1 if total < 0 else 1)


@each_type
def test_fma_rounds_once(element):
    rng, info = np.random.default_rng(2), np.finfo(element.dtype)
    x, y, z = (rng.permutation(samples(rng, element, 200)) for _ in range(3))
    # Short significands make products that end exactly on a tie, which a tiny addend must break.
    a, b = ((rng.integers(1, 2 ** (info.nmant // 2 + 2), x.size) | 1).astype(element.dtype) for _ in range(2))
    edges = all_combinations(edge_values(element)[np.r_[0:5, 9:14, 21:23]], 3)
    cases = [(x, y, z), (x, y, -(x * y)), (x, y, x * y * z), (a, b, z), edges]
    inputs = [np.concatenate(column) for column in zip(*cases)]
    want = np.array([exact_fma(*row) for row in zip(*inputs)], element.dtype)
    for target in RUNNABLE_TARGETS:
        assert_same(apply(target, "fma", *inputs), want, *inputs, what=target)
