"""Gives the sum of a row one order of additions, whatever is fused into it.

An iterative solver compares a sum that it has just computed with the same sum of stored values, and stalls for ever if
the two differ in the last bit. Optimistix's trust region does, for one. Fusion gives those two sums different loops,
so their order must not follow from the loop.

The order is this. Term i is added to partial sum i mod P, where P depends only on the row's length and type and on the
machine. The upper half of the partial sums is then added to the lower half, until one is left. Most loops take P
terms at each step. The accumulators here give the same bits to a costlier loop, which takes fewer or gives each row a
lane, and to unrolled code. A batch of rows that each fit in one vector may be summed in turn, and so may still differ.
"""

import functools
import operator
from collections.abc import Sequence

from emitters.hlo.module import Instruction
from emitters.hlo.reducers import operator_of
from emitters.hlo.shapes import F32, F64
from emitters.indexing.sizes import floor_power_of_two
from emitters.kernel.accumulator import Accumulator
from emitters.kernel.ir.builder import Builder, Operand, Value
from emitters.kernel.ir.types import I64
from emitters.kernel.loops import lanes_for
from emitters.kernel.nested import NestedEmitter

MOST_CHAINS = 4
"""The most vectors that a reduction takes at each step, each as an independent chain of operations."""


def is_float_sum(reduction: Instruction) -> bool:
    """Return whether a reduction is a sum of floats that starts from zero."""
    is_float = reduction.operands[0].array.element in (F32, F64)
    return is_float and reduction.attributes["repeatable"] and operator_of(reduction.calls[0]) == "add"


def chains_for(length: int, lanes: int) -> int:
    """Return the most chains that suit a row. Each should have eight vectors to fold, to repay joining them."""
    return min(MOST_CHAINS, floor_power_of_two(length // (8 * lanes)))


def is_a_few_vectors(b: Builder, reduction: Instruction, length: int) -> bool:
    """Return whether a row is longer than one vector, but short enough to need only one vector of partial sums."""
    return 1 < length * reduction.operands[0].array.element.size / b.machine.vector_bytes < 16


def _partial_sums(b: Builder, reduction: Instruction, length: int) -> int:
    lanes = lanes_for(length, b.machine.vector_bytes // reduction.operands[0].array.element.size)
    return lanes * chains_for(length, lanes)


def _halved(partial: Sequence[Value], count: int) -> Value:
    """Add up `count` partial sums by halves. Those past the end of `partial` have no terms."""
    while (count := count // 2) > 0:
        low, high = partial[:count], partial[count:]
        partial = [*map(operator.add, low, high), *low[len(high) :]]
    return partial[0]


class SumInTurns(Accumulator):
    """Sums into several vectors of partial sums that take turns, so that no addition waits for the one before it.

    The vectors need not end in their first order, because adding by halves pairs the same ones after any rotation.
    """

    def __init__(
        self,
        b: Builder,
        nested: NestedEmitter,
        reduction: Instruction,
        lanes: int,
        steps: int,
        seed: Sequence[Value],
        turns: int,
    ) -> None:
        super().__init__(b, nested, reduction, lanes, steps // turns, seed)
        (current,) = self._state
        self._turns = [current, *(b.variable(current.get()) for _ in range(turns - 1))]

    def add(self, values: Sequence[Value], mask: Value | None = None) -> None:
        super().add(values, mask)
        if len(self._turns) > 1:
            first, *rest = [variable.get() for variable in self._turns]
            for variable, value in zip(self._turns, [*rest, first]):
                variable.set(value)

    def _partial_results(self) -> list[Value]:
        return [_halved([variable.get() for variable in self._turns], len(self._turns))]


def sum_across_lanes(
    b: Builder, nested: NestedEmitter, reduction: Instruction, lanes: int, length: int, seed: Sequence[Value]
) -> Accumulator:
    """Return an accumulator that sums a row of `length` terms, `lanes` at a time."""
    turns = max(1, _partial_sums(b, reduction, length) // lanes)
    return SumInTurns(b, nested, reduction, lanes, length // lanes, seed, turns)


class SumInEachLane(Accumulator):
    """Sums a row of `length` terms in each of `lanes`. The partial sums are too many for registers."""

    def __init__(
        self, b: Builder, nested: NestedEmitter, reduction: Instruction, lanes: int, length: int, seed: Sequence[Value]
    ) -> None:
        super().__init__(b, nested, reduction, lanes, 1, seed)
        (self._seed,), self._count = super().per_lane(), _partial_sums(b, reduction, length)
        self._memory = b.stack(self._count * lanes * self._seed.type.size)
        with b.loop(0, self._count) as number:
            b.store(self._address(number), self._seed)
        self._turn = b.variable(b.constant(I64, 0))

    def add(self, values: Sequence[Value], mask: Value | None = None) -> None:
        """Add a term in every lane. A lane that `mask` turns off has no row, so its sum is never used."""
        turn = self._turn.get()
        self._builder.store(self._address(turn), self._partial(turn) + values[0])
        self._turn.set((turn + 1) & (self._count - 1))

    def per_lane(self) -> list[Value]:
        return [_halved([self._partial(number) for number in range(self._count)], self._count)]

    def _address(self, number: Operand) -> Value:
        return self._builder.offset(self._memory, number * self._seed.lanes, self._seed.type)

    def _partial(self, number: Operand) -> Value:
        return self._builder.load(self._address(number), self._seed.type, self._seed.lanes)


class UnrolledSum(Accumulator):
    """Sums a row whose terms are scalars in straight code."""

    def __init__(self, b: Builder, nested: NestedEmitter, reduction: Instruction, seed: Sequence[Value]) -> None:
        super().__init__(b, nested, reduction, 1, 1, seed)
        self._reduction = reduction
        self._terms: list[Value] = []

    def add(self, values: Sequence[Value], mask: Value | None = None) -> None:
        self._terms += values

    def per_lane(self) -> list[Value]:
        """Return the sum. Adding the seed once has the same effect as starting every partial sum from it."""
        count = _partial_sums(self._builder, self._reduction, len(self._terms))
        partial = [functools.reduce(operator.add, self._terms[at::count]) for at in range(min(count, len(self._terms)))]
        return [super().per_lane()[0] + _halved(partial, count)]
