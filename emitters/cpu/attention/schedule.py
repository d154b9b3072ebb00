"""The loops of an `attention`, and its softmax.

    for each matrix of the batch, for each block of queries, as a task:
        pack the keys and the values, unless this thread still has them
        pack the queries, and find the keys that are hidden from all of them
        multiply the queries by the keys
        for each row: turn the products into scores, and find their peak
        for each row: turn the scores into exponentials, and add them up
        for each row: turn the exponentials into weights
        multiply the weights by the values, and store the results

Each step runs over the whole block before the next begins, so that short rows do not wait for their own reductions.
"""

import math
from collections.abc import Callable

from emitters.cpu.attention import hiding
from emitters.cpu.attention.hiding import Magnitude, PanelRange, Scanner, fold
from emitters.cpu.attention.operands import Operands, extras_used
from emitters.cpu.attention.products import Elements, Panels, RowCount, Rows
from emitters.cpu.attention.shape import AttentionShape
from emitters.cpu.context import CpuContext
from emitters.cpu.vectorize import part_bounds
from emitters.hlo import shapes
from emitters.hlo.builder import computation, elementwise
from emitters.hlo.module import Instruction
from emitters.hlo.reducers import reducer_of
from emitters.indexing.algebra import Index, delinearize
from emitters.indexing.sizes import ceil_div
from emitters.kernel.accumulator import Accumulator
from emitters.kernel.elements import formats
from emitters.kernel.ir.builder import Builder, Value
from emitters.kernel.ir.types import BOOL, F32, I32, I64, U32
from emitters.kernel.lanes import Lanes, index_below
from emitters.kernel.loops import VectorBody, counted_loop, vector_loop
from emitters.kernel.maths import exact

_SUM = Instruction("reduce", shapes.ArrayShape(shapes.F32), calls=(reducer_of("add", shapes.F32),))


def emit_attention(context: CpuContext) -> int:
    """Emit an `attention`, and return the number of tasks."""
    b, shape = context.builder, AttentionShape(context.kernel.hero, context.builder.machine)
    # This word holds the number of the matrix that the thread packed last, counting from 1, or 0 for none.
    packed = context.scratch.take_persistent_word() if context.task_range else b.stack(8)
    if not context.task_range:
        b.store(packed, b.constant(I64, 0))
    buffers = _Buffers(context, shape)
    with counted_loop(b, shape.batches * shape.blocks, *context.task_range or ()) as task:
        batch, number = delinearize(task, (shape.batches, shape.blocks))
        block, matrix = _Block(context, shape, buffers, batch, number), Lanes(b).value(batch + 1)
        with b.when(b.load(packed, I64).ne(matrix)):
            b.store(packed, matrix)
            block.pack_keys_and_values()
        block.emit()
    return shape.batches * shape.blocks


class _Buffers:
    """What a thread keeps in scratch."""

    def __init__(self, context: CpuContext, shape: AttentionShape) -> None:
        self.keys = Panels(context, shape.key_tile, shape.key_depth, shape.keys)
        self.values = Panels(context, shape.value_tile, shape.keys, shape.value_depth)
        self.queries = Rows(context, shape.block_rows, shape.key_depth + shape.lanes)
        self.scores = Rows(context, shape.block_rows, shape.panels * shape.key_tile.columns)
        self.results = Rows(context, shape.block_rows, self.values.count * shape.value_tile.columns)
        self.peaks, self.totals = (context.scratch.take(shape.block_rows * F32.size) for _ in range(2))
        self.largest_key, self.largest_value = (context.scratch.take(F32.size) for _ in range(2))


class _Block:
    """Emits the work of one block of queries."""

    def __init__(self, context: CpuContext, shape: AttentionShape, buffers: _Buffers, batch: Index, number: Index):
        self.context, self.shape, self.buffers, self.batch, self.number = context, shape, buffers, batch, number
        self.b, self.scalar, self.operands = context.builder, Lanes(context.builder), Operands(context, shape, batch)
        self.score, self.shift, self.weight = context.kernel.hero.calls
        self.element = self.score.root.operands[0].array.element
        self.hides = hiding.may_hide(self.score, shape)
        first, end = part_bounds(self.scalar.value(number), shape.block_rows, shape.queries)
        self.first_query, self.rows = first, end - first
        self.width = min(2 * shape.lanes, shape.key_tile.columns)
        """The lanes of the softmax's loops. Two vectors side by side hide each other's latency."""

    def pack_keys_and_values(self) -> None:
        buffers, (keys, values) = self.buffers, self.context.kernel.hero.operands[1:3]
        by_key = self.operands.by_key(keys)

        def pack(panels: Panels, elements: Elements, is_transposed: bool, largest: Value) -> None:
            magnitude = Magnitude(self.b, self.shape.lanes)
            panels.pack(magnitude.watch(elements) if self.hides else elements, is_transposed)
            if self.hides:
                self.b.store(largest, magnitude.result())

        is_transposed = self.operands.runs_along(keys, -1)
        pack(buffers.keys, lambda lanes, step, key: by_key(lanes, key, step), is_transposed, buffers.largest_key)
        pack(buffers.values, self.operands.by_key(values), self.operands.runs_along(values, -2), buffers.largest_value)

    def emit(self) -> None:
        b, shape, buffers = self.b, self.shape, self.buffers
        largest_query, panels = self._pack_queries(), None
        if self.hides:
            first, end = map(b.variable, self._visible_panels(largest_query))
            with b.forever():
                panels = PanelRange(first.get(), end.get())
                self._exponentials(panels)
                b.leave_if((panels.end - panels.first).eq(shape.panels))
                b.leave_if(self._may_leave_out(panels))
                first.set(0)
                end.set(shape.panels)
            panels = PanelRange(first.get(), end.get())
        else:
            self._exponentials(None)
        self._for_each_row(lambda row: self._weigh(row, panels))
        width = shape.key_tile.columns
        keys = (panels.first * width, b.minimum(panels.end * width, shape.keys)) if panels else None
        buffers.values.multiply(buffers.scores, buffers.results, RowCount(self.rows, shape.queries), steps=keys)
        self._for_each_row(self._store)

    def _pack_queries(self) -> Value:
        """Pack the block's queries, and return their largest magnitude."""
        magnitude = Magnitude(self.b, self.shape.lanes)
        elements = self.operands.by_query(self.context.kernel.hero.operands[0])
        elements = magnitude.watch(elements) if self.hides else elements
        with counted_loop(self.b, self.shape.block_rows, 0, self.rows) as row:

            def copy(lanes: Lanes, column: Index) -> None:
                self.buffers.queries.store(lanes, row, column, elements(lanes, self._query(row), column))

            vector_loop(self.b, self.shape.key_depth, self.shape.lanes, copy)
        return magnitude.result()

    def _visible_panels(self, largest_query: Value) -> PanelRange:
        b, buffers = self.b, self.buffers
        bound = hiding.product_bound(largest_query, b.load(buffers.largest_key, F32), self.shape.key_depth)

        def is_hidden(lanes: Lanes, row: Index, key: Index) -> Value:
            low, high = (
                self.operands.call(self.score, [end], lanes, self._query(row), key)[0] for end in (-bound, bound)
            )
            return (self._widened(low) <= hiding.HIDDEN) & (self._widened(high) <= hiding.HIDDEN)

        first, end = Scanner(b, self.shape, self.rows).visible(is_hidden)
        is_finite = b.load(buffers.largest_value, F32) < math.inf
        return PanelRange(b.select(is_finite, first, 0), b.select(is_finite, end, self.shape.panels))

    def _may_leave_out(self, panels: PanelRange) -> Value:
        """Return whether the keys outside `panels` have no weight in any row, now that the softmax is known."""
        b, needs_keys = self.b, bool(extras_used(self.weight, 3))
        zero = b.constant(formats.register_type(self.element), 0)

        def is_weightless(lanes: Lanes, row: Index, key: Index) -> Value:
            given = [zero, self._peak(row), self._total(row)]
            return self.operands.call(self.weight, given, lanes, self._query(row), key)[0].eq(0)

        result = b.variable(b.constant(BOOL, 1))
        with counted_loop(b, self.shape.block_rows, 0, self.rows) as row:
            for value in (self._peak(row), self._shift(row)):
                result.set(result.get() & (self._widened(value) >= hiding.LOWEST_PEAK))
            if not needs_keys:
                result.set(result.get() & is_weightless(self.scalar, row, row))
        if needs_keys:
            others = Scanner(b, self.shape, self.rows).holds_outside(panels, is_weightless)
            result.set(result.get() & others)
        return result.get()

    def _exponentials(self, panels: PanelRange | None) -> None:
        rows = RowCount(self.rows, self.shape.queries)
        self.buffers.keys.multiply(self.buffers.queries, self.buffers.scores, rows, panels)
        self._for_each_row(lambda row: self._score(row, panels))
        self._for_each_row(lambda row: self._exponentiate(row, panels))

    def _score(self, row: Index, panels: PanelRange | None) -> None:
        scores, peak = self.buffers.scores, _Peak(self.b, self.width)

        def step(lanes: Lanes, key: Index) -> None:
            (score,) = self.operands.call(self.score, [scores.load(lanes, row, key)], lanes, self._query(row), key)
            scores.store(lanes, row, key, _as_word(score))
            peak.add(self._widened(score), lanes.mask)

        self._along_keys(panels, step)
        self.b.store(self._slot(self.buffers.peaks, row), peak.result())

    def _exponentiate(self, row: Index, panels: PanelRange | None) -> None:
        b, scores, nested, shift = self.b, self.buffers.scores, self.context.nested, self._shift(row)
        total = Accumulator(b, nested, _SUM, self.width, self.shape.keys // self.width, [b.constant(F32, 0)])
        function = computation(lambda x, y: [elementwise("exponential", x - y)], [self.element] * 2)

        def step(lanes: Lanes, key: Index) -> None:
            (exponential,) = nested.call(function, [self._from_word(scores.load(lanes, row, key)), shift])
            scores.store(lanes, row, key, _as_word(exponential))
            total.add([self._widened(exponential)], lanes.mask)

        self._along_keys(panels, step)
        b.store(self._slot(self.buffers.totals, row), total.total()[0])

    def _weigh(self, row: Index, panels: PanelRange | None) -> None:
        scores, statistics = self.buffers.scores, (self._peak(row), self._total(row))

        def step(lanes: Lanes, key: Index) -> None:
            given = [self._from_word(scores.load(lanes, row, key)), *statistics]
            scores.store(lanes, row, key, self.operands.call(self.weight, given, lanes, self._query(row), key)[0])

        self._along_keys(panels, step)

    def _store(self, row: Index) -> None:
        context, index = self.context, self.shape.row_index(self.batch, self._query(row))
        results, peaks, totals = (context.memory[value] for value in context.kernel.values[context.kernel.hero])

        def copy(lanes: Lanes, column: Index) -> None:
            results.write(lanes, (*index, column), self.buffers.results.load(lanes, row, column))

        vector_loop(self.b, self.shape.value_depth, self.shape.lanes, copy)
        peaks.write(self.scalar, index, self._peak(row))
        totals.write(self.scalar, index, self._total(row))

    def _for_each_row(self, body: Callable[[Index], None]) -> None:
        with counted_loop(self.b, self.shape.block_rows, 0, self.rows) as row:
            body(row)

    def _along_keys(self, panels: PanelRange | None, body: VectorBody) -> None:
        keys, each = self.shape.keys, self.shape.key_tile.columns // self.width
        steps = (panels.first * each, self.b.minimum(panels.end * each, ceil_div(keys, self.width))) if panels else None
        vector_loop(self.b, keys, self.width, body, steps)

    def _query(self, row: Index) -> Index:
        if self.shape.queries % self.shape.block_rows == 0:
            return self.number * self.shape.block_rows + row
        return index_below(self.shape.queries, self.first_query + self.scalar.value(row))

    def _slot(self, array: Value, row: Index) -> Value:
        return self.b.offset(array, self.scalar.value(row), F32)

    def _peak(self, row: Index) -> Value:
        return formats.convert(self.b.load(self._slot(self.buffers.peaks, row), F32), shapes.F32, self.element)

    def _total(self, row: Index) -> Value:
        return self.b.load(self._slot(self.buffers.totals, row), F32)

    def _shift(self, row: Index) -> Value:
        return self.context.nested.call(self.shift, [self._peak(row)])[0]

    def _widened(self, value: Value) -> Value:
        return formats.convert(value, self.element, shapes.F32)

    def _from_word(self, word: Value) -> Value:
        return word if self.element is shapes.F32 else word.bitcast(U32).to(formats.register_type(self.element))


def _as_word(value: Value) -> Value:
    """Return a float of any width as the 32 bits that hold it in scratch."""
    return value if value.type is F32 else value.to(U32).bitcast(F32)


class _Peak:
    """HLO's maximum of many floats, in three integer operations for each vector.

    If any float is positive, the greatest is the greatest signed integer, and otherwise it is the least unsigned one.
    A NaN with its sign set is the greatest unsigned integer.
    """

    def __init__(self, b: Builder, lanes: int) -> None:
        self._b, lowest = b, b.constant(F32, -math.inf, lanes)
        self._states = [b.variable(lowest.bitcast(type)) for type in (I32, U32, U32)]

    def add(self, value: Value, mask: Value | None) -> None:
        b = self._b
        value = value if mask is None else b.select(mask, value, -math.inf)
        for state, combine in zip(self._states, (b.maximum, b.minimum, b.maximum)):
            state.set(combine(state.get(), value.bitcast(state.type)))

    def result(self) -> Value:
        b, (positive, negative, nan) = self._b, (state.get() for state in self._states)
        each = b.select(positive >= 0, positive.bitcast(F32), negative.bitcast(F32))
        return fold(b.select(nan > 0xFF800000, math.nan, each), exact.maximum)
