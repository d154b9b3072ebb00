"""What one round of a transform does, what it costs, and so which rounds a transform is made of."""

import functools
import math
from typing import Literal, NamedTuple, TypeAlias

from emitters.indexing.sizes import ceil_div, floor_power_of_two

Layout: TypeAlias = Literal["columns", "rows", "real"]
"""How an array holds a round's transforms, where a last dimension of 2 is for the parts of a complex number.

- `columns` is [outer, length, count, 2].
- `rows` is [outer, count, length, 2].
- `real` is the same as `rows`, but each pair is two samples of a real signal. The round's other side is then rows of
  `length + 1` frequencies.
"""

LARGEST_RADIX = 127
STRAIGHT_RADICES = {2: 2.0, 3: 3.0, 4: 3.0, 5: 4.0, 7: 5.0, 8: 4.0}
"""The radices that have a straight-line butterfly, each with the cycles that its pass takes for one point."""
FIRST_LEVEL_BYTES = 32 << 10
_SECOND_LEVEL_BYTES = 512 << 10
_LARGEST_BLOCK_BYTES = 8 << 20
"""No round has a larger block, which bounds each thread's scratch, and keeps offsets within 32 bits."""
_CYCLES_PER_CALL = 20
_CYCLES_WORTH_SHARING = 20_000
_SPLITS_TRIED = 6


class Round(NamedTuple):
    """`outer` times `count` transforms of `length` points, with `lanes` of the `count` in each block."""

    outer: int
    count: int  # type: ignore[assignment]
    length: int
    lanes: int
    reads: Layout
    writes: Layout

    @classmethod
    def of(cls, outer: int, count: int, length: int, most_lanes: int, reads: Layout, writes: Layout) -> "Round":
        """Return the round with the most lanes that never overhang the array, so that no access needs a mask."""
        tile_side = most_lanes if reads == writes == "columns" else 2 * length
        return cls(outer, count, length, floor_power_of_two(min(most_lanes, count, tile_side)), reads, writes)

    @property
    def is_real(self) -> bool:
        return "real" in (self.reads, self.writes)

    @property
    def input_dims(self) -> tuple[int, ...]:
        return self._dims(self.reads, self.length + (self.writes == "real"))

    @property
    def output_dims(self) -> tuple[int, ...]:
        return self._dims(self.writes, self.length + (self.reads == "real"))

    def _dims(self, layout: Layout, length: int) -> tuple[int, ...]:
        return (self.outer, length, self.count, 2) if layout == "columns" else (self.outer, self.count, length, 2)

    @property
    def tasks(self) -> int:
        return self.outer * (self.count // self.lanes)

    def cycles(self, element_size: int) -> float:
        """Return roughly how long the round takes on one core, or infinity if there can be no such round."""
        passes, block_bytes = radices(self.length), 2 * self.length * self.lanes * element_size
        if passes is None or block_bytes > _LARGEST_BLOCK_BYTES:
            return math.inf
        per_point = sum(STRAIGHT_RADICES.get(radix, 6 + radix / 2) for radix in passes) + 2 * self.is_real
        per_point += sum(2 if side == "columns" else 2 + self.lanes.bit_length() for side in (self.reads, self.writes))
        per_point *= 1 if block_bytes <= FIRST_LEVEL_BYTES else 1.2 if block_bytes <= _SECOND_LEVEL_BYTES else 2.5
        per_block = per_point * self.length + _CYCLES_PER_CALL * (len(passes) + 2)
        return per_block * self.outer * ceil_div(self.count, self.lanes)


@functools.lru_cache(maxsize=1024)
def radices(length: int) -> tuple[int, ...] | None:
    """Return the radix of each pass in order, or None if `length` has too large a prime factor.

    The largest comes first, because the first pass has no twiddle factors.
    """
    twos = (length & -length).bit_length() - 1
    fours = -twos % 3
    found = [2] if twos == 1 else [8] * ((twos - 2 * fours) // 3) + [4] * fours
    length >>= twos
    for prime in range(3, min(length, LARGEST_RADIX) + 1, 2):
        while length % prime == 0:
            found.append(prime)
            length //= prime
    return tuple(sorted(found, reverse=True)) if length == 1 else None


class Chooser(NamedTuple):
    """Chooses rounds for one element type on one machine."""

    element_size: int
    most_lanes: int

    def cycles(self, *rounds: Round) -> float:
        """Return what some rounds cost in turn, counting their traffic to memory and their use for threads."""
        total = 0.0
        for round in rounds:
            cycles, array_bytes = round.cycles(self.element_size), 2 * self.element_size * round.length
            array_bytes *= round.outer * round.count
            cycles += array_bytes / 16 * (array_bytes > _SECOND_LEVEL_BYTES)
            total += cycles * (1 + (cycles > _CYCLES_WORTH_SHARING) / round.tasks**2)
        return total

    def for_rows(self, count: int, length: int) -> tuple[Round, ...]:
        """Return the cheapest way to transform `count` rows: in one round, or in two by the four-step algorithm."""
        ways = [(Round.of(1, count, length, self.most_lanes, "rows", "rows"),), *self._splits(count, length)]
        return min(ways, key=lambda rounds: self.cycles(*rounds))

    def _splits(self, count: int, length: int) -> list[tuple[Round, ...]]:
        """Return the pairs of rounds that treat each row as a nearly square matrix. Both use the same routines."""
        divisors = {1}
        for radix in radices(length) or ():
            for prime in [radix] if radix % 2 else [2] * (radix.bit_length() - 1):
                divisors |= {divisor * prime for divisor in divisors}
        ways: list[tuple[Round, ...]] = []
        for short in sorted(divisor for divisor in divisors if 1 < divisor**2 <= length)[-_SPLITS_TRIED:]:
            lanes = floor_power_of_two(min(self.most_lanes, short))
            for height, width in ((short, length // short), (length // short, short)):
                first = Round(count, width, height, lanes, "columns", "columns")
                ways.append((first, Round(count, height, width, lanes, "rows", "columns")))
        return ways

    def padded_length(self, count: int, length: int) -> int:
        """Return the cheapest length for the convolutions by which Bluestein's algorithm transforms `count` rows."""
        least = 2 * length - 1
        lengths = [odd << (ceil_div(least, odd) - 1).bit_length() for odd in (1, 3, 5, 9)]
        return min(lengths, key=lambda padded: self.cycles(*self.for_rows(count, padded)))
