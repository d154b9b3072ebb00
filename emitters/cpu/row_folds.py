"""Folds the partial results of several short rows together, which costs one step for each row.

Folding one vector into its first lane takes a step for each halving, and most lanes of those steps are idle. Instead,
two vectors are folded into one, which has half as many partial results for each of twice as many rows:

    a0 a1 a2 a3, b0 b1 b2 b3    give    a0+a2 b0+b2 a1+a3 b1+b3

The shuffles are the same at every level, so the vectors wait in a queue and each step takes the first two. Each row is
still folded by halves, in the order that `row_sums.py` requires.
"""

from collections.abc import Sequence

from emitters.kernel.accumulator import Accumulator
from emitters.kernel.ir.builder import Builder, Operand, Value
from emitters.kernel.ir.types import BOOL, U8


class RowFold:
    """Takes a vector of partial results for each of as many rows as a vector has lanes."""

    def __init__(self, b: Builder, accumulator: Accumulator, row: Value) -> None:
        """Queue the partial results of `accumulator`, in a loop whose counter is `row`."""
        self._b, self._accumulator = b, accumulator
        partial = accumulator.per_lane()
        self._lanes, self._types = partial[0].lanes, [value.type for value in partial]
        self._queues = [b.stack(2 * self._lanes**2 * type.size) for type in self._types]
        self._store(row, partial)

    def totals(self) -> list[Value]:
        """Return each row's result in a lane of its own. A row that was never queued gets an arbitrary one."""
        b, lanes = self._b, self._lanes
        zipped = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]

        def fold(first: Sequence[Value], second: Sequence[Value]) -> list[Value]:
            low, high = (
                [b.shuffle(x, at, y) for x, y in zip(first, second)] for at in (zipped[:lanes], zipped[lanes:])
            )
            return self._accumulator.join(low, high)

        if len(self._types) == 1:
            queue = [self._load(row) for row in range(lanes)]
            for number in range(lanes - 1):
                queue.append(fold(queue[2 * number], queue[2 * number + 1]))
            totals = queue[-1]
        else:  # The steps of an argmax are too long to unroll.
            with b.loop(0, lanes - 1) as step:
                self._store(step + lanes, fold(self._load(step * 2), self._load(step * 2 + 1)))
            totals = self._load(2 * lanes - 2)
        # Each level has put the next bit of the row's number into the lowest bit of the lane's.
        bit_reversed = [int(f"{lane:0{lanes.bit_length() - 1}b}"[::-1], 2) for lane in range(lanes)]
        return [b.shuffle(value, bit_reversed) for value in totals]

    def _store(self, place: Operand, values: Sequence[Value]) -> None:
        for queue, value in zip(self._queues, values):
            stored = self._b.splat(value.to(U8) if value.type is BOOL else value, self._lanes)
            self._b.store(self._b.offset(queue, place * self._lanes, stored.type), stored)

    def _load(self, place: Operand) -> list[Value]:
        b, stored_types = self._b, [U8 if type is BOOL else type for type in self._types]
        return [
            b.load(b.offset(queue, place * self._lanes, stored), stored, self._lanes).to(type)
            for queue, stored, type in zip(self._queues, stored_types, self._types)
        ]
