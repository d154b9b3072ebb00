"""Integer constants are folded, and guards are dropped, only where that changes nothing."""

import itertools
import random

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from emitters.hlo import builder as b
from emitters.hlo.module import Computation
from emitters.hlo.shapes import S8, U8
from emitters.passes.constants import CONSTANTS
from emitters.passes.ranges import narrow_ranges
from emitters.passes.rewrite import rewrite
from tests.emitters.support import check, whole
from tests.reference.evaluator import call

BINARY = [
    "add",
    "and",
    "divide",
    "maximum",
    "minimum",
    "multiply",
    "or",
    "remainder",
    "shift-right-logical",
    "subtract",
]


def random_integers(source):
    """Return a computation of random 8-bit arithmetic on small iotas and constants, which often overflows."""
    values = [b.iota(S8, (5, 12), 0), b.iota(S8, (5, 12), 1)]
    values += [b.full(S8, (5, 12), source.choice([0, 1, -1, 3, 7, -9, 100, 127, -128])) for _ in range(3)]
    for _ in range(12):
        x, y, z = source.choices(values, k=3)
        test = b.compare(x, y, source.choice(["EQ", "NE", "LT", "LE", "GT", "GE"]))
        choices = [
            *(b.elementwise(opcode, x, y) for opcode in BINARY),
            *(b.elementwise(opcode, x) for opcode in ("negate", "not", "sign")),
            *(b.where(condition, y, z) for condition in (test, ~test, test & (z < 5), test | (z >= 0))),
            b.elementwise("clamp", x, y, z),
            (x.convert(U8) > 100).convert(S8),
        ]
        values.append(source.choice(choices))
    return Computation((), b.pack(values))


@pytest.mark.parametrize("simplify", [narrow_ranges, lambda computation: rewrite(computation, CONSTANTS)])
@pytest.mark.filterwarnings("ignore:divide by zero")
def test_random_arithmetic_keeps_its_values(simplify):
    changed = 0
    for seed in range(150):
        before = random_integers(random.Random(seed))
        after = simplify(before)
        changed += len(after.instructions()) < len(before.instructions())
        np.testing.assert_equal(call(after), call(before), err_msg=str(seed))
    assert changed > 50


def test_an_index_from_a_counter_needs_no_guard():
    artifact = check(lambda x: lax.fori_loop(1, 100, lambda i, x: x.at[i].add(x[i - 1]), x), whole(100))
    assert "select" not in artifact.text("optimized-hlo")


@pytest.mark.parametrize(("start", "step"), list(itertools.product([-3, 0, 120], [-1, 1, 5])))
def test_an_index_that_may_be_negative_or_overflow_keeps_its_guard(start, step):
    def f(x):
        return lax.scan(lambda i, _: (i + step, jnp.where(i < 0, -x[i], x[i])), jnp.int8(start), length=40)[1]

    check(f, whole(100))
