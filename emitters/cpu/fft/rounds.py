"""What one round of a transform does, what it costs, and so which rounds a transform is made of."""

import functools
import math
from typing import Literal, NamedTuple, TypeAlias

from emitters.indexing.sizes import ceil_div, floor_power_of_two

Layout: TypeAlias = Literal["columns", "rows", "pairs", "samples"]
"""How an array holds a round's transforms, where a last dimension of 2 is for the parts of a complex number.

- `columns` is [outer, length, count, 2].
- `rows` is [outer, count, length, 2].
- `pairs` is the same as `rows`, but each complex number is two samples of a real signal. The round's other side is then
  rows of `length + 1` frequencies.
- `samples` is [outer, count, length], for a real signal of odd length. The other side has `length // 2 + 1`.
"""

LARGEST_RADIX = 127
STRAIGHT_RADICES = {2: 2.0, 3: 3.0, 4: 3.0, 5: 4.0, 7: 5.0, 8: 4.0}
"""The radices that have a straight-line butterfly, each with the cycles that its pass takes for one point."""
FIRST_LEVEL_BYTES = 32 << 10
_SECOND_LEVEL_BYTES = 512 << 10
_LARGEST_BLOCK_BYTES = 8 << 20
"""No round has a larger block, which bounds each thread's scratch, and keeps offsets within 32 bits."""
_CYCLES_PER_CALL = 20
_CYCLES_PER_PRODUCT = 3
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
    is_twiddled: bool = False
    """Whether this is the first of a transform's two rounds, and so ends by applying twiddle factors."""

    @classmethod
    def of(cls, outer: int, count: int, length: int, most_lanes: int, reads: Layout, writes: Layout) -> "Round":
        """Return the round with the most lanes that never overhang the array, so that no access needs a mask."""
        row = length if "samples" in (reads, writes) else 2 * length
        tile_side = most_lanes if reads == writes == "columns" else row
        return cls(outer, count, length, floor_power_of_two(min(most_lanes, count, tile_side)), reads, writes)

    @property
    def untangles(self) -> bool:
        return "pairs" in (self.reads, self.writes)

    @property
    def input_dims(self) -> tuple[int, ...]:
        return self._dims(self.reads, self.writes)

    @property
    def output_dims(self) -> tuple[int, ...]:
        return self._dims(self.writes, self.reads)

    def _dims(self, layout: Layout, other_side: Layout) -> tuple[int, ...]:
        if layout == "samples":
            return self.outer, self.count, self.length
        length = {"pairs": self.length + 1, "samples": self.length // 2 + 1}.get(other_side, self.length)
        return (self.outer, length, self.count, 2) if layout == "columns" else (self.outer, self.count, length, 2)

    @property
    def tasks(self) -> int:
        return self.outer * (self.count // self.lanes)

    def cycles(self, element_size: int) -> float:
        """Return roughly how long the round takes on one core, or infinity if its block would be too large."""
        padded = padded_length(self.length)
        block_bytes = 2 * (2 * padded or self.length) * self.lanes * element_size
        if block_bytes > _LARGEST_BLOCK_BYTES:
            return math.inf
        per_point = sum(2 if side == "columns" else 2 + self.lanes.bit_length() for side in (self.reads, self.writes))
        per_point += _CYCLES_PER_PRODUCT * (self.untangles + self.is_twiddled)
        per_block = _cycles_of_bluestein(self.length, padded) if padded else _cycles_of_passes(self.length)
        per_block += per_point * self.length + 2 * _CYCLES_PER_CALL
        slowdown = 1 if block_bytes <= FIRST_LEVEL_BYTES else 1.2 if block_bytes <= _SECOND_LEVEL_BYTES else 2.5
        return per_block * slowdown * self.outer * ceil_div(self.count, self.lanes)


@functools.lru_cache(maxsize=1024)
def prime_factors(number: int) -> tuple[int, ...]:
    """Return the prime factors of `number`, from the least."""
    factors, candidate = [], 2
    while candidate**2 <= number:
        if number % candidate:
            candidate += 1
        else:
            factors.append(candidate)
            number //= candidate
    return (*factors, number) if number > 1 else ()


def radices(length: int) -> list[int]:
    """Return the radix of each pass in order. The largest is first, because the first has no twiddle factors."""
    primes = prime_factors(length)
    twos = primes.count(2)
    fours = -twos % 3
    powers = [2] if twos == 1 else [8] * ((twos - 2 * fours) // 3) + [4] * fours
    return sorted([*powers, *primes[twos:]], reverse=True)


def convolution_lengths(length: int) -> list[int]:
    """Return a few lengths that are quick to transform, and are long enough for Bluestein's algorithm."""
    return [odd << (ceil_div(2 * length - 1, odd) - 1).bit_length() for odd in (1, 3, 5, 9, 15, 25)]


@functools.lru_cache(maxsize=1024)
def padded_length(length: int) -> int:
    """Return the length of the convolution by which a round transforms `length` points, or 0 if passes are cheaper."""
    padded = min(convolution_lengths(length), key=_cycles_of_passes)
    return padded if _cycles_of_bluestein(length, padded) < _cycles_of_passes(length) else 0


@functools.lru_cache(maxsize=1024)
def _cycles_of_passes(length: int) -> float:
    if prime_factors(length)[-1] > LARGEST_RADIX:
        return math.inf
    return sum(length * STRAIGHT_RADICES.get(radix, 6 + radix / 2) + _CYCLES_PER_CALL for radix in radices(length))


def _cycles_of_bluestein(length: int, padded: int) -> float:
    return 2 * _cycles_of_passes(padded) + _CYCLES_PER_PRODUCT * 2 * (length + padded)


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

    @functools.lru_cache(maxsize=64)  # noqa: B019 (A chooser is two integers, so keeping it costs nothing.)
    def for_rows(self, count: int, length: int) -> tuple[Round, ...]:
        """Return the cheapest way to transform `count` rows: in one round, or in two by the four-step algorithm."""
        ways = [(Round.of(1, count, length, self.most_lanes, "rows", "rows"),), *self._splits(count, length)]
        return min(ways, key=lambda rounds: self.cycles(*rounds))

    def _splits(self, count: int, length: int) -> list[tuple[Round, ...]]:
        """Return the pairs of rounds that treat each row as a nearly square matrix. Both use the same routines."""
        divisors = {1}
        for prime in prime_factors(length):
            divisors |= {divisor * prime for divisor in divisors}
        ways: list[tuple[Round, ...]] = []
        for short in sorted(divisor for divisor in divisors if 1 < divisor**2 <= length)[-_SPLITS_TRIED:]:
            lanes = floor_power_of_two(min(self.most_lanes, short))
            for height, width in ((short, length // short), (length // short, short)):
                first = Round(count, width, height, lanes, "columns", "columns", is_twiddled=True)
                ways.append((first, Round(count, height, width, lanes, "rows", "columns")))
        return ways

    def for_convolution(self, count: int, length: int) -> int:
        """Return the length to which Bluestein's algorithm should pad `count` whole rows, or 0 if rounds are cheaper.

        A round can use that algorithm too, but then the lanes need several rows, or several factors of the length.
        """
        if prime_factors(length)[-1] in STRAIGHT_RADICES:
            return 0
        padded = min(convolution_lengths(length), key=lambda padded: self._cycles_of_convolution(count, padded))
        is_cheaper = self._cycles_of_convolution(count, padded) <= self.cycles(*self.for_rows(count, length))
        return padded if is_cheaper else 0

    def cycles_of_rows(self, count: int, length: int) -> float:
        """Return what the cheapest way to transform `count` rows costs."""
        padded = self.for_convolution(count, length)
        return self._cycles_of_convolution(count, padded) if padded else self.cycles(*self.for_rows(count, length))

    def _cycles_of_convolution(self, count: int, padded: int) -> float:
        # The products are three more kernels, which pass over memory about as often as one more transform would.
        return 3 * self.cycles(*self.for_rows(count, padded))
