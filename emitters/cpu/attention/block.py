"""A block of queries: the loops over its scores, and the copies of its operands and results to and from scratch.

The elemental emitter reads every operand, so whatever splits the heads, scales, rotates or converts them is fused.
"""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from emitters.cpu.attention.products import Bounds, Left, Panels, Place, Rows, multiply
from emitters.cpu.attention.reductions import Magnitude
from emitters.cpu.attention.shape import AttentionShape
from emitters.cpu.context import CpuContext
from emitters.cpu.vectorize import part_bounds
from emitters.hlo import shapes
from emitters.hlo.module import Computation, Instruction
from emitters.indexing.algebra import ZERO, Index, Indices, variables_for
from emitters.indexing.footprint import Footprint
from emitters.indexing.sizes import CACHE_LINE, ceil_div
from emitters.kernel.attention import call_with_extras
from emitters.kernel.elements import formats
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import F32, U32
from emitters.kernel.lanes import Lanes, RuntimeVariable, index_below
from emitters.kernel.loops import VectorBody, counted_loop, lanes_for, vector_loop

_LEAST_PREFETCHED_BYTES = 1 << 18
"""A smaller array is likely to be in cache already."""
_MOST_PREFETCHED_KEYS = 512
"""With more keys, the next matrix would push this one out of the cache."""
_MOST_PREFETCHES = 16
"""The most cache lines that are prefetched for one row of an operand."""


class SpanRange(NamedTuple):
    """The spans of keys [first, end) that a block computes. Where None stands for this, it computes them all."""

    first: Value
    end: Value


class Block:
    """The block `number` of the matrix `batch`."""

    def __init__(self, context: CpuContext, shape: AttentionShape, batch: Index, number: Index) -> None:
        self.context, self.shape, self.batch, self.number = context, shape, batch, number
        self.b, self.scalar = context.builder, Lanes(context.builder)
        self._first, end = part_bounds(self.scalar.value(number), shape.block_rows, shape.queries)
        self.rows = end - self._first

    def each_row(self) -> AbstractContextManager[Index]:
        return counted_loop(self.b, self.shape.block_rows, 0, self.rows)

    def index(self, row: Index) -> Indices:
        """Return the leading part of a row's index into an operand or a result."""
        return self.shape.row_index(self.batch, self._query(row))

    def along_keys(self, spans: SpanRange | None, body: VectorBody) -> None:
        """Emit `body` over the keys of a row. The last span takes no more vectors than it needs."""
        b, span, (whole, rest) = self.b, self.shape.span, divmod(self.shape.keys, self.shape.span)
        if whole:
            lanes, bounds = Lanes.of(b, span), (spans.first, b.minimum(spans.end, whole)) if spans else ()
            with counted_loop(b, whole, *bounds) as step:
                body(lanes, step * span + lanes.index)
        if rest:
            lanes = Lanes.of(b, max(self.shape.lanes, lanes_for(rest, span)))
            with b.when(spans.end > whole) if spans else nullcontext():
                body(lanes.first(rest) if rest < lanes.count else lanes, lanes.index + whole * span)

    def panels_of(self, spans: SpanRange | None) -> Bounds:
        return self._in_units(spans, self.shape.key_tile.columns)

    def as_left(self, table: Value) -> Left:
        """Return the block's rows of a matrix in scratch, given the `table` of their addresses."""
        return Left(table, 1, self.rows, self.shape.queries)

    def call(self, callee: Computation, given: Sequence[Value], lanes: Lanes, row: Index, key: Index) -> list[Value]:
        """Call a computation that takes the `given` values, and then an element of each of the extra operands."""
        return call_with_extras(self.context, callee, given, lanes, (*self.index(row), key))

    # Each of the two kinds of packing returns the largest magnitude among the elements, for `hiding.py`.

    def pack_queries(self, operand: Instruction, rows: Rows) -> Value:
        """Copy the block's rows of an operand that has a row for each query."""
        largest = Magnitude(self.b, self.shape.lanes)
        with self.each_row() as row:

            def copy(lanes: Lanes, column: Index) -> None:
                rows.store(lanes, row, column, self._element(operand, lanes, (*self.index(row), column), largest))

            vector_loop(self.b, operand.array.dims[-1], self.shape.lanes, copy)
        return largest.result()

    def pack_keys(self, operand: Instruction, panels: Panels, as_columns: bool) -> Value:
        """Copy the matrix of an operand that has a row for each key. The keys become the panels' columns or steps."""
        largest, leading = Magnitude(self.b, self.shape.lanes), self.shape.batch_index(self.batch)

        def elements(lanes: Lanes, step: Index, column: Index) -> Value:
            within = (column, step) if as_columns else (step, column)
            return self._element(operand, lanes, (*leading, *within), largest)

        index = variables_for(operand.array.dims)
        step, column = (at.as_atom() for at in (index[:-3:-1] if as_columns else index[-2:]))
        loads = Footprint.of([(operand, index)], self.context.memory).loads
        is_transposed = any(load.stride(step) == 1 and load.stride(column) not in (0, 1) for load in loads)
        (panels.pack_transposed if is_transposed else panels.pack)(elements)
        return largest.result()

    def multiply_into(
        self, result: Instruction, table: Value, right: Panels, spare: Rows, spans: SpanRange | None
    ) -> None:
        """Multiply the rows in `table` by a matrix that has a row for each key, and store the block's rows of `result`.

        They go through `spare`, unless they are whole tiles and evenly spaced.
        """
        memory, (batch, query) = self.context.memory[result], variables_for((self.shape.batches, self.shape.queries))
        stride = memory.position((*self.shape.row_index(batch, query), ZERO)).stride(query.as_atom())
        out = spare.place
        if stride and right.columns == right.padded_columns:
            out = Place(memory.address(self.scalar, memory.position((*self.index(ZERO), ZERO))), stride)
        multiply(self.as_left(table), right.right, out, (0, right.count), self._in_units(spans, 1))
        if out is spare.place:
            with self.each_row() as row:

                def copy(lanes: Lanes, column: Index) -> None:
                    memory.write(lanes, (*self.index(row), column), spare.load(lanes, row, column))

                vector_loop(self.b, right.columns, self.shape.lanes, copy)

    def prefetch(self, row: Index, by_query: Iterable[Instruction], by_key: Iterable[Instruction]) -> None:
        """Prefetch a row of some arrays for the next block, and of others for the next matrix.

        The heads are usually interleaved in memory, so their rows are too far apart for the hardware to follow.
        """
        b, shape, value = self.b, self.shape, self.scalar.value
        is_last = value(self.number).eq(shape.blocks - 1)
        following = b.minimum(value(self.batch + 1), shape.batches - 1)
        batch = index_below(shape.batches, b.select(is_last, following, value(self.batch)))
        query = b.minimum(b.select(is_last, 0, self._first + shape.block_rows) + value(row), shape.queries - 1)
        for array in by_query:
            self._prefetch_row(array, shape.row_index(batch, index_below(shape.queries, query)))
        if shape.batches > 1 and shape.keys <= _MOST_PREFETCHED_KEYS:
            key = index_below(shape.keys, b.minimum(value(self._query(row)), shape.keys - 1))
            for array in by_key:
                self._prefetch_row(array, (*shape.batch_index(index_below(shape.batches, following)), key))

    def _in_units(self, spans: SpanRange | None, unit: int) -> Bounds:
        each, count = self.shape.span // unit, ceil_div(self.shape.keys, unit)
        return (spans.first * each, self.b.minimum(spans.end * each, count)) if spans else (0, count)

    def _prefetch_row(self, array: Instruction, leading: Indices) -> None:
        memory, columns = self.context.memory, range(0, array.array.dims[-1], CACHE_LINE // F32.size)
        footprint = Footprint.of([(array, (*leading, ZERO + column)) for column in columns[:_MOST_PREFETCHES]], memory)
        for source, position in list(zip(footprint.sources, footprint.loads))[:_MOST_PREFETCHES]:
            is_known = all(isinstance(variable, RuntimeVariable) for variable in position.variables())
            if is_known and source.array.nbytes >= _LEAST_PREFETCHED_BYTES:
                self.b.prefetch(memory[source].address(self.scalar, position), locality=2)

    def _element(self, operand: Instruction, lanes: Lanes, index: Indices, largest: Magnitude) -> Value:
        value = self.b.splat(self.context.emitter(lanes).value(operand, index), lanes.count)
        largest.add(value, lanes.mask)
        return value

    def _query(self, row: Index) -> Index:
        if self.shape.queries % self.shape.block_rows == 0:
            return self.number * self.shape.block_rows + row
        return index_below(self.shape.queries, self._first + self.scalar.value(row))


def as_word(value: Value) -> Value:
    """Return a float of up to 32 bits as the word that holds it in scratch."""
    return value if value.type is F32 else value.to(U32).bitcast(F32)


def from_word(word: Value, element: shapes.ElementType) -> Value:
    return word if element is shapes.F32 else word.bitcast(U32).to(formats.register_type(element))
