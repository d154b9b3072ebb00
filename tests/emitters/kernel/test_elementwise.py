"""Checks every elementwise operation on every real type against the NumPy reference."""

import re

import ml_dtypes
import numpy as np
import pytest

from emitters.hlo.shapes import BF16, ELEMENT_TYPES, F16, F32, F64, PRED, S8, S32, S64, U32, U64
from emitters.kernel.codegen import assembly
from emitters.kernel.elements.elementwise import _OPERATIONS
from emitters.machine import MACHINES
from emitters.planning.costs import COSTS
from tests.differential.compare import RUNNABLE_TARGETS
from tests.emitters.kernel.accuracy import REFERENCES
from tests.emitters.kernel.bare_loops import (
    BEST_TARGET,
    apply,
    compile_loop,
    each_target,
    literal,
    loop_text,
    operation,
    parameter,
)
from tests.emitters.kernel.values import REALS, all_combinations, assert_same, edge_values, every_value, random_bits
from tests.reference.elementwise import ELEMENTWISE

# The opcodes that have exactly one right answer, by their number of operands.
ON_PREDS = {1: "not", 2: "add and maximum minimum multiply or xor", 3: "clamp"}
ON_INTEGERS = {
    1: "abs count-leading-zeros negate not popcnt sign",
    2: "add and divide maximum minimum mulhi multiply or power remainder shift-left shift-right-arithmetic "
    "shift-right-logical subtract xor",
    3: "clamp",
}
ON_FLOATS = {
    1: "abs ceil floor imag is-finite negate real round-nearest-afz round-nearest-even sign sqrt",
    2: "add divide maximum minimum multiply remainder subtract",
    3: "clamp",
}
DIRECTIONS = ("EQ", "NE", "LT", "LE", "GT", "GE")


def exact_operations(element, x, y, z):
    table = ON_PREDS if element is PRED else ON_FLOATS if element.is_float else ON_INTEGERS
    roots = [operation(opcode, *(x, y, z)[:arity]) for arity, opcodes in table.items() for opcode in opcodes.split()]
    roots += [operation("compare", x, y, direction=direction, total_order=False) for direction in DIRECTIONS]
    return [*roots, operation("select", roots[-2], y, z)]


def functions(x, y):
    return [operation(opcode, *[x, y][: 2 if opcode in ("atan2", "power") else 1]) for opcode in REFERENCES]


def operands(element):
    """Return three arrays of operands. The first two hold every pair of edge values, or of all values of a byte."""
    rng = np.random.default_rng(0)
    x, y = all_combinations(every_value(element) if element.bits <= 8 else edge_values(element), 2)
    if element.bits > 8:
        moderate = (rng.normal(size=(2, 500)) * 2 ** rng.uniform(0, 14, (2, 500))).astype(np.int64) / 4
        moderate = (moderate if element.is_float else moderate.astype(np.int64)).astype(element.dtype)
        x, y = (np.concatenate([v, random_bits(rng, element, 500), more]) for v, more in zip((x, y), moderate))
    return x, y, rng.permutation(x)


def evaluate(node, given):
    if node.opcode == "parameter":
        return given[node]
    if node.opcode == "constant":
        return np.full(len(next(iter(given.values()))), node.attributes["literal"])
    return ELEMENTWISE[node.opcode](node, *(evaluate(operand, given) for operand in node.operands))


def check(parameters, roots, inputs, configurations):
    """Assert that the `roots` match the reference exactly, for each target and number of lanes in `configurations`."""
    wanted = [evaluate(root, dict(zip(parameters, inputs))) for root in roots]
    for target, lanes in configurations:
        for root, got, want in zip(roots, compile_loop(target, parameters, roots, lanes)(*inputs), wanted):
            constants = [operand.attributes.get("literal") for operand in root.operands]
            assert_same(got, want, *inputs, what=f"{target} x{lanes} {root.opcode} {constants} {root.attributes}")


def native_widths(element):
    """Return each target that this machine runs, with the lanes that fill one of its vectors."""
    return [(target, MACHINES[target].vector_bytes // max(element.size, 4)) for target in RUNNABLE_TARGETS]


def test_every_opcode_is_tested():
    tabled = " ".join(opcodes for table in (ON_INTEGERS, ON_FLOATS) for opcodes in table.values()).split()
    tested_apart = ["bitcast-convert", "compare", "convert", "digamma", "fma", "lgamma", "reduce-precision", "select"]
    assert {*tabled, *tested_apart, *REFERENCES} == COSTS.keys() == _OPERATIONS.keys()


@pytest.mark.parametrize("element", REALS, ids=repr)
def test_exact_operations_match_the_reference(element):
    parameters, inputs = [parameter(element) for _ in range(3)], operands(element)
    roots, configurations = exact_operations(element, *parameters), [*native_widths(element), (BEST_TARGET, 1)]
    if element.is_float and element.bits <= 8:  # test_formats.py tries their conversions on every target.
        configurations = configurations[-2:-1]
    if element.is_float and element.bits < 8:  # It has no NaN, and XLA and ml_dtypes disagree on the zero in its place.
        inputs = [x[(inputs[0] >= 0) & (inputs[1] != 0)] for x in inputs]
    if element.name == "f8e8m0fnu":  # It has no zero, so a result that underflows f32 is a NaN.
        inputs = [x[(inputs[0] > 2.0**-64) & (inputs[1] > 2.0**-64) & (inputs[1] < 2.0**64)] for x in inputs]
    check(parameters, roots, inputs, configurations)


@pytest.mark.parametrize("element", [S8, S32, U64, ELEMENT_TYPES["s4"], BF16, F32, F64], ids=repr)
def test_the_shortcuts_for_constant_operands_match_the_reference(element):
    opcodes = ["maximum", "minimum"]
    if element.is_integer:
        opcodes += ["divide", "remainder", "power", "shift-left", "shift-right-logical"]
    numbers = [0.0, -0.0, 1.5, -np.inf, np.nan] if element.is_float else [0, 1, 5, -1, -3]
    constants, p = [literal(value, element) for value in np.array(numbers).astype(element.dtype)], parameter(element)
    roots = [operation(opcode, *pair) for opcode in opcodes for c in constants for pair in ((p, c), (c, p))]
    check([p], roots, operands(element)[:1], native_widths(element)[-1 if element.is_integer else 0 :])


@pytest.mark.parametrize("element", [F16, BF16, F32, F64, ELEMENT_TYPES["f8e5m2"]], ids=repr)
def test_total_order_and_reduce_precision_match_the_reference(element):
    x, y = parameter(element), parameter(element)
    roots = [operation("compare", x, y, direction=direction, total_order=True) for direction in DIRECTIONS]
    widths = [(5, 10), (8, 7), (4, 3), (2, 1), (1, 1), (11, 52), (30, 2)] if element.bits > 8 else [(3, 1), (5, 2)]
    roots += [operation("reduce-precision", x, exponent_bits=e, mantissa_bits=m) for e, m in widths]
    check([x, y], roots, operands(element)[:2], native_widths(element))


@pytest.mark.parametrize("names", ["f32 s32", "u64 f64", "bf16 f16", "f8e5m2 s8", "s4 u4", "f4e2m1fn s4"])
def test_bitcast_keeps_every_bit(names):
    source, target = map(ELEMENT_TYPES.get, names.split())
    x = random_bits(np.random.default_rng(0), source, 4000)
    assert apply(BEST_TARGET, "bitcast-convert", x, to=target).tobytes() == x.tobytes()


@pytest.mark.parametrize("element", [F16, BF16], ids=repr)
def test_functions_are_accurate_on_every_16_bit_value(element):
    x, y = parameter(element), parameter(element)
    inputs = every_value(element), np.random.default_rng(0).normal(size=1 << 16).astype(element.dtype)
    roots, info = functions(x, y), ml_dtypes.finfo(element.dtype)
    for root, got in zip(roots, compile_loop(BEST_TARGET, [x, y], roots)(*inputs)):
        want = REFERENCES[root.opcode](*(v.astype(np.float64) for v in inputs[: len(root.operands)]))
        place = np.maximum(np.frexp(want)[1] - 1, info.minexp) - info.nmant
        is_close = np.ldexp(abs(got.astype(np.float64) - want), -place) <= 0.501
        assert_same(got[~is_close], want[~is_close].astype(element.dtype), inputs[0][~is_close], what=root.opcode)


@each_target
@pytest.mark.parametrize("element", [F16, BF16], ids=repr)
def test_narrow_fma_rounds_once(target, element):
    # The product 3y lies halfway between two values. The addend must break that tie, but would vanish in an f32 sum.
    info = ml_dtypes.finfo(element.dtype)
    tiny, y = float(info.smallest_subnormal), 2**info.nmant + 1
    inputs = [np.array(column, element.dtype) for column in ([3] * 3, [y] * 3, [-tiny, 0, tiny])]
    assert apply(target, "fma", *inputs).tolist() == [3 * y - 1, 3 * y + 1, 3 * y + 1]


def test_integer_fma_wraps():
    x, y, z = operands(S32)
    assert_same(apply(BEST_TARGET, "fma", x, y, z), x * y + z)


@pytest.mark.parametrize("element", [F16, BF16, ELEMENT_TYPES["f8e4m3fnuz"]], ids=repr)
def test_chains_round_after_each_operation(element):
    x, y, z = parameters = [parameter(element) for _ in range(3)]
    product = operation("multiply", x, y)
    chosen = operation("select", operation("compare", product, z, direction="LT", total_order=False), product, x)
    total = operation("divide", operation("maximum", operation("add", chosen, z), y), operation("negate", product))
    check(parameters, [total, operation("convert", total, to=F32)], operands(element), native_widths(element))


@each_target
@pytest.mark.parametrize("element", [F16, BF16], ids=repr)
def test_excess_precision_skips_the_rounding_of_arithmetic_but_not_explicit_rounding(target, element):
    x, y, info = parameter(element), parameter(element), ml_dtypes.finfo(element.dtype)
    total = operation("add", x, y)
    converted = operation("convert", operation("convert", total, to=F32), to=element)
    reduced = operation("reduce-precision", total, exponent_bits=info.nexp, mantissa_bits=info.nmant)
    roots = [operation("subtract", value, x) for value in (total, converted, reduced)]
    inputs = np.array([4096], element.dtype), np.array([1], element.dtype)
    for allowed, want in ((False, [0, 0, 0]), (True, [1, 0, 0])):
        assert [got[0] for got in compile_loop(target, [x, y], roots, 4, allowed)(*inputs)] == want


def test_a_chain_of_narrow_operations_encodes_only_its_result():
    x = parameter(BF16)
    chain = operation("add", operation("tanh", operation("multiply", x, x)), x)
    assert len(re.findall(r"= trunc ", loop_text("x86-64-v3", [x], [chain], 8))) == 1


def test_sine_and_cosine_share_their_reduction():
    x = parameter(F32)
    text = loop_text("x86-64-v3", [x], [operation("sine", x), operation("cosine", x)], 8)
    assert text.count("call void @reduce_angle") == 1


def test_a_constant_divisor_needs_no_division():
    x = parameter(S32)
    roots = [operation(opcode, x, literal(7, S32)) for opcode in ("divide", "remainder")]
    assert "div" not in assembly(loop_text("x86-64-v3", [x], roots, 8), MACHINES["x86-64-v3"])


@pytest.mark.parametrize("target", [name for name, machine in MACHINES.items() if not machine.is_gpu])
@pytest.mark.parametrize("lanes", [1, 4])
def test_nothing_calls_a_library(target, lanes):
    parameters, roots = [], []
    for element in (F16, F32, F64, S64, U32):
        x, y, z = triple = [parameter(element) for _ in range(3)]
        parameters += triple
        roots += [*exact_operations(element, x, y, z), operation("fma", x, y, z)]
        roots += [operation("convert", x, to=other) for other in (BF16, F16, F32, F64, S64, U64)]
        roots += functions(x, y) if element in (F32, F64) else []
    listing = assembly(loop_text(target, parameters, roots, lanes), MACHINES[target])
    callees = set(re.findall(r"^\s+(?:callq|bl)\s+(\S+)", listing, re.MULTILINE))
    assert callees
    assert callees <= set(re.findall(r"^(\S+):", listing, re.MULTILINE))
