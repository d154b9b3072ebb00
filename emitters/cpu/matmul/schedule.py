"""The loops around the micro-kernel: the tasks, the packing of the right operand, and the fused epilogue.

    for each task (batch, block of columns, block of rows):
        for each block of the depth:
            pack this block of the right operand, unless this thread packed it last
            for each register tile of the task's rows, for each panel of the block:
                microkernel(...), which leaves its sums in scratch
        for each of the task's rows, for each vector of its columns:
            apply the epilogue to the sums, and store the results

Blocks of rows vary fastest among the tasks, so the consecutive tasks that a thread claims reuse one packed block. The
epilogue is the elementwise work that was fused onto the product. Because the micro-kernel writes only whole tiles, and
only to scratch, it needs no masks; the epilogue alone deals with the result's ragged edges.
"""

import math
from typing import NamedTuple

from emitters.cpu.context import CpuContext
from emitters.cpu.matmul.blocking import choose_blocking
from emitters.cpu.matmul.microkernel import microkernel, uncontracted_microkernel
from emitters.cpu.matmul.product import MatrixProduct
from emitters.cpu.vectorize import part_bounds, tile_loop
from emitters.indexing.algebra import ZERO, Index, delinearize, variables_for
from emitters.indexing.footprint import Footprint
from emitters.indexing.sizes import CACHE_LINE, ceil_div
from emitters.kernel.ir.builder import Operand, Value
from emitters.kernel.ir.types import I64, POINTER
from emitters.kernel.lanes import Lanes, index_below
from emitters.kernel.loops import counted_loop, vector_loop
from emitters.kernel.stage import StageBody

_MIN_PREFETCHED_BYTES = 1 << 18
"""A smaller result is likely to be in cache already, so the epilogue's arrays are not prefetched."""
_PACK_PREFETCH_ROWS = 16
"""Packing prefetches this many rows ahead, because rows can lie pages apart, where the hardware does not prefetch."""


class _RightBlock(NamedTuple):
    """The block of the right operand that the generated loops have reached."""

    batch: Index
    column_block: Index
    segments: tuple[Value, Value]
    """The range [first, end) of the block's segments."""
    steps: tuple[Value, Value]
    """The range [first, end) of the steps that the block takes from each segment's run."""
    accumulates: Value
    """Whether an earlier block of the depth has left sums to add to."""


def emit_matmul(context: CpuContext) -> int:
    """Emit a `matmul` with its epilogue, and return the number of tasks."""
    return _MatmulSchedule(context).emit()


class _MatmulSchedule:
    def __init__(self, context: CpuContext) -> None:
        self.context, self.b, self.scalar = context, context.builder, Lanes(context.builder)
        product = self.product = MatrixProduct(context.kernel.hero, context.memory)
        blocking = self.blocking = choose_blocking(self.b.machine, product, self.b.unit.allow_contraction)
        self.tile, self.type, scratch = blocking.tile, product.type, context.scratch
        # This word holds the number of the block that the thread packed last, counting from 1, or 0 for none.
        self.packed_block = scratch.take_persistent_word() if context.task_range else self.b.stack(8)
        self.run_offsets = scratch.take(8 * blocking.segments)
        self.packed = scratch.take(blocking.is_packed * blocking.panels * blocking.panel_size * self.type.size)
        self.sums = scratch.take(blocking.task_tiles * self.tile.rows * blocking.columns * self.type.size)

    def emit(self) -> int:
        b, product, blocking, value = self.b, self.product, self.blocking, self.scalar.value
        row_tiles = ceil_div(product.m, self.tile.rows)
        task_rows = blocking.task_tiles * self.tile.rows
        row_blocks = ceil_div(product.m, task_rows)
        tasks = product.batches, ceil_div(product.n, blocking.columns), row_blocks
        depth_blocks = ceil_div(product.segments, blocking.segments), ceil_div(product.run_length, blocking.run_length)
        if not self.context.task_range:
            b.store(self.packed_block, b.constant(I64, 0))
        with counted_loop(b, math.prod(tasks), *self.context.task_range or ()) as task:
            batch, column_block, row_block = delinearize(task, tasks)
            first_tile, end_tile = part_bounds(value(row_block), blocking.task_tiles, row_tiles)
            with counted_loop(b, math.prod(depth_blocks)) as depth_block:
                segment_block, run_block = map(value, delinearize(depth_block, depth_blocks))
                segments = part_bounds(segment_block, blocking.segments, product.segments)
                steps = part_bounds(run_block, blocking.run_length, product.run_length)
                block = _RightBlock(batch, column_block, segments, steps, accumulates=value(depth_block) > 0)
                block_number = value(task // row_blocks * math.prod(depth_blocks) + depth_block + 1)
                with b.when(b.load(self.packed_block, I64).ne(block_number)):
                    b.store(self.packed_block, block_number)
                    self._write_run_offsets(block)
                    if blocking.is_packed:
                        self._pack(block)
                with b.loop(0, 1 if blocking.task_tiles == 1 else end_tile - first_tile) as tile:
                    out = b.offset(self.sums, tile * (self.tile.rows * blocking.columns), self.type)
                    self._multiply(block, first_tile + tile, out)
            self._epilogue(batch, column_block, part_bounds(value(row_block), task_rows, product.m))
        return math.prod(tasks)

    def _write_run_offsets(self, block: _RightBlock) -> None:
        """Fill the micro-kernel's array of the byte offsets at which the block's runs start in a left row."""
        b, product = self.b, self.product
        with b.loop(*block.segments) as segment:
            at = index_below(product.segments, segment), index_below(product.run_length, block.steps[0])
            _, run_start = product.locate_left(ZERO, ZERO, *at)
            _, row_start = product.locate_left(ZERO, ZERO)
            distance = (run_start - row_start) * self.type.size
            b.store(b.offset(self.run_offsets, segment - block.segments[0], I64), self.scalar.value(distance))

    def _pack(self, block: _RightBlock) -> None:
        """Compute a block of the right operand into scratch, laid out as [panel][step of k][column of the panel]."""
        b, product, blocking, tile = self.b, self.product, self.blocking, self.tile
        (first_segment, _), (first_step, end_step) = block.segments, block.steps
        vectors = self._block_vectors(block.column_block)
        if product.n % tile.columns:
            # The last panel has columns past the end of the matrix. Their sums are discarded, but they are zeroed
            # because stale bytes there could be subnormal numbers, which are slow to multiply.
            is_last = self.scalar.value(block.column_block).eq(product.n // blocking.columns)
            with b.when(is_last), b.loop(0, blocking.panels * blocking.panel_size, tile.lanes) as at:
                b.store(b.offset(self.packed, at, self.type), b.constant(self.type, 0, tile.lanes))

        with b.loop(*block.segments) as segment:
            first_row = (segment - first_segment) * (end_step - first_step) - first_step
            rows = b.offset(self.packed, first_row * tile.columns, self.type)

            def store(lanes: Lanes, step: Index, column: Index) -> None:
                row = block.batch, index_below(product.segments, segment), step
                index = product.right_index(*row, column)
                place = column - lanes.index - block.column_block * blocking.columns
                if blocking.panels > 1:
                    place = place // tile.columns * blocking.panel_size + place % tile.columns
                place += step * tile.columns
                if distance := product.right_row_stride():
                    # The first lane is located by itself. Lanes that are off may lie past the end of the row, where
                    # a view wraps around, so the position of all the lanes need not be linear in the lane.
                    memory, position = product.locate(product.rhs, product.right_index(*row, column - lanes.index))
                    b.prefetch(memory.address(lanes, position + _PACK_PREFETCH_ROWS * distance), locality=2)
                element = b.splat(self.context.emitter(lanes).value(product.rhs, index), lanes.count)
                b.store(b.offset(rows, lanes.value(place), self.type), element, lanes.mask)

            def store_transposed(lanes: Lanes, column: Index) -> None:
                """Pack a vector of columns a square at a time, so that loads run along k and are transposed."""
                with b.loop(first_step, end_step, tile.lanes) as first:
                    count = b.minimum(end_step - first, tile.lanes)
                    start = index_below(product.run_length, first)
                    tile_loop(lanes, count, lambda inside, at: store(inside, start + at, column))

            if self._is_right_transposed():
                vector_loop(b, product.n, tile.lanes, store_transposed, vectors)
            else:
                with counted_loop(b, product.run_length, first_step, end_step) as step:
                    vector_loop(b, product.n, tile.lanes, lambda lanes, column: store(lanes, step, column), vectors)

    def _is_right_transposed(self) -> bool:
        """Return whether the right operand reads an array that is contiguous along k and not along the columns."""
        product = self.product
        *_, step, column = at = variables_for((product.batches, product.segments, product.run_length, product.n))
        loads = Footprint.of([(product.rhs, product.right_index(*at))], self.context.memory).loads
        return any(load.stride(step.as_atom()) == 1 and load.stride(column.as_atom()) not in (0, 1) for load in loads)

    def _multiply(self, block: _RightBlock, row_tile: Value, out: Value) -> None:
        """Call the micro-kernel for one register tile's rows and each panel of the block, with the sums at `out`."""
        b, product, blocking, tile, size = self.b, self.product, self.blocking, self.tile, self.type.size
        rows = b.stack(8 * tile.rows)
        with b.loop(0, tile.rows) as offset:
            # Rows past the end of the matrix reread its last row, so the tile needs no mask.
            row = b.minimum(row_tile * tile.rows + offset, product.m - 1)
            memory, position = product.locate_left(block.batch, index_below(product.m, row))
            b.store(b.offset(rows, offset, POINTER), memory.address(self.scalar, position))
            self._prefetch_for_epilogue(block, index_below(product.m, row))

        all_panels = ceil_div(product.n, tile.columns)
        first, end = part_bounds(self.scalar.value(block.column_block), blocking.panels, all_panels)
        with b.loop(0, 1 if blocking.panels == 1 else end - first) as panel:
            right = b.offset(self.packed, panel * blocking.panel_size, self.type)
            right_stride = tile.columns
            if not blocking.is_packed:
                right = self._right_address(block, index_below(product.n // tile.columns, first + panel) * tile.columns)
                right_stride = product.right_row_stride() or 0
            segments, run_length = (stop - start for start, stop in (block.segments, block.steps))
            sums = b.offset(out, panel * tile.columns, self.type)
            arguments: list[Operand] = [rows, self.run_offsets, segments, run_length, product.left_stride * size]
            arguments += [right, right_stride * size, sums, blocking.columns * size, block.accumulates]
            # With no next block to prefetch, the micro-kernel prefetches its own panel, once in each run.
            arguments += self._next_block_prefetch(block, row_tile, panel) or (right, 0, blocking.run_length)
            emit = microkernel if b.unit.allow_contraction else uncontracted_microkernel
            is_strided = abs(product.left_stride) * size >= CACHE_LINE
            routine = b.unit.routine(emit, *tile, is_strided)
            b.call(routine, *(b.as_value(argument, I64) for argument in arguments))

    def _prefetch_for_epilogue(self, block: _RightBlock, row: Index) -> None:
        """Prefetch one row of the arrays that the epilogue will read and write.

        The epilogue walks a narrow strip of each array, a pattern that the hardware does not prefetch.
        """
        kernel, product, columns = self.context.kernel, self.product, self.blocking.columns
        if kernel.hero.array.nbytes < _MIN_PREFETCHED_BYTES or product.n <= columns:
            return
        position = (block.batch * product.m + row) * product.n + block.column_block * columns
        pointwise_inputs = [value for value, stage in kernel.pointwise.items() if stage]
        for value in [*kernel.outputs, *pointwise_inputs]:
            start = self.context.memory[value].address(self.scalar, position)
            for line in range(0, columns * value.array.element.size, CACHE_LINE):
                self.b.prefetch(self.b.offset(start, line), locality=2)

    def _right_address(self, block: _RightBlock, column: Index) -> Value:
        """Return the address of the block's first row at `column`, in the right operand as it lies in memory."""
        product = self.product
        segment = index_below(product.segments, block.segments[0])
        step = index_below(product.run_length, block.steps[0])
        memory, position = product.locate(product.rhs, product.right_index(block.batch, segment, step, column))
        return memory.address(self.scalar, position)

    def _next_block_prefetch(
        self, block: _RightBlock, row_tile: Value, panel: Value
    ) -> tuple[Value, Operand, Operand] | None:
        """Return the micro-kernel's prefetch start, stride and period, or None if it should not prefetch.

        The block that is packed next is often in DRAM. Each register tile prefetches an equal share of it while it
        multiplies, which spreads the requests out so that memory keeps up. This is done only where one block covers the
        depth and the right operand is a plain or a transposed matrix in memory.
        """
        b, product, blocking, tile = self.b, self.product, self.blocking, self.tile
        strides = product.right_strides()
        if not blocking.is_packed or blocking.task_tiles > 1 or product.n <= blocking.columns or product.segments > 1:
            return None
        if strides is None:
            return None
        row_stride, column_stride = strides
        is_transposed = (row_stride, column_stride) == (1, product.run_length)
        if column_stride != 1 and not is_transposed:
            return None
        # A transposed block is one contiguous stretch of memory, so it is walked a tile's width at a time.
        distance = row_stride if column_stride == 1 else tile.columns
        row_tiles = ceil_div(product.m, tile.rows)
        first = self._right_address(block, block.column_block * blocking.columns)
        next_panel = (panel * tile.columns + blocking.columns) * column_stride
        start = next_panel + row_tile * (ceil_div(product.run_length, row_tiles) * distance)
        return b.offset(first, start, self.type), distance * self.type.size, row_tiles

    def _block_vectors(self, column_block: Index) -> tuple[Value, Value] | None:
        """Return the range of a row's vectors that a block of columns covers, or None if it covers them all."""
        lanes, columns, n = self.tile.lanes, self.blocking.columns, self.product.n
        if n <= columns:
            return None
        return part_bounds(self.scalar.value(column_block), columns // lanes, ceil_div(n, lanes))

    def _epilogue(self, batch: Index, column_block: Index, rows: tuple[Value, Value]) -> None:
        """Run the kernel's stage over the task's rows and columns, with the sums in scratch as the `matmul`'s value."""
        b, context, product, columns = self.b, self.context, self.product, self.blocking.columns
        stage = StageBody(context, context.kernel.stages[0])
        with b.loop(*rows) as row:
            # `start` is moved back by the block's first column, so that the result's own column can index it.
            start = b.offset(self.sums, (row - rows[0] - self.scalar.value(column_block)) * columns, self.type)

            def vector(lanes: Lanes, column: Index) -> None:
                emitter, address = context.emitter(lanes), b.offset(start, lanes.start(column), self.type)
                emitter.held[context.kernel.hero] = b.load(address, self.type, lanes.count)
                stage.point(emitter, product.result_index(batch, index_below(product.m, row), column))

            vector_loop(b, product.n, self.tile.lanes, vector, self._block_vectors(column_block))
