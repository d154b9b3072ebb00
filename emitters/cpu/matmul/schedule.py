"""The loops around the micro-kernel: tasks, packing, and the fused epilogue."""

import math
from typing import NamedTuple

from emitters.cpu.context import CpuContext
from emitters.cpu.matmul.blocking import choose_blocking
from emitters.cpu.matmul.microkernel import microkernel, uncontracted_microkernel
from emitters.cpu.matmul.product import Product
from emitters.cpu.vectorize import span, tile_loop
from emitters.indexing.algebra import ZERO, Index, delinearize, variables_for
from emitters.indexing.footprint import Footprint
from emitters.indexing.sizes import CACHE_LINE, ceil_div
from emitters.kernel.ir.builder import Operand, Value
from emitters.kernel.ir.types import I64, POINTER
from emitters.kernel.lanes import Lanes, index_below
from emitters.kernel.loops import counted_loop, vector_loop
from emitters.kernel.stage import StageBody

_SMALLEST_PREFETCHED = 1 << 18  # Bytes.
_ROWS_AHEAD = 16  # Rows lie pages apart, where the hardware does not prefetch.


class _Block(NamedTuple):
    """One block of the right operand, at run time."""

    batch: Index
    column_block: Index
    segments: tuple[Value, Value]
    steps: tuple[Value, Value]
    is_later: Value
    """Whether an earlier block of the depth has left sums to add to."""


def emit_matmul(context: CpuContext) -> int:
    return _Schedule(context).emit()


class _Schedule:
    def __init__(self, context: CpuContext) -> None:
        self.context, self.b, self.scalar = context, context.builder, Lanes(context.builder)
        product = self.product = Product(context.kernel.hero, context.memory)
        blocking = self.blocking = choose_blocking(self.b.machine, product, self.b.unit.allow_contraction)
        self.tile, self.type, scratch = blocking.tile, product.type, context.scratch
        # Which block this thread has packed, counting from 1.
        self.ready = scratch.take_persistent_word() if context.task_range else self.b.stack(8)
        self.offsets = scratch.take(8 * blocking.segments)
        self.packed = scratch.take(blocking.is_packed * blocking.panels * blocking.panel_size * self.type.size)
        self.sums = scratch.take(blocking.task_tiles * self.tile.rows * blocking.columns * self.type.size)

    def emit(self) -> int:
        b, product, blocking, value = self.b, self.product, self.blocking, self.scalar.value
        task_rows = blocking.task_tiles * self.tile.rows
        tasks = product.batches, ceil_div(product.n, blocking.columns), ceil_div(product.m, task_rows)
        depth = ceil_div(product.segments, blocking.segments), ceil_div(product.run, blocking.run)
        if not self.context.task_range:
            b.store(self.ready, b.constant(I64, 0))
        with counted_loop(b, math.prod(tasks), *self.context.task_range or ()) as task:
            batch, column_block, row_block = delinearize(task, tasks)
            first_tile, end_tile = span(value(row_block), blocking.task_tiles, ceil_div(product.m, self.tile.rows))
            with counted_loop(b, math.prod(depth)) as level:
                segment_block, run_block = map(value, delinearize(level, depth))
                segments = span(segment_block, blocking.segments, product.segments)
                steps = span(run_block, blocking.run, product.run)
                block = _Block(batch, column_block, segments, steps, is_later=value(level) > 0)
                number = value(task // tasks[2] * math.prod(depth) + level + 1)
                with b.when(b.load(self.ready, I64).ne(number)):
                    b.store(self.ready, number)
                    self._list_offsets(block)
                    if blocking.is_packed:
                        self._pack(block)
                with b.loop(0, 1 if blocking.task_tiles == 1 else end_tile - first_tile) as tile:
                    out = b.offset(self.sums, tile * (self.tile.rows * blocking.columns), self.type)
                    self._multiply(block, first_tile + tile, out)
            self._epilogue(batch, column_block, span(value(row_block), task_rows, product.m))
        return math.prod(tasks)

    def _list_offsets(self, block: _Block) -> None:
        """Where each of the block's runs starts in a row of the left operand."""
        b, product = self.b, self.product
        with b.loop(*block.segments) as segment:
            start = product.left(
                ZERO, ZERO, index_below(product.segments, segment), index_below(product.run, block.steps[0])
            )[1]
            distance = (start - product.left(ZERO, ZERO)[1]) * self.type.size
            b.store(b.offset(self.offsets, segment - block.segments[0], I64), self.scalar.value(distance))

    def _pack(self, block: _Block) -> None:
        b, product, blocking, tile = self.b, self.product, self.blocking, self.tile
        (first_segment, _), (first_step, end_step) = block.segments, block.steps
        vectors = self._vectors(block.column_block)
        if product.n % tile.columns:
            # Stale bytes could be subnormal numbers, which are slow to multiply.
            is_last = self.scalar.value(block.column_block).eq(product.n // blocking.columns)
            with b.when(is_last), b.loop(0, blocking.panels * blocking.panel_size, tile.lanes) as at:
                b.store(b.offset(self.packed, at, self.type), b.constant(self.type, 0, tile.lanes))

        with b.loop(*block.segments) as segment:
            first_row = (segment - first_segment) * (end_step - first_step) - first_step
            rows = b.offset(self.packed, first_row * tile.columns, self.type)

            def store(lanes: Lanes, step: Index, column: Index) -> None:
                index = product.right_index(block.batch, index_below(product.segments, segment), step, column)
                place = column - lanes.index - block.column_block * blocking.columns
                if blocking.panels > 1:
                    place = place // tile.columns * blocking.panel_size + place % tile.columns
                place += step * tile.columns
                if distance := product.right_step():
                    memory, position = product.stored(product.rhs, index)
                    b.prefetch(memory.address(lanes, position - lanes.index + _ROWS_AHEAD * distance), locality=2)
                element = b.splat(self.context.emitter(lanes).value(product.rhs, index), lanes.count)
                b.store(b.offset(rows, lanes.value(place), self.type), element, lanes.mask)

            def tiles(lanes: Lanes, column: Index) -> None:
                with b.loop(first_step, end_step, tile.lanes) as first:
                    count = b.minimum(end_step - first, tile.lanes)
                    tile_loop(
                        lanes, count, lambda inside, at: store(inside, index_below(product.run, first) + at, column)
                    )

            if self._is_transposed():
                vector_loop(b, product.n, tile.lanes, tiles, vectors)
            else:
                with counted_loop(b, product.run, first_step, end_step) as step:
                    vector_loop(b, product.n, tile.lanes, lambda lanes, column: store(lanes, step, column), vectors)

    def _is_transposed(self) -> bool:
        product = self.product
        *_, step, column = at = variables_for((product.batches, product.segments, product.run, product.n))
        loads = Footprint.of([(product.rhs, product.right_index(*at))], self.context.memory).loads
        return any(load.stride(step.as_atom()) == 1 and load.stride(column.as_atom()) not in (0, 1) for load in loads)

    def _multiply(self, block: _Block, row_tile: Value, out: Value) -> None:
        """One tile's rows times every panel of the block."""
        b, product, blocking, tile, size = self.b, self.product, self.blocking, self.tile, self.type.size
        rows = b.stack(8 * tile.rows)
        with b.loop(0, tile.rows) as offset:
            row = b.minimum(row_tile * tile.rows + offset, product.m - 1)  # Past the last, the last again.
            memory, position = product.left(block.batch, index_below(product.m, row))
            b.store(b.offset(rows, offset, POINTER), memory.address(self.scalar, position))
            self._prefetch_results(block, index_below(product.m, row))

        first, end = span(self.scalar.value(block.column_block), blocking.panels, ceil_div(product.n, tile.columns))
        with b.loop(0, 1 if blocking.panels == 1 else end - first) as panel:
            right, step = b.offset(self.packed, panel * blocking.panel_size, self.type), tile.columns
            if not blocking.is_packed:
                right = self._right_address(block, index_below(product.n // tile.columns, first + panel) * tile.columns)
                step = product.right_step() or 0
            segments, run = (stop - start for start, stop in (block.segments, block.steps))
            sums = b.offset(out, panel * tile.columns, self.type)
            arguments: list[Operand] = [rows, self.offsets, segments, run, product.left_step * size, right, step * size]
            arguments += [sums, blocking.columns * size, block.is_later]
            arguments += self._ahead(block, row_tile, panel) or (right, 0, blocking.run)
            emit = microkernel if b.unit.allow_contraction else uncontracted_microkernel
            routine = b.unit.routine(emit, *tile, abs(product.left_step) * size >= CACHE_LINE)
            b.call(routine, *(b.as_value(argument, I64) for argument in arguments))

    def _prefetch_results(self, block: _Block, row: Index) -> None:
        """The epilogue walks a narrow strip of its arrays, which the hardware does not see coming."""
        kernel, product, columns = self.context.kernel, self.product, self.blocking.columns
        if kernel.hero.array.nbytes < _SMALLEST_PREFETCHED or product.n <= columns:
            return
        position = (block.batch * product.m + row) * product.n + block.column_block * columns
        for value in [*kernel.outputs, *(value for value, stage in kernel.pointwise.items() if stage)]:
            start = self.context.memory[value].address(self.scalar, position)
            for line in range(0, columns * value.array.element.size, CACHE_LINE):
                self.b.prefetch(self.b.offset(start, line), locality=2)

    def _right_address(self, block: _Block, column: Index) -> Value:
        product = self.product
        segment, step = index_below(product.segments, block.segments[0]), index_below(product.run, block.steps[0])
        memory, position = product.stored(product.rhs, product.right_index(block.batch, segment, step, column))
        return memory.address(self.scalar, position)

    def _ahead(self, block: _Block, row_tile: Value, panel: Value) -> tuple[Value, Operand, Operand] | None:
        """A tile's part in prefetching the block that is packed next, which is often in DRAM: where it starts, how
        far it moves each time, and in how many steps. The tiles share it evenly, so that memory keeps up."""
        b, product, blocking, tile = self.b, self.product, self.blocking, self.tile
        strides = product.right_strides()
        if not blocking.is_packed or blocking.task_tiles > 1 or product.n <= blocking.columns or product.segments > 1:
            return None
        if strides is None or (strides[1] != 1 and strides != (1, product.run)):
            return None
        # A transposed block is one stretch of memory, which is walked as if it were rows.
        distance = strides[0] if strides[1] == 1 else tile.columns
        pace = ceil_div(product.m, tile.rows)
        first = self._right_address(block, block.column_block * blocking.columns)
        next_panel = (panel * tile.columns + blocking.columns) * strides[1]
        start = next_panel + row_tile * (ceil_div(product.run, pace) * distance)
        return b.offset(first, start, self.type), distance * self.type.size, pace

    def _vectors(self, column_block: Index) -> tuple[Value, Value] | None:
        """The vectors of a row that a block of columns covers, or None for all of them."""
        lanes, columns, n = self.tile.lanes, self.blocking.columns, self.product.n
        return span(self.scalar.value(column_block), columns // lanes, ceil_div(n, lanes)) if n > columns else None

    def _epilogue(self, batch: Index, column_block: Index, rows: tuple[Value, Value]) -> None:
        b, context, product, columns = self.b, self.context, self.product, self.blocking.columns
        stage = StageBody(context, context.kernel.stages[0])
        with b.loop(*rows) as row:
            start = b.offset(self.sums, (row - rows[0] - self.scalar.value(column_block)) * columns, self.type)

            def vector(lanes: Lanes, column: Index) -> None:
                emitter, address = context.emitter(lanes), b.offset(start, lanes.start(column), self.type)
                emitter.held[context.kernel.hero] = b.load(address, self.type, lanes.count)
                stage.point(emitter, product.result_index(batch, index_below(product.m, row), column))

            vector_loop(b, product.n, self.tile.lanes, vector, self._vectors(column_block))
