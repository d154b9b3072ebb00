"""The schedule of `attention`.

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

from emitters.cpu.attention import hiding
from emitters.cpu.attention.block import Block, SpanRange, as_word, from_word
from emitters.cpu.attention.products import Panels, Rows, multiply
from emitters.cpu.attention.reductions import Peak, Sum
from emitters.cpu.attention.shape import AttentionShape
from emitters.cpu.context import CpuContext
from emitters.hlo import shapes
from emitters.hlo.builder import computation, elementwise
from emitters.indexing.algebra import ZERO, Index, delinearize
from emitters.kernel.attention import extras_used
from emitters.kernel.elements import formats
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import BOOL, F32, I64
from emitters.kernel.lanes import Lanes
from emitters.kernel.loops import counted_loop


def emit_attention(context: CpuContext) -> int:
    """Emit an `attention`, and return the number of tasks."""
    return _Forward(context).emit()


class _Forward:
    def __init__(self, context: CpuContext) -> None:
        hero, scratch = context.kernel.hero, context.scratch
        self.context, self.b, self.operands = context, context.builder, hero.operands
        shape = self.shape = AttentionShape(hero, self.b.machine)
        self.score, self.shift, self.weight = hero.calls
        self.element = self.score.root.operands[0].array.element
        self.hides = hiding.may_hide(self.score, shape)
        # This word holds the number of the matrix that the thread packed last, counting from 1, or 0 for none.
        self.packed = scratch.take_persistent_word() if context.task_range else self.b.stack(8)
        key_depth, value_depth = shape.depths
        self.keys = Panels(context, shape.key_tile, key_depth, shape.keys)
        self.values = Panels(context, shape.tile(value_depth), shape.keys, value_depth)
        self.largest_key, self.largest_value = scratch.take(F32.size), scratch.take(F32.size)
        self.queries, self.scores, self.results = (
            Rows(context, shape.block_rows, columns)
            for columns in (key_depth, shape.spans * shape.span, self.values.padded_columns)
        )
        self.query_table, self.score_table = self.queries.addresses(), self.scores.addresses()
        self.peaks, self.totals = (scratch.take(shape.block_rows * F32.size) for _ in range(2))

    def emit(self) -> int:
        b, shape = self.b, self.shape
        if not self.context.task_range:
            b.store(self.packed, b.constant(I64, 0))
        with counted_loop(b, shape.batches * shape.blocks, *self.context.task_range or ()) as task:
            block = Block(self.context, shape, *delinearize(task, (shape.batches, shape.blocks)))
            matrix = block.scalar.value(block.batch + 1)
            with b.when(b.load(self.packed, I64).ne(matrix)):
                b.store(self.packed, matrix)
                largest_key = block.pack_keys(self.operands[1], self.keys, as_columns=True)
                largest_value = block.pack_keys(self.operands[2], self.values, as_columns=False)
                if self.hides:
                    b.store(self.largest_key, largest_key)
                    b.store(self.largest_value, largest_value)
            self._compute(block)
        return shape.batches * shape.blocks

    def _compute(self, block: Block) -> None:
        b, largest_query, spans = self.b, block.pack_queries(self.operands[0], self.queries), None
        if self.hides:
            spans = hiding.with_visible_keys(
                block,
                self.score,
                hiding.product_bound(largest_query, b.load(self.largest_key, F32), self.keys.steps),
                [b.load(self.largest_value, F32)],
                lambda spans: self._reduce(block, spans),
                lambda spans: self._is_exact(block, spans),
            )
        else:
            self._reduce(block, None)
        with block.each_row() as row:
            self._weigh(block, row, spans)
        results, peaks, totals = self.context.kernel.outputs
        block.multiply_into(results, self.score_table, self.values, self.results, spans)
        if self.context.kernel.hero.attributes.get("has_statistics", True):
            with block.each_row() as row:
                self.context.memory[peaks].write(block.scalar, block.index(row), self._peak(row))
                self.context.memory[totals].write(block.scalar, block.index(row), self._total(row))

    def _reduce(self, block: Block, spans: SpanRange | None) -> None:
        """Find each row's exponentials, its peak and its total."""
        queries = block.as_left(self.query_table)
        multiply(queries, self.keys.right, self.scores.place, block.panels_of(spans), (0, self.keys.steps))
        with block.each_row() as row:
            self._score(block, row, spans)
        with block.each_row() as row:
            block.prefetch(row, [self.operands[0], self.context.kernel.outputs[0]], self.operands[1:3])
            self._exponentiate(block, row, spans)

    def _is_exact(self, block: Block, spans: SpanRange) -> Value:
        """Return whether the keys outside `spans` lie far below every row's peak, and would get no weight."""
        b, zero = self.b, self.b.constant(formats.register_type(self.element), 0)

        def is_weightless(lanes: Lanes, row: Index, key: Index) -> Value:
            return block.call(self.weight, [zero, self._peak(row), self._total(row)], lanes, row, key)[0].eq(0)

        reads_extras = bool(extras_used(self.weight, 3))
        result = b.variable(hiding.holds_outside(block, spans, is_weightless) if reads_extras else b.constant(BOOL, 1))
        with block.each_row() as row:
            for value in (self._peak(row), self._shift(row)):
                result.set(result.get() & (self._widened(value) >= hiding.LOWEST_PEAK))
            if not reads_extras:
                result.set(result.get() & is_weightless(block.scalar, row, ZERO))
        return result.get()

    def _score(self, block: Block, row: Index, spans: SpanRange | None) -> None:
        peak = Peak(self.b, self.shape.lanes)

        def step(lanes: Lanes, key: Index) -> None:
            (score,) = block.call(self.score, [self.scores.load(lanes, row, key)], lanes, row, key)
            self.scores.store(lanes, row, key, as_word(score))
            peak.add(self._widened(score), lanes.mask)

        block.along_keys(spans, step)
        self.b.store(self._slot(self.peaks, row), peak.result())

    def _exponentiate(self, block: Block, row: Index, spans: SpanRange | None) -> None:
        total, shift = Sum(self.b, self.shape.lanes, self.shape.spans), self._shift(row)
        function = computation(lambda x, y: [elementwise("exponential", x - y)], [self.element] * 2)

        def step(lanes: Lanes, key: Index) -> None:
            score = from_word(self.scores.load(lanes, row, key), self.element)
            (exponential,) = self.context.nested.call(function, [score, shift])
            self.scores.store(lanes, row, key, as_word(exponential))
            total.add(self._widened(exponential), lanes.mask)

        block.along_keys(spans, step)
        self.b.store(self._slot(self.totals, row), total.result())

    def _weigh(self, block: Block, row: Index, spans: SpanRange | None) -> None:
        statistics = self._peak(row), self._total(row)

        def step(lanes: Lanes, key: Index) -> None:
            given = [from_word(self.scores.load(lanes, row, key), self.element), *statistics]
            self.scores.store(lanes, row, key, block.call(self.weight, given, lanes, row, key)[0])

        block.along_keys(spans, step)

    def _slot(self, array: Value, row: Index) -> Value:
        return self.b.offset(array, Lanes(self.b).value(row), F32)

    def _peak(self, row: Index) -> Value:
        return formats.convert(self.b.load(self._slot(self.peaks, row), F32), shapes.F32, self.element)

    def _total(self, row: Index) -> Value:
        return self.b.load(self._slot(self.totals, row), F32)

    def _shift(self, row: Index) -> Value:
        return self.context.nested.call(self.shift, [self._peak(row)])[0]

    def _widened(self, value: Value) -> Value:
        return formats.convert(value, self.element, shapes.F32)
