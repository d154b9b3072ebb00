"""The schedules of `fft-round` and `fft-untangle`. A round is a loop of calls, so it gives LLVM little to compile:

    for each block of as many transforms as there are lanes, as a task:
        load the block into scratch, in digit-reversed order
        run a pass for each radix, or Bluestein's algorithm if a radix would be too large
        untangle the spectrum, if the transform is real
        store the block, times twiddle factors if another round follows

No access is masked. If the lanes do not divide the transforms, the last block overlaps the one before it, and if they
do not divide a row, so does the last tile.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from emitters.cpu.context import CpuContext
from emitters.cpu.fft import passes, tables, transfers
from emitters.cpu.fft.points import Format, Points
from emitters.cpu.fft.rounds import FIRST_LEVEL_BYTES, STRAIGHT_RADICES, Round, padded_length, radices
from emitters.hlo.module import Instruction
from emitters.indexing.sizes import ceil_div
from emitters.kernel.elements import formats
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.operations import Function
from emitters.kernel.ir.types import I32, I64, POINTER, U64
from emitters.planning.values import storage

_CYCLES_TO_UNTANGLE = 6
"""The cycles that `fft-untangle` takes for each vector of complex numbers."""


def fft_cycles(hero: Instruction) -> float:
    """Return roughly how long either operation takes on one core."""
    if hero.opcode == "fft-untangle":
        return _CYCLES_TO_UNTANGLE * hero.array.size / (2 * int(hero.attributes["lanes"]))
    round: Round = hero.attributes["round"]
    return round.cycles(hero.array.element.size)


def _pointers(context: CpuContext) -> list[Value]:
    """Return the address of the hero's result, and then those of its operands."""
    hero = context.kernel.hero
    return [context.memory[value].pointer for value in (hero, *map(storage, hero.operands))]


def _points(context: CpuContext, lanes: int) -> Points:
    b, type = context.builder, formats.memory_type(context.kernel.hero.array.element)
    return Points(b, Format(type, lanes, b.unit.allow_contraction))


@contextmanager
def _blocks(context: CpuContext, outer: int, count: int, lanes: int) -> Iterator[tuple[Value, Value]]:
    """Emit a loop over the blocks of `outer` runs of `count` items, and yield each block's run and first item.

    Each whole block is a task. A block that overlaps belongs to the task before it, so no two threads write one place.
    """
    b, whole, blocks = context.builder, count // lanes, ceil_div(count, lanes)
    begin, end = (b.as_value(task, I64) for task in context.task_range or (0, outer * whole))
    if blocks > whole:
        begin, end = (task + (task.to(U64) / whole).to(I64) for task in (begin, end))
    with b.loop(begin, end) as block:
        run = (block.to(U64) / blocks).to(I64) if outer > 1 else b.constant(I64, 0)
        first = (block - run * blocks) * lanes
        yield run, b.minimum(first, count - lanes) if blocks > whole else first


class _Pass(NamedTuple):
    """One call of a pass, and where its twiddle factors and its matrix start in the table of the passes' roots."""

    radix: int
    span: int
    twiddles: int
    matrix: int


def _passes(length: int) -> Iterator[_Pass]:
    span = start = 1  # The table starts with the scale.
    for radix in radices(length):
        end = start + span * (radix - 1)
        yield _Pass(radix, span, start, end)
        span, start = span * radix, end + (0 if radix in STRAIGHT_RADICES else len(tables.prime_matrix(radix)))


def emit_round(context: CpuContext) -> int:
    """Emit an `fft-round`, and return the number of tasks."""
    return _RoundSchedule(context).emit()


class _RoundSchedule:
    def __init__(self, context: CpuContext) -> None:
        self.context, self.b, attributes = context, context.builder, context.kernel.hero.attributes
        self.round: Round = attributes["round"]
        self.output, self.input, *others = _pointers(context)
        self.tables = dict(zip(attributes["tables"], others))
        self.points = _points(context, self.round.lanes)
        self.type, self.padded = self.points.type, padded_length(self.round.length)
        self.block = self._take_block(self.padded or self.round.length + 1)
        self._zero = self.b.constant(self.type, 0, self.round.lanes)

    def emit(self) -> int:
        round, points = self.round, self.points
        with _blocks(self.context, round.outer, round.count, round.lanes) as (outer, first):
            if "samples" in (round.reads, round.writes):  # These load only half of the block's vectors.
                self._clear(self.block, round.length)
            self._load(outer, first)
            if round.writes == "pairs":
                self._keep_real_part(0, 1)
                self._keep_real_part(round.length, 1)
                self._untangle("input")
            elif round.writes == "samples":
                # A frequency and its omitted conjugate add up to twice its real part, and the scale has that factor.
                self._keep_real_part(0, 0.5)
            if self.padded:
                self._bluestein()
            else:
                self._transform(self.block, round.length)
            if round.reads == "pairs":
                points.store(points.at(self.block, round.length), points.load(self.block))
                self._untangle("output")
            self._store(outer, first)
        return round.tasks

    def _clear(self, block: Value, length: int) -> None:
        with self.b.loop(0, length) as point:
            self.points.store(self.points.at(block, point), [self._zero] * 2)

    def _keep_real_part(self, position: int, factor: float) -> None:
        """Scale a frequency that is its own conjugate, and so is real whatever the input says."""
        address = self.points.at(self.block, position)
        self.points.store(address, [self.points.load(address).real * factor, self._zero])

    def _take_block(self, length: int) -> Value:
        return self.context.scratch.take(length * self.points.format.point_bytes)

    def _call(self, routine: Callable[..., Function], *arguments: Value | int, variant: tuple[int, ...] = ()) -> None:
        name = self.b.unit.routine(routine, self.points.format, *variant)
        self.b.call(name, *(self.b.as_value(argument, I64) for argument in arguments))

    def _corner(self, array: Value, dims: tuple[int, ...], outer: Value, offset: Value) -> Value:
        return self.b.offset(array, outer * math.prod(dims[1:]) + offset, self.type)

    def _load(self, outer: Value, first: Value) -> None:
        round, dims = self.round, self.round.input_dims
        if round.reads == "columns":
            corner = self._corner(self.input, dims, outer, first * 2)
            self._call(
                transfers.fft_load_columns, self.block, round.length, corner, 2 * round.count, self.tables["input"]
            )
            return
        one = self.b.constant(self.type, 1)
        with self._tiles(self.input, dims, outer, first) as (tile, rows, column):
            self._call(
                transfers.fft_tile, tile, rows, self.block, self.b.offset(self.tables["input"], column, I32), one
            )

    def _store(self, outer: Value, first: Value) -> None:
        round, dims, scale = self.round, self.round.output_dims, self.b.load(self.tables["passes"], self.type)
        if round.writes == "columns":
            corner = self._corner(self.output, dims, outer, first * 2)
            twiddles = self._twiddles(first)
            self._call(transfers.fft_store_columns, self.block, round.length, corner, 2 * round.count, scale, *twiddles)
            return
        with self._tiles(self.output, dims, outer, first) as (tile, rows, column):
            places = self.b.offset(self.tables["output"], column, I32)
            self._call(transfers.fft_tile, self.block, places, tile, rows, scale)

    @contextmanager
    def _tiles(
        self, array: Value, dims: tuple[int, ...], outer: Value, first: Value
    ) -> Iterator[tuple[Value, Value, Value]]:
        """Emit a loop along a block of rows, and yield each tile's address, the places of its rows, and its column."""
        b, lanes, width = self.b, self.round.lanes, math.prod(dims[2:])
        corner = self._corner(array, dims, outer, first * width)
        with b.loop(0, width, lanes) as start:
            column = b.minimum(start, width - lanes) if width % lanes else start
            yield b.offset(corner, column, self.type), b.table(I32, range(0, lanes * width, width)), column

    def _transform(self, block: Value, length: int) -> None:
        """Emit the passes. The early ones all run on one part of a large block, while that is in the nearest cache."""
        every, most_points = list(_passes(length)), FIRST_LEVEL_BYTES // self.points.format.point_bytes
        early = [each for each in every if each.span * each.radix <= most_points]
        part = early[-1].span * early[-1].radix if len(early) > 1 else length
        with self.b.loop(0, length, part) as start:
            for each in early:
                self._pass(each, self.points.at(block, start), part)
        for each in every[len(early) :]:
            self._pass(each, block, length)

    def _pass(self, each: _Pass, block: Value, length: int) -> None:
        twiddles, matrix = (
            self.b.offset(self.tables["passes"], 2 * at, self.type) for at in (each.twiddles, each.matrix)
        )
        if each.radix in STRAIGHT_RADICES:
            self._call(passes.fft_pass, block, length, each.span, twiddles, variant=(each.radix,))
        else:
            self._call(passes.fft_prime_pass, block, length, each.span, twiddles, each.radix, matrix)

    def _bluestein(self) -> None:
        """Emit the convolution that `tables.chirp` explains, by way of a second block."""
        length, padded, table = self.round.length, self.padded, self.tables
        block, other = self.block, self._take_block(padded)
        self._clear(other, padded)
        self._call(passes.fft_multiply, block, length, table["chirp"], other, table["forward"])
        self._transform(other, padded)
        self._call(passes.fft_multiply, other, padded, table["response"], block, table["inverse"])
        self._transform(block, padded)
        self._call(passes.fft_multiply, block, length, table["chirp"], block, table["unmoved"])

    def _untangle(self, places: str) -> None:
        self._call(passes.fft_untangle, self.block, self.round.length, self.tables[places], self.tables["untangling"])

    def _twiddles(self, first: Value) -> tuple[Value, Value, int]:
        """Return the last arguments of `fft_store_columns`, for the block that starts at the column `first`."""
        b, round = self.b, self.round
        if not round.is_twiddled:
            return b.constant(POINTER, 0), b.constant(POINTER, 0), 0
        step = tables.fine_step(round.count, round.lanes)
        coarse = b.offset(self.tables["coarse"], (first >> (step.bit_length() - 1)) * (2 * round.length), self.type)
        fine = b.offset(self.tables["fine"], first & (step - 1), self.type)
        return coarse, fine, tables.fine_width(round)


def emit_untangle(context: CpuContext) -> int:
    """Emit an `fft-untangle`, whose lanes run inward from both ends of each row, and return the number of tasks."""
    b, hero = context.builder, context.kernel.hero
    (count, written, _), read, lanes = hero.array.dims, hero.operands[0].array.dims[1], int(hero.attributes["lanes"])
    pairs, points = min(read, written), _points(context, lanes)
    (output, input, coarse, fine), type = _pointers(context), points.type
    step = tables.fine_step(pairs // 2, lanes)
    with _blocks(context, count, pairs // 2, lanes) as (row, first):
        source, target = b.offset(input, row * (2 * read), type), b.offset(output, row * (2 * written), type)
        low, high = (first + 1) * 2, (pairs - lanes - first) * 2
        root = points.load_apart(b.offset(fine, first & (step - 1), type), step + lanes)
        root = points.product(root, points.root(coarse, first >> (step.bit_length() - 1)))
        results = points.untangled(
            points.load_interleaved(b.offset(source, low, type)),
            points.load_interleaved(b.offset(source, high, type), backward=True),
            root,
        )
        points.store_interleaved(b.offset(target, low, type), results[0])
        points.store_interleaved(b.offset(target, high, type), results[1], backward=True)
        with b.when(first.eq(0), rarely=True):
            _untangle_ends(_points(context, 1), source, target, pairs, is_forward=written > read)
    return count * (pairs // 2 // lanes)


def _untangle_ends(points: Points, source: Value, target: Value, pairs: int, is_forward: bool) -> None:
    """Emit the first and the last frequency of a real signal, which are real, and which one complex number holds."""
    first, zero = points.load(source), points.b.constant(points.type, 0)
    if is_forward:
        points.store(target, [(first.real + first.imag) * 2, zero])
        points.store(points.at(target, pairs), [(first.real - first.imag) * 2, zero])
    else:
        last = points.load(points.at(source, pairs))
        points.store(target, [first.real + last.real, first.real - last.real])
