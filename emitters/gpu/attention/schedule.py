"""The schedule of `attention` on tensor cores. A warp has 16 queries, and the warps of a block share the keys.

    load the queries into registers
    for each tile of keys: multiply, and take the greatest score of each row
    for each tile of keys: multiply, and add up the exponentials
    for each tile of keys and values: multiply, make the weights, and multiply those by the values

FlashAttention makes one sweep, by rescaling its sums whenever the peak grows and dividing at the end. That rounds the
weights differently from the module, so this schedule computes the cheap first product three times instead.

The sums that one `mma` gives lie in the threads just as its left operand does. So the weights go from the first product
to the second without leaving their registers.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from emitters.gpu import tensor_cores
from emitters.gpu.attention.serial import emit_serially
from emitters.gpu.attention.softmax import Place, Softmax
from emitters.gpu.context import GpuContext
from emitters.gpu.device import WARP, assign, join, split, values_of
from emitters.gpu.slabs import Corner, Operand, Slab
from emitters.gpu.team import Team, clamped, only_below, vector_at
from emitters.gpu.tensor_cores import PATCH
from emitters.gpu.tiles import SharedTile
from emitters.hlo import shapes
from emitters.indexing.algebra import ZERO, Index, Indices, delinearize
from emitters.indexing.sizes import ceil_div, ceil_power_of_two
from emitters.kernel.attention import AttentionAxes, extras_used
from emitters.kernel.elements import formats
from emitters.kernel.ir.builder import Value, Variable
from emitters.kernel.ir.types import BOOL, F32, U32
from emitters.kernel.lanes import Lanes
from emitters.kernel.loops import counted_loop
from emitters.kernel.maths import exact

_MOST_WARPS = 4
_TILE_KEYS = 32
_UNDERFLOW = -128.0
"""The exponential of anything less is exactly zero."""


class _Run(NamedTuple):
    """The scores of one or two neighbouring keys that a thread has."""

    half: int
    """Which of the thread's two rows they are in."""
    place: Place
    exists: Value
    """Whether the keys are before the end. Those that are not repeat the last ones."""
    scores: Value


def emit_attention(context: GpuContext) -> None:
    if context.grid.max_block_threads == 1:
        emit_serially(context)
        return
    axes = AttentionAxes(context.kernel.hero)
    warps = min(_MOST_WARPS, ceil_power_of_two(ceil_div(axes.queries, PATCH)))
    blocks = ceil_div(axes.queries, warps * PATCH)
    with context.grid.blocks(axes.batches * blocks, warps * WARP) as block:
        batch, number = delinearize(block, (axes.batches, blocks))
        # Under a causal mask the last queries take longest, so they start first.
        _Block(context, axes, warps, batch, (number * -1 + (blocks - 1)) * (warps * PATCH)).emit()


class _Block:
    def __init__(self, context: GpuContext, axes: AttentionAxes, warps: int, batch: Index, first_query: Index) -> None:
        self.context, self.grid, self.b, self.axes = context, context.grid, context.grid.builder, axes
        self.team, self.softmax, self.batch = Team(self.grid, warps * WARP), Softmax(context), batch
        self.query_slab, self.key_slab, self.value_slab = _slabs(context, axes, warps * PATCH)
        self.element = self.query_slab.operand.element
        self.stage_bytes = self.key_slab.nbytes + self.value_slab.nbytes
        self.shared = self.grid.shared(max(self.query_slab.nbytes, 2 * self.stage_bytes))
        warp, group, self.member = delinearize(self.grid.thread, (warps, 8, 4))
        self.queries = [first_query + warp * PATCH + group + 8 * half for half in range(2)]
        self.rows = [axes.row_index(batch, clamped(self.b, query, axes.queries)) for query in self.queries]
        self.zero = self.b.constant(F32, 0)

        tile = self.query_slab.tile(self.shared)
        self.query_slab.fetch(context, self.team, tile, Corner((batch,), ZERO, first_query))()
        self._await_copies()
        self.query_patches = [
            self._patch(self.query_slab, tile, number, warp * PATCH, is_left=True)
            for number in range(ceil_div(axes.key_depth, PATCH))
        ]

    def emit(self) -> None:
        peaks = self._peaks()
        totals = self._totals(peaks)
        self._store(peaks, totals, self._results(peaks, totals))

    def _peaks(self) -> list[Value]:
        b = self.b
        peaks = [b.variable(b.constant(F32, -math.inf)) for _ in self.rows]

        def visit(runs: list[_Run], _: SharedTile) -> None:
            for run in runs:
                for score in split(b.select(run.exists, self.softmax.widened(run.scores), -math.inf)):
                    peaks[run.half].set(exact.maximum(peaks[run.half].get(), score))

        self._sweep(visit)
        return [self._across_row(peak.get(), exact.maximum) for peak in peaks]

    def _totals(self, peaks: Sequence[Value]) -> list[Value]:
        b = self.b
        totals = [b.variable(self.zero) for _ in self.rows]

        def add(runs: list[_Run], exponentials: list[Value]) -> None:
            terms: list[list[Value]] = [[], []]
            for run, exponential in zip(runs, exponentials):
                terms[run.half] += split(b.select(run.exists, self.softmax.widened(exponential), 0))
            assign(totals, [total.get() + sum(own[1:], own[0]) for total, own in zip(totals, terms)])

        self._sweep(lambda runs, _: self._with_exponentials(runs, peaks, add))
        return [self._across_row(total.get(), Value.__add__) for total in totals]

    def _results(self, peaks: Sequence[Value], totals: Sequence[Value]) -> list[list[Variable]]:
        """Return this thread's sums for each patch of the result's columns."""
        b = self.b
        results = [[b.variable(self.zero) for _ in range(8)] for _ in range(ceil_div(self.axes.value_depth, PATCH))]

        def visit(runs: list[_Run], values: SharedTile) -> None:
            words = [b.variable(b.constant(U32, 0)) for _ in range(4 * _TILE_KEYS // PATCH)]

            def weigh(runs: list[_Run], exponentials: list[Value]) -> None:
                weights: list[Value] = []
                for run, exponential in zip(runs, exponentials):
                    weight = self.softmax.weight(run.place, exponential, peaks[run.half], totals[run.half])
                    weights += split(b.select(run.exists, formats.convert(weight, shapes.F32, self.element), 0))
                assign(words, [join(pair).bitcast(U32) for pair in zip(weights[::2], weights[1::2])])

            self._with_exponentials(runs, peaks, weigh)
            for number in range(_TILE_KEYS // PATCH):
                left = values_of(words[4 * number : 4 * number + 4])
                for column, sums in enumerate(results):
                    right = self._patch(self.value_slab, values, number, ZERO + column * PATCH)
                    assign(sums, tensor_cores.multiply(b, [self.element], left, right, values_of(sums)))

        self._sweep(visit, with_values=True)
        return results

    def _with_exponentials(
        self, runs: list[_Run], peaks: Sequence[Value], use: Callable[[list[_Run], list[Value]], None]
    ) -> None:
        """Call `use` with the runs' exponentials. If a mask hides all of a warp's, it takes a shorter path."""
        b, softmax = self.b, self.softmax
        shifted = [softmax.shifted(run.scores, peaks[run.half]) for run in runs]
        if not extras_used(self.context.kernel.hero.calls[0], 1):
            use(runs, list(map(softmax.exponential, shifted)))
            return
        greatest = functools.reduce(exact.maximum, (x for run in shifted for x in split(softmax.widened(run))))
        with b.when(b.warp_any(~(greatest < _UNDERFLOW))):
            use(runs, list(map(softmax.exponential, shifted)))
        with b.otherwise():
            use(runs, [b.splat(softmax.zero(), run.scores.lanes) for run in runs])

    def _sweep(self, visit: Callable[[list[_Run], SharedTile], None], with_values: bool = False) -> None:
        """Call `visit` with the scores and the values of each tile of keys, while the next tile is being fetched."""
        b, count = self.b, ceil_div(self.axes.keys, _TILE_KEYS)

        def tiles(number: Index) -> tuple[SharedTile, SharedTile]:
            stage = b.offset(self.shared, Lanes(b).value(number % 2 * self.stage_bytes))
            return self.key_slab.tile(stage), self.value_slab.tile(b.offset(stage, self.key_slab.nbytes))

        def fetch(number: Index) -> None:
            (keys, values), first = tiles(number), number * _TILE_KEYS
            self.key_slab.fetch(self.context, self.team, keys, Corner((self.batch,), ZERO, first))()
            if with_values:
                self.value_slab.fetch(self.context, self.team, values, Corner((self.batch,), first, ZERO))()

        self.grid.barrier()  # Slower warps may still be reading what the memory held before.
        fetch(ZERO)
        with counted_loop(b, count, unroll=False) as number:
            self._await_copies()
            if count > 1:
                with only_below(b, number + 1, count) as following:
                    fetch(following)
            keys, values = tiles(number)
            visit([run for start in range(0, _TILE_KEYS, PATCH) for run in self._runs(keys, number, start)], values)

    def _runs(self, keys: SharedTile, tile_number: Index, start: int) -> list[_Run]:
        """Return the scores of the patch of keys that begins at `start` in a tile, in the order of the sums."""
        b, sums, runs = self.b, [self.zero] * 8, []
        for number, left in enumerate(self.query_patches):
            right = self._patch(self.key_slab, keys, number, ZERO + start)
            sums = tensor_cores.multiply(b, [self.element], left, right, sums)
        width = math.gcd(self.axes.keys, 2)
        for at in range(0, 8, width):
            half, column = self._position(at)
            vector, vectors = (tile_number * _TILE_KEYS + start + column) // width, self.axes.keys // width
            lanes, key = vector_at(b, clamped(b, vector, vectors), width)
            place, exists = Place(lanes, self.rows[half], key), b.as_value(Lanes(b).is_below(vector, vectors), BOOL)
            runs.append(_Run(half, place, exists, self.softmax.score(place, join(sums[at : at + width]))))
        return runs

    def _store(self, peaks: Sequence[Value], totals: Sequence[Value], results: list[list[Variable]]) -> None:
        b, output = self.b, self.context.memory[self.context.kernel.outputs[0]]
        width = math.gcd(self.axes.value_depth, 2)
        for (number, sums), at in itertools.product(enumerate(results), range(0, 8, width)):
            half, column = self._position(at)
            with (
                only_below(b, self.queries[half], self.axes.queries),
                only_below(b, (column + number * PATCH) // width, self.axes.value_depth // width) as vector,
            ):
                lanes, along = vector_at(b, vector, width)
                output.write(lanes, (*self.rows[half], along), join(values_of(sums[at : at + width])))
        for query, row, peak, total in zip(self.queries, self.rows, peaks, totals):
            with only_below(b, query, self.axes.queries), only_below(b, self.member, 1):
                self.softmax.store(row, peak, total)

    def _position(self, number: int) -> tuple[int, Index]:
        """Return which of this thread's rows, and which column of the patch, one of its eight sums is in."""
        return number // 2 % 2, self.member * 2 + (number // 4 * 8 + number % 2)

    def _patch(self, slab: Slab, tile: SharedTile, number: int, position: Index, is_left: bool = False) -> list[Value]:
        return tensor_cores.load_patch(self.b, slab.operand, tile, self.grid.thread % WARP, number, position, is_left)

    def _across_row(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine the values of the four threads that share a row."""
        for distance in (1, 2):
            (theirs,) = self.grid.exchange([value], Lanes(self.b).value(self.grid.thread) ^ distance, distance)
            value = combine(value, theirs)
        return value

    def _await_copies(self) -> None:
        self.b.commit_copies()
        self.b.wait_for_copies()
        self.grid.barrier()


def _slabs(context: GpuContext, axes: AttentionAxes, block_queries: int) -> tuple[Slab, Slab, Slab]:
    """Return the slabs of the queries, the keys and the values. Their batch is a single number."""
    (queries, keys, values), memory, batches = context.kernel.hero.operands[:3], context.memory, [axes.batches]
    depth, value_depth = (max(PATCH, ceil_power_of_two(size)) for size in (axes.key_depth, axes.value_depth))

    def of_query(batch: Indices, step: Index, query: Index) -> Indices:
        return (*axes.row_index(batch[0], query), step)

    def of_key(batch: Indices, step: Index, key: Index) -> Indices:
        return (*axes.batch_index(batch[0]), key, step)

    def of_value(batch: Indices, key: Index, column: Index) -> Indices:
        return (*axes.batch_index(batch[0]), key, column)

    return (
        Slab(Operand(queries, memory, of_query, batches, axes.key_depth, axes.queries), depth, block_queries),
        Slab(Operand(keys, memory, of_key, batches, axes.key_depth, axes.keys), depth, _TILE_KEYS),
        Slab(Operand(values, memory, of_value, batches, axes.keys, axes.value_depth), _TILE_KEYS, value_depth),
    )
