"""A quick, seeded sample of the random modules. `python -m tests.differential` runs many more."""

import pytest

from tests.differential.compare import RUNNABLE_TARGETS, compiler_mismatch, xla_mismatch
from tests.differential.generator import generate
from tests.differential.gradients import generate_gradient
from tests.differential.shrink import shrink


@pytest.mark.parametrize("seed", range(48))
def test_the_compiler_agrees_with_the_evaluator(seed):
    assert compiler_mismatch(generate(seed), RUNNABLE_TARGETS[seed % len(RUNNABLE_TARGETS)]) is None


@pytest.mark.parametrize("seed", range(44, 52))
def test_the_compiler_agrees_with_the_evaluator_on_gradients(seed):
    assert compiler_mismatch(generate_gradient(seed), RUNNABLE_TARGETS[seed % len(RUNNABLE_TARGETS)]) is None


@pytest.mark.parametrize("seed", range(10))
def test_the_evaluator_agrees_with_xla(seed):
    assert xla_mismatch(generate(seed, portable=True)) is None


def test_shrinking_leaves_only_the_failing_operation():
    def opcodes(case):
        return [instruction.opcode for instruction in case.module.entry.instructions() if instruction.operands]

    case = next(case for case in map(generate, range(100)) if "dot" in opcodes(case) and len(opcodes(case)) > 20)
    assert opcodes(shrink(case, lambda smaller: "dot" in opcodes(smaller))) == ["dot", "tuple"]
