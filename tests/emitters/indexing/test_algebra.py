"""Checks the index algebra against plain integer arithmetic, at every point of small spaces."""

import itertools
import math
import random

import pytest

from emitters.indexing.algebra import Quotient, Remainder, delinearize, linearize, variable_below, variables_for
from emitters.indexing.index_maps import reshape_index


def evaluate(index, values):
    """Return the integer value of `index`, given the `values` of its variables."""

    def atom(part):
        if isinstance(part, Quotient):
            return evaluate(part.dividend, values) // part.divisor
        if isinstance(part, Remainder):
            return evaluate(part.dividend, values) % part.divisor
        return values[part]

    return index.constant + sum(atom(part) * coefficient for part, coefficient in index.terms)


@pytest.mark.parametrize("seed", range(40))
def test_random_expressions_keep_their_values_and_their_bounds(seed):
    rng = random.Random(seed)
    dims = [rng.choice([2, 3, 4, 6, 8]) for _ in range(3)]
    variables, space = variables_for(dims), list(itertools.product(*map(range, dims)))
    # Each entry is an index and its expected value at every point. New entries are built from earlier ones.
    pool = [(variable, [point[axis] for point in space]) for axis, variable in enumerate(variables)]
    for _ in range(60):
        (a, xs), (b, ys), n = rng.choice(pool[-8:]), rng.choice(pool), rng.choice([2, 3, 4, 6, 8, 12, 16])
        index, numbers = rng.choice(
            [
                (a * n + b, [x * n + y for x, y in zip(xs, ys)]),
                (a - b - n, [x - y - n for x, y in zip(xs, ys)]),
                (a // n, [x // n for x in xs]),
                (a % n, [x % n for x in xs]),
                (linearize((b + a // n, a % n), (0, n)), [x + y * n for x, y in zip(xs, ys)]),
                (linearize((a // n % 3, a % n), (3, n)), [x % (3 * n) for x in xs]),
            ]
        )
        if index.complexity() < 40:
            assert [evaluate(index, dict(zip((v.as_atom() for v in variables), at))) for at in space] == numbers
            assert index.low <= min(numbers) and max(numbers) <= index.high
            pool.append((index, numbers))


@pytest.mark.parametrize("dims", [(6, 4, 64), (5, 7, 3), (12, 2, 24), (16, 3, 4, 2), (2, 1, 40)])
@pytest.mark.parametrize("lanes", [1, 4, 16])
def test_a_reshape_and_its_inverse_cancel(dims, lanes):
    position = variable_below(-(-math.prod(dims) // lanes)) * lanes + variable_below(lanes)
    assert linearize(delinearize(position, dims), dims) == position


def test_lanes_stay_contiguous_through_a_split_that_they_divide():
    lane = variable_below(16)
    head, depth = delinearize(variable_below(24) * 16 + lane, (6, 64))
    assert (head.stride(lane.as_atom()), depth.stride(lane.as_atom())) == (0, 1)
    assert delinearize(variable_below(24) * 16 + lane, (16, 24))[1].stride(lane.as_atom()) is None


def test_reshaping_leaves_unrelated_dimensions_alone():
    a, b, c = variables_for((5, 6, 7))
    assert reshape_index((a, b, c), (5, 6, 7), (5, 2, 3, 1, 7)) == (a, b // 3, b % 3, variable_below(1), c)
