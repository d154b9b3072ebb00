"""The GPU's schedule for `topk`: a selection, in at most three launches.

A *candidate* is an element's key and position. The lowest is the best, and no two are equal. A *run* is as many
candidates as k rounded up to a power of two, with one in the registers of each of as many threads. A team of threads,
which holds one or more runs, takes a piece of a row:

    for each stretch of the piece, with an element for each thread:
        sort each run, by a bitonic network of exchanges
        merge it with the best run so far, and keep the better half
    merge the team's runs in the same way, in a tree

If a row has several pieces, their best runs are the rows of the next *level*, which is another launch.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from emitters.gpu.context import GpuContext, Phase
from emitters.gpu.device import VECTOR_BYTES, assign, split, values_of
from emitters.gpu.grid import BLOCK_THREADS, ENOUGH_THREADS
from emitters.gpu.maps import is_aligned
from emitters.gpu.sort import merge_masks
from emitters.gpu.team import Team, clamped, only_below, vector_at
from emitters.hlo.builder import unsigned_type
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import S32, ArrayShape
from emitters.indexing.algebra import Index, Indices, delinearize
from emitters.indexing.footprint import Footprint
from emitters.indexing.sizes import ceil_div, ceil_power_of_two, doublings
from emitters.kernel.elements import formats
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import I32
from emitters.kernel.lanes import Lanes, index_below
from emitters.kernel.loops import counted_loop
from emitters.kernel.memory import Memory
from emitters.planning.kernels import Kernel

_FEWEST_THREADS = 8
"""A team reads at least this many neighbouring elements, so that its loads coalesce."""
_FEWEST_STRETCHES = 8
"""A team takes this many stretches before a row gets a larger team or another piece."""
_FEWEST_SORTED_STRETCHES = 32
"""The same in later levels, whose runs are sorted already."""
_MOST_LANES = 4
"""A thread loads its elements of up to this many stretches as one vector."""


class _Candidate(NamedTuple):
    key: Value
    position: Value

    def beats(self, other: "_Candidate") -> Value:
        return (self.key < other.key) | (self.key.eq(other.key) & (self.position < other.position))

    def unless(self, condition: Value, other: "_Candidate") -> "_Candidate":
        return _Candidate(*(condition.builder.select(condition, theirs, own) for own, theirs in zip(self, other)))


class _Level(NamedTuple):
    length: int
    """The number of candidates in each row."""
    threads: int
    stretches: int
    pieces: int


def top_k_phases(kernel: Kernel) -> list[Phase]:
    return [Phase(_Selection(number)) for number, _ in enumerate(_levels(kernel.hero))]


def _levels(topk: Instruction) -> Iterator[_Level]:
    *row_dims, length = topk.operands[0].array.dims
    run, fewest = ceil_power_of_two(topk.attributes["k"]), _FEWEST_STRETCHES
    assert run <= BLOCK_THREADS, "a larger k is found by sorting"
    while True:
        threads = min(BLOCK_THREADS, max(run, _FEWEST_THREADS, ceil_power_of_two(length // fewest)))
        to_fill = ceil_div(ENOUGH_THREADS, math.prod(row_dims) * threads)
        pieces = max(1, min(to_fill, length // (threads * fewest)))
        stretches = ceil_div(length, pieces * threads)
        if pieces > 1 and stretches > _MOST_LANES:
            stretches -= stretches % _MOST_LANES
            pieces = ceil_div(length, stretches * threads)
        yield _Level(length, threads, stretches, pieces)
        if pieces == 1:
            return
        length, fewest = pieces * run, _FEWEST_SORTED_STRETCHES


@dataclass(frozen=True)
class _Selection:
    """Emits the phase of one level."""

    level: int

    def __call__(self, context: GpuContext) -> None:
        if context.grid.max_block_threads > 1:
            _TopK(context).select(self.level)
        elif self.level == 0:
            _TopK(context).select_on_one_thread()


class _TopK:
    def __init__(self, context: GpuContext) -> None:
        self.context, self.b, self.grid, self.scalar = context, context.builder, context.grid, Lanes(context.builder)
        self.topk = context.kernel.hero
        (self.operand,), self.k = self.topk.operands, self.topk.attributes["k"]
        *self.row_dims, self.length = self.operand.array.dims
        self.rows, self.run = math.prod(self.row_dims), ceil_power_of_two(self.k)
        self.elements = unsigned_type(8 * self.operand.array.element.size), S32
        self.worst = _Candidate(
            self.b.constant(formats.register_type(self.elements[0]), -1), self.b.constant(I32, (1 << 31) - 1)
        )

    def select(self, number: int) -> None:
        b, scalar, levels = self.b, self.scalar, list(_levels(self.topk))
        level = levels[number]
        shapes = [ArrayShape(element, (self.rows, later.length)) for later in levels[1:] for element in self.elements]
        arrays = self.grid.persistent_arrays(*shapes)
        given, passed_on = arrays[2 * number - 2 : 2 * number] if number else [], arrays[2 * number : 2 * number + 2]
        count = self.rows * level.pieces
        block = Team.of_grid(self.grid, count * level.threads)
        with block.rounds(ceil_div(count * level.threads, block.size)) as round:
            team, rank = (
                round * (block.size // level.threads) + block.member // level.threads,
                block.member % level.threads,
            )
            # Teams past the end must join the exchanges, so they repeat the last piece.
            row, piece = delinearize(clamped(b, team, count), (self.rows, level.pieces))
            kept = [b.variable(value) for value in self.worst]
            with (
                self._runs_of_level(level, given, row, piece, rank)
                if given
                else self._runs_of_operand(level, row, piece, rank)
            ) as new:
                assign(kept, self._merged(_Candidate(*values_of(kept)), new))
            best = _Candidate(*values_of(kept))
            for distance in doublings(self.run, level.threads):
                best = self._merged(best, self._of_thread(best, distance | (self.run - 1)))
            with b.when(scalar.value(team) < count), only_below(b, rank, self.run if passed_on else self.k) as place:
                for array, value in zip(passed_on, best):
                    array.write(scalar, (row, piece * self.run + place), value)
                if not passed_on:
                    self._store(row, place, best.position)

    @contextmanager
    def _runs_of_operand(self, level: _Level, row: Index, piece: Index, rank: Index) -> Iterator[_Candidate]:
        """Emit a loop over a piece's stretches, and yield this thread's candidate once each run is sorted downward."""
        b, scalar, width = self.b, self.scalar, self._vector_width(level)
        loads, vectors = level.stretches // width, level.length // width
        with counted_loop(b, loads, unroll=False) as load:
            vector = (piece * loads + load) * level.threads + rank
            lanes, places = vector_at(b, inside := clamped(b, vector, vectors), width)
            loaded = self.context.emitter(lanes).value(self.operand, (*delinearize(row, self.row_dims), places))
            element, *others = split(b.splat(loaded, width))
            with counted_loop(b, width, unroll=False) as lane:
                for number, other in enumerate(others, 1):
                    element = b.select(scalar.value(lane).eq(number), other, element)
                new = self._candidate(element, inside * width + lane)
                yield self._sorted_down(new.unless(scalar.value(vector) >= vectors, self.worst))

    @contextmanager
    def _runs_of_level(
        self, level: _Level, given: Sequence[Memory], row: Index, piece: Index, rank: Index
    ) -> Iterator[_Candidate]:
        """Do the same for the runs that the level before has `given`. They are sorted, so they are read backward."""
        with counted_loop(self.b, level.stretches, unroll=False) as stretch:
            place = (piece * level.stretches + stretch) * level.threads + rank
            place = place + (self.run - 1) - place % self.run * 2
            new = _Candidate(*(array.read(self.scalar, (row, clamped(self.b, place, level.length))) for array in given))
            yield new.unless(self.scalar.value(place) >= level.length, self.worst)

    def _vector_width(self, level: _Level) -> int:
        def probe(at: Indices) -> Footprint:
            return Footprint.of([(self.operand, at)], self.context.memory)

        width = math.gcd(level.length, level.stretches, _MOST_LANES, VECTOR_BYTES // self.operand.array.element.size)
        return width if width > 1 and is_aligned(self.context, self.operand.array.dims, probe, width) else 1

    def select_on_one_thread(self) -> None:
        """Find each result in a pass of its own, as the best candidate that the result before it beats."""
        b = self.b
        with self.grid.blocks(self.rows, 1) as row:
            kept = [b.variable(value) for value in (b.constant(self.worst.key.type, 0), b.constant(I32, -1))]
            with counted_loop(b, self.k) as place:
                last = _Candidate(*values_of(kept))
                assign(kept, self.worst)
                with counted_loop(b, self.length) as position:
                    best, new = _Candidate(*values_of(kept)), self._candidate(self._element(row, position), position)
                    assign(kept, best.unless(last.beats(new) & new.beats(best), new))
                self._store(row, place, kept[1].get())

    def _element(self, row: Index, position: Index) -> Value:
        return self.context.emitter().value(self.operand, (*delinearize(row, self.row_dims), position))

    def _candidate(self, element: Value, position: Index) -> _Candidate:
        key = formats.order_key(element, self.operand.array.element, total_order=True)
        return _Candidate(~key if self.topk.attributes["largest"] else key, self.scalar.value(position).to(I32))

    def _store(self, row: Index, place: Index, position: Value) -> None:
        results = self._element(row, index_below(self.length, position)), position
        for output, value in zip(self.context.kernel.outputs, results):
            self.context.memory[output].write(self.scalar, (*delinearize(row, self.row_dims), place), value)

    def _of_thread(self, own: _Candidate, mask: int) -> _Candidate:
        """Return the candidate of the thread whose number is this one's XOR `mask`."""
        source = self.scalar.value(self.grid.thread) ^ mask
        return _Candidate(*self.grid.exchange(own, source, 1 << (mask.bit_length() - 1)))

    def _ordered(self, own: _Candidate, masks: Sequence[int], is_descending: bool = False) -> _Candidate:
        """Apply the network's steps for `masks`. Each puts the better of two candidates in the earlier thread."""
        for mask in masks:
            theirs = self._of_thread(own, mask)
            side = self.scalar.value(self.grid.thread) & (1 << (mask.bit_length() - 1))
            wants_better = side.ne(0) if is_descending else side.eq(0)
            own = own.unless(theirs.beats(own).eq(wants_better), theirs)
        return own

    def _sorted_down(self, own: _Candidate) -> _Candidate:
        return self._ordered(own, [mask for half in doublings(1, self.run) for mask in merge_masks(half)], True)

    def _merged(self, ascending: _Candidate, descending: _Candidate) -> _Candidate:
        """Return the better half of two runs, sorted. The better of each thread's two form a bitonic sequence."""
        return self._ordered(ascending.unless(descending.beats(ascending), descending), doublings(1, self.run)[::-1])
