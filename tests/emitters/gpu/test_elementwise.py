"""Executes the PTX of every exact elementwise operation on edge values, where a fault of LLVM's back end would show."""

import numpy as np
import pytest

from emitters.gpu import simulate
from emitters.hlo.readers import read
from emitters.hlo.shapes import ELEMENT_TYPES
from tests.emitters.kernel.test_elementwise import ON_FLOATS, ON_INTEGERS, operands
from tests.emitters.kernel.values import all_combinations, assert_same
from tests.reference.evaluator import evaluate

INTEGERS = [f"{sign}{bits}" for sign in "su" for bits in (4, 8, 16, 32, 64)]


def _check(name, lines, inputs, target="sm_90"):
    """Assert that each of the `lines`, an operation on x, y and z, gives the reference's result."""
    shape = f"{name}[{len(inputs[0])}]"
    head = " ".join(f"{'xyz'[n]} = {shape} parameter({n})" for n in range(len(inputs)))
    body = "\n".join(
        f"r{n} = {line}".replace("T ", f"{shape} ").replace("[]", shape[len(name) :]) for n, line in enumerate(lines)
    )
    kept = [n for n, line in enumerate(lines) if line.startswith("T ")]
    root = f"({', '.join([shape] * len(kept))}) tuple({', '.join(f'r{n}' for n in kept)})"
    module = f"ENTRY e {{ {head}\n{body}\nROOT t = {root} }}"
    for n, got, want in zip(kept, simulate(module, target)(*inputs), evaluate(read(module), *inputs), strict=True):
        assert_same(got, want, *inputs, what=lines[n])


@pytest.mark.parametrize("name", [*INTEGERS, "f16", "bf16", "f32", "f64"])
def test_exact_operations(name):
    element = ELEMENT_TYPES[name]
    table = ON_FLOATS if element.is_float else ON_INTEGERS
    lines = [
        f"T {opcode}({', '.join('xyz'[:arity])})"
        for arity, opcodes in table.items()
        for opcode in opcodes.split()
        if opcode != "is-finite" and not (name[0] == "u" and opcode in ("abs", "sign"))
    ]
    _check(name, lines, [x[:: 1 + len(x) // 4000] for x in operands(element)], "sm_80" if name[0] == "u" else "sm_90")


@pytest.mark.parametrize("name", ["s16", "u32", "s64", "u64"])
def test_a_shift_uses_all_the_bits_of_its_distance(name):
    element = ELEMENT_TYPES[name]
    numbers = [1, -1, *(high + low for high in (0, 1 << 8, 1 << 16, 1 << 32, 1 << 63) for low in (0, 3, element.bits))]
    values = np.array([number % (1 << 64) for number in numbers], np.uint64).astype(element.dtype)
    x, y = all_combinations(values, 2)
    shifts = [f"T shift-{kind}(x, y)" for kind in ("left", "right-logical", "right-arithmetic")]
    # A program may also have a range check of its own.
    guarded = ["pred[] compare(y, z), direction=LT", "T subtract(x, x)", "T select(r3, r0, r4)", "T select(r3, r1, r4)"]
    _check(name, shifts + guarded, [x, y, np.full_like(x, element.bits)])
