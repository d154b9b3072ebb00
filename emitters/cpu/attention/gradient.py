"""The schedule of `attention-gradient`.

    for each matrix of the batch, as a task:
        pack the operands that have a row for each key
        for each block of queries:
            pack its rows of the other operands, and find the keys that are hidden from all of them
            multiply the queries by the keys, and the slopes by the values
            for each row: compute the exponentials, and add up the terms
            for each row: compute the gradients of the scores, and the weights
            multiply to get the block's rows of the queries' gradient, and store them
            multiply to get the block's share of the other two gradients, and add it to their sums
        store those sums

One thread adds up all the blocks of a matrix, so the result does not depend on the number of threads. The sums are kept
transposed, with a column for each key, so that the micro-kernel reads a block's rows as they lie.
"""

import functools

from emitters.cpu.attention import hiding
from emitters.cpu.attention.block import Block, SpanRange, as_word, from_word
from emitters.cpu.attention.products import Left, Panels, Place, Rows, multiply, transpose
from emitters.cpu.attention.reductions import Sum
from emitters.cpu.attention.shape import AttentionShape
from emitters.cpu.context import CpuContext
from emitters.hlo.builder import computation, elementwise
from emitters.hlo.module import Instruction
from emitters.indexing.algebra import ZERO, Index
from emitters.indexing.sizes import ceil_div
from emitters.kernel.attention import extras_used
from emitters.kernel.elements import formats
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import F32
from emitters.kernel.lanes import Lanes, index_below
from emitters.kernel.loops import counted_loop, vector_loop


def emit_attention_gradient(context: CpuContext) -> int:
    """Emit an `attention-gradient`, and return the number of tasks."""
    return _Gradient(context).emit()


class _Gradient:
    def __init__(self, context: CpuContext) -> None:
        hero = context.kernel.hero
        self.context, self.b, self.operands = context, context.builder, hero.operands
        shape = self.shape = AttentionShape(hero, self.b.machine)
        self.exponent, self.term, self.gradient = hero.calls
        self.element = self.exponent.root.operands[0].array.element
        reads_first = any(callee.parameters[1] in extras_used(callee, 0) for callee in hero.calls[1:])
        # If the exponential is zero, the rest must then be decided by the bounds of the second product.
        is_decided = not reads_first and all(hiding.is_monotonic(callee, 2) for callee in hero.calls[1:])
        self.hides = is_decided and hiding.may_hide(self.exponent, shape)

        self.keys, self.values = (Panels(context, shape.key_tile, depth, shape.keys) for depth in shape.depths[:2])
        self.key_factor = Panels(context, shape.tile(shape.depths[2]), shape.keys, shape.depths[2])
        by_query = dict.fromkeys(hero.operands[number] for number in (0, 2, 5, 6))
        self.packed = {operand: Rows(context, shape.block_rows, operand.array.dims[-1]) for operand in by_query}
        self.row_tables = [self.packed[hero.operands[number]].addresses() for number in (0, 2)]
        self.column_tables = [self.packed[operand].addresses(of_columns=True) for operand in hero.operands[5:7]]

        length = shape.spans * shape.span
        self.first, self.second = Rows(context, shape.block_rows, length), Rows(context, shape.block_rows, length)
        """The two products. The weights replace the first, and the gradients of the scores replace the second."""
        self.exponentials = Rows(context, shape.block_rows, length) if reads_first else self.first
        self.second_table = self.second.addresses()
        self.totals = context.scratch.take(shape.block_rows * F32.size)
        self.of_queries = Rows(context, shape.block_rows, self.key_factor.padded_columns)
        self.sums = [Rows(context, ceil_div(depth, shape.lanes) * shape.lanes, length) for depth in shape.depths[3:]]

    def emit(self) -> int:
        b, shape = self.b, self.shape
        with counted_loop(b, shape.batches, *self.context.task_range or ()) as batch:
            matrix = Block(self.context, shape, batch, ZERO)
            largest = {
                number: matrix.pack_keys(self.operands[number], panels, as_columns=number != 4)
                for number, panels in ((1, self.keys), (3, self.values), (4, self.key_factor))
            }
            for sums in self.sums:
                with b.loop(0, sums.rows * sums.stride, shape.lanes) as at:
                    b.store(sums.address(0, at), b.constant(F32, 0, shape.lanes))
            with counted_loop(b, shape.blocks) as number:
                self._compute(Block(self.context, shape, batch, number), largest)
            for sums, result in zip(self.sums, self.context.kernel.outputs[1:]):
                self._store_transposed(sums, result, batch)
        return shape.batches

    def _compute(self, block: Block, largest_by_key: dict[int, Value]) -> None:
        """Emit one block. `largest_by_key` has the magnitudes of the packed operands, by their numbers."""
        operands, depths, spans = self.operands, self.shape.depths, None
        largest = {operand: block.pack_queries(operand, rows) for operand, rows in self.packed.items()}
        if self.hides:
            second_bound = hiding.product_bound(largest[operands[2]], largest_by_key[3], depths[1])
            spans = hiding.with_visible_keys(
                block,
                self.exponent,
                hiding.product_bound(largest[operands[0]], largest_by_key[1], depths[0]),
                [largest_by_key[4], largest[operands[5]], largest[operands[6]]],
                lambda spans: self._reduce(block, spans),
                lambda spans: self._is_exact(block, spans, second_bound),
            )
        else:
            self._reduce(block, None)
        with block.each_row() as row:
            self._differentiate(block, row, spans)
        block.multiply_into(self.context.kernel.outputs[0], self.second_table, self.key_factor, self.of_queries, spans)
        for operand, table, rows, sums in zip(operands[5:7], self.column_tables, (self.second, self.first), self.sums):
            depth = operand.array.dims[-1]
            left = Left(table, self.packed[operand].stride, depth, depth)
            right = rows.as_right(self.shape.key_tile)
            multiply(left, right, sums.place, block.panels_of(spans), (0, block.rows), adds=True)

    def _reduce(self, block: Block, spans: SpanRange | None) -> None:
        """Find the two products, and each row's exponentials and total."""
        for table, panels, rows in zip(self.row_tables, (self.keys, self.values), (self.first, self.second)):
            multiply(block.as_left(table), panels.right, rows.place, block.panels_of(spans), (0, panels.steps))
        function = computation(lambda x: [elementwise("exponential", x)], [self.element])
        with block.each_row() as row:
            by_query, by_key = [*self.packed, self.context.kernel.outputs[0]], self.operands[1:4:2]
            block.prefetch(row, by_query, by_key)
            total = Sum(self.b, self.shape.lanes, self.shape.spans)

            def step(lanes: Lanes, key: Index) -> None:
                first, second = self.first.load(lanes, row, key), self.second.load(lanes, row, key)
                (exponential,) = self.context.nested.call(function, block.call(self.exponent, [first], lanes, row, key))
                self.exponentials.store(lanes, row, key, as_word(exponential))
                total.add(block.call(self.term, [exponential, first, second], lanes, row, key)[0], lanes.mask)

            block.along_keys(spans, step)
            self.b.store(self._total_slot(row), total.result())

    def _is_exact(self, block: Block, spans: SpanRange, bound: Value) -> Value:
        """Return whether the keys outside `spans` would bring only zeros, for any second product within `bound`."""
        zero = self.b.constant(formats.register_type(self.element), 0)

        def is_zero(lanes: Lanes, row: Index, key: Index) -> Value:
            total, results = self.b.load(self._total_slot(row), F32), list[Value]()
            for second in (-bound, bound):
                results += block.call(self.term, [zero, bound, second], lanes, row, key)
                results += block.call(self.gradient, [zero, bound, second, total], lanes, row, key)
            return functools.reduce(Value.__and__, (result.eq(0) for result in results))

        return hiding.holds_outside(block, spans, is_zero)

    def _differentiate(self, block: Block, row: Index, spans: SpanRange | None) -> None:
        total = self.b.load(self._total_slot(row), F32)

        def step(lanes: Lanes, key: Index) -> None:
            exponential = from_word(self.exponentials.load(lanes, row, key), self.element)
            given = [exponential, self.first.load(lanes, row, key), self.second.load(lanes, row, key), total]
            for rows, value in zip((self.second, self.first), block.call(self.gradient, given, lanes, row, key)):
                rows.store(lanes, row, key, value)

        block.along_keys(spans, step)

    def _store_transposed(self, sums: Rows, result: Instruction, batch: Index) -> None:
        b, shape, staged = self.b, self.shape, Rows(self.context, self.shape.lanes, sums.rows)
        key_axis, leading = self.context.kernel.hero.attributes["key_axis"], shape.batch_index(batch)
        with b.loop(0, shape.keys, shape.lanes) as first:
            transpose(Place(sums.address(0, first), sums.stride), staged.place, sums.rows, shape.lanes)
            with counted_loop(b, shape.lanes, 0, b.minimum(shape.keys - first, shape.lanes)) as row:
                index = (*leading[:key_axis], index_below(shape.keys, first + Lanes(b).value(row)), *leading[key_axis:])

                def copy(lanes: Lanes, column: Index) -> None:
                    self.context.memory[result].write(lanes, (*index, column), staged.load(lanes, row, column))

                vector_loop(b, result.array.dims[-1], shape.lanes, copy)

    def _total_slot(self, row: Index) -> Value:
        return self.b.offset(self.totals, Lanes(self.b).value(row), F32)
