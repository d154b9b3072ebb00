"""The loops around the micro-kernel: the tasks, the slabs of the right operand, and the fused epilogue.

    for each strip, which is a few consecutive tasks that share a block of columns:
        for each slab of the depth:
            pack the slab, unless this thread still has it
            for each register tile of the strip's rows:
                for each panel of the block: microkernel(...), which adds to the tile's sums in scratch
                after the last slab, apply the epilogue to the tile's sums, and store the results

Rows vary fastest among the tasks, so the consecutive tasks that a thread claims reuse one packed block. Strips depend
on how tasks are claimed, but slabs do not, and they alone decide the order of a sum.

The epilogue is the elementwise work that was fused onto the product. It alone deals with the result's ragged edges, so
the micro-kernel needs no masks. With no such work and no such edges, the micro-kernel stores the result itself.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from emitters.cpu.context import CpuContext
from emitters.cpu.matmul.blocking import choose_blocking
from emitters.cpu.matmul.microkernel import Arithmetic, Prefetches, call_microkernel
from emitters.cpu.matmul.panels import Block, PackedPanels, Panels, Slab
from emitters.cpu.matmul.product import Column, Depth, MatrixProduct
from emitters.cpu.vectorize import part_bounds
from emitters.indexing.algebra import ZERO, Index, delinearize
from emitters.indexing.sizes import CACHE_LINE, ceil_div
from emitters.kernel.ir.builder import Operand, Value
from emitters.kernel.ir.types import I64, POINTER
from emitters.kernel.lanes import Lanes, index_below
from emitters.kernel.loops import counted_loop
from emitters.kernel.stage import StageBody

_MIN_PREFETCHED_BYTES = 1 << 16
"""A smaller array is likely to be in cache already, so it is not prefetched."""
_MAX_PREFETCHED_COLUMNS = 128
"""The hardware prefetches the rows of a wider block by itself."""


def emit_matmul(context: CpuContext) -> int:
    """Emit a `matmul` with its epilogue, and return the number of tasks."""
    return _MatmulSchedule(context).emit()


class _MatmulSchedule:
    def __init__(self, context: CpuContext) -> None:
        self.context, self.b, self.scalar = context, context.builder, Lanes(context.builder)
        product = self.product = MatrixProduct(context.kernel.hero, context.memory, self.b.machine)
        blocking = self.blocking = choose_blocking(self.b.machine, product, self.b.unit.allow_contraction)
        self.arithmetic: Arithmetic = "fused" if self.b.unit.allow_contraction else "separate"
        if product.is_paired:
            self.arithmetic = "paired"
        tile, scratch = blocking.tile, context.scratch
        self.tile, self.type = tile, product.type
        # This word holds the number of the block that the thread packed last, counting from 1, or 0 for none.
        self.packed_block = scratch.take_persistent_word() if context.task_range else self.b.stack(8)
        self.panels = (PackedPanels if blocking.is_packed else Panels)(context, product, blocking)
        self.row_tiles = ceil_div(product.m, tile.rows)
        strip_tiles = min(self.row_tiles, blocking.strip_tasks * blocking.task_tiles)
        self.rows = scratch.take(8 * (strip_tiles + 1) * tile.rows)
        self.run_offsets = scratch.take(16 * blocking.segments)
        # The sums of a whole strip wait for the next slab. With one slab, each tile reuses the same place.
        self.tile_size = tile.rows * blocking.columns
        waiting_tiles = strip_tiles if self.panels.slabs > 1 else 1
        self.sums = scratch.take((waiting_tiles * self.tile_size + product.lanes) * self.type.size)
        is_whole = product.width % tile.vector_columns == 0 and product.n % tile.columns == 0
        self.has_epilogue = len(context.kernel.stages[0].members) > 1 or not is_whole

    def emit(self) -> int:
        b, panels, value = self.b, self.panels, self.scalar.value
        row_tasks = ceil_div(self.row_tiles, self.blocking.task_tiles)
        if not self.context.task_range:
            b.store(self.packed_block, b.constant(I64, 0))
        if panels.slabs == 1:
            self._write_run_offsets(panels.slab(ZERO))
        with self._strips(self.product.batches * panels.blocks, row_tasks) as (number, tiles):
            block = Block(*delinearize(number, (self.product.batches, panels.blocks)))
            self._write_rows(block, tiles)
            panels.write_addresses(block)
            must_pack = b.constant(I64, 1).ne(0)
            if self.blocking.keeps_block:
                must_pack = b.load(self.packed_block, I64).ne(value(number + 1))
                b.store(self.packed_block, value(number + 1))
            with counted_loop(b, panels.slabs) as slab_number:
                slab = panels.slab(slab_number)
                if panels.slabs > 1:
                    self._write_run_offsets(slab)
                with b.when(must_pack):
                    panels.pack(block, slab)
                with b.loop(*tiles) as tile:
                    self._compute_tile(block, slab, tile, tiles)
        return self.product.batches * panels.blocks * row_tasks

    @contextmanager
    def _strips(self, blocks: int, row_tasks: int) -> Iterator[tuple[Index, tuple[Value, Value]]]:
        """Emit the loop over the tasks, and yield each strip's block and its range of register tiles."""
        b, blocking, task_range = self.b, self.blocking, self.context.task_range
        if row_tasks == 1 or (not task_range and row_tasks <= blocking.strip_tasks):
            with counted_loop(b, blocks, *task_range or ()) as block:
                yield block, (b.constant(I64, 0), b.constant(I64, self.row_tiles))
            return
        begin, end = task_range or (b.constant(I64, 0), b.constant(I64, blocks * row_tasks))
        next_task = b.variable(begin)
        with b.forever():
            task = next_task.get()
            block, row_task = delinearize(index_below(blocks * row_tasks, task), (blocks, row_tasks))
            first = self.scalar.value(row_task)
            count = b.minimum(b.minimum(end - task, row_tasks - first), blocking.strip_tasks)
            yield block, (first * blocking.task_tiles, b.minimum((first + count) * blocking.task_tiles, self.row_tiles))
            next_task.set(task + count)
            b.leave_if(task + count >= end)

    @property
    def _prefetches(self) -> Prefetches:
        if self.tile.is_inner or self.row_tiles <= 2 or self.blocking.run_length < 2 * self.product.lanes:
            return "nothing"
        left, _ = self.product.locate_left(ZERO, ZERO, Depth())
        if left.shape.nbytes < _MIN_PREFETCHED_BYTES and not self.panels.has_next_slab:
            return "nothing"
        return "steps" if abs(self.product.left_stride) * self.type.size >= CACHE_LINE else "rows"

    def _write_rows(self, block: Block, tiles: tuple[Value, Value]) -> None:
        """Fill the array of the addresses of the strip's rows, and of the next tile's if those are prefetched."""
        b, product, height = self.b, self.product, self.tile.rows
        first, end = tiles[0] * height, (tiles[1] + (self._prefetches == "rows")) * height
        overlap = self.blocking.overlap
        with b.loop(first, b.minimum(end, product.m + overlap)) as slot:
            row = b.select(slot < (self.row_tiles - 1) * height, slot, slot - overlap) if overlap else slot
            memory, position = product.locate_left(block.batch, index_below(product.m, row), Depth())
            b.store(b.offset(self.rows, slot - first, POINTER), memory.address(self.scalar, position))

    def _first_row(self, tile: Value) -> Value:
        """Return the row at which a register tile starts."""
        first = tile * self.tile.rows
        return self.b.minimum(first, self.product.m - self.tile.rows) if self.blocking.overlap else first

    def _write_run_offsets(self, slab: Slab) -> None:
        """Fill the micro-kernel's array of the offsets at which the slab's runs start."""
        b, product = self.b, self.product
        with b.loop(*slab.segments) as segment:
            _, run_start = product.locate_left(ZERO, ZERO, self.panels.depth(slab, segment))
            _, row_start = product.locate_left(ZERO, ZERO, Depth())
            pair = b.offset(self.run_offsets, (segment - slab.segments[0]) * 2, I64)
            b.store(pair, self.scalar.value(run_start - row_start) * self.type.size)
            b.store(b.offset(pair, 1, I64), self.panels.run_offset(slab, segment) * self.type.size)

    def _compute_tile(self, block: Block, slab: Slab, tile: Value, tiles: tuple[Value, Value]) -> None:
        """Multiply one register tile's rows by the slab, and finish them if it is the last."""
        b, rows = self.b, part_bounds(tile, self.tile.rows, self.product.m)
        sums = b.offset(self.sums, (tile - tiles[0]) * self.tile_size if self.panels.slabs > 1 else 0, self.type)
        is_last = self.scalar.value(slab.number).eq(self.panels.slabs - 1)
        if self.has_epilogue:
            with b.when(is_last):
                self._prefetch_for_epilogue(block, rows)
        self._multiply(block, slab, tile, tiles, sums, is_last)
        if self.has_epilogue:
            with b.when(is_last):
                self._epilogue(block, rows, self._first_row(tile), sums)

    def _multiply(
        self, block: Block, slab: Slab, tile: Value, tiles: tuple[Value, Value], sums: Value, is_last: Value
    ) -> None:
        """Call the micro-kernel for one register tile's rows and each panel of the block."""
        b, product, blocking, panels, size = self.b, self.product, self.blocking, self.panels, self.type.size
        height, sums_stride = self.tile.rows, b.constant(I64, blocking.columns * size)
        out, out_stride = sums, sums_stride
        if not self.has_epilogue:
            corner = self._result_position(block, index_below(product.m, self._first_row(tile)))
            out = self.context.memory[self.context.kernel.hero].address(self.scalar, corner)
            out_stride = b.constant(I64, product.n * size)
            if panels.slabs > 1:
                out, out_stride = b.select(is_last, out, sums), b.select(is_last, out_stride, sums_stride)
        all_panels = ceil_div(panels.vectors, self.tile.vectors)
        first, end = part_bounds(self.scalar.value(block.number), blocking.panels, all_panels)
        with b.loop(0, end - first if all_panels % blocking.panels else blocking.panels) as panel:
            arguments: dict[str, Operand] = {
                "rows": b.offset(self.rows, (tile - tiles[0]) * height, POINTER),
                "columns": b.offset(panels.addresses, panel * self.tile.vectors, POINTER),
                "run_offsets": self.run_offsets,
                "segments": slab.segments[1] - slab.segments[0],
                "run_length": slab.steps[1] - slab.steps[0],
                "left_stride": product.left_stride * size,
                "right_stride": panels.stride * size,
                "out": b.offset(out, panel * self.tile.columns, self.type),
                "out_stride": out_stride,
                "earlier": b.offset(sums, panel * self.tile.columns, self.type),
                "earlier_stride": b.select(self.scalar.value(slab.number) > 0, sums_stride, 0)
                if panels.slabs > 1
                else 0,
                **self._next_slab_prefetch(block, slab, tile - tiles[0], tiles[1] - tiles[0], panel),
            }
            if (product.m + blocking.overlap) % height == 0:
                call_microkernel(b, self.tile, self.arithmetic, self._prefetches, arguments)
                return
            with b.when(tile < product.m // height):
                call_microkernel(b, self.tile, self.arithmetic, self._prefetches, arguments)
            with b.otherwise():
                call_microkernel(b, self.tile._replace(rows=product.m % height), self.arithmetic, "nothing", arguments)

    def _next_slab_prefetch(
        self, block: Block, slab: Slab, tile: Value, tiles: Value, panel: Value
    ) -> dict[str, Operand]:
        """Return the micro-kernel's arguments for prefetching, when it is called for `tile` of a strip of `tiles`.

        The slab that is packed next is often in DRAM. Each register tile prefetches a share of it while it multiplies,
        which spreads the requests out so that memory keeps up.
        """
        b, line, pieces = self.b, CACHE_LINE // self.type.size, self.blocking.segments * self.blocking.run_length
        period = b.minimum(b.maximum(tiles, 4), line)
        piece = tile * pieces / b.maximum(tiles, period)
        if self._prefetches == "nothing" or not isinstance(self.panels, PackedPanels) or not self.panels.has_next_slab:
            return {"prefetch_start": self.sums, "prefetch_stride": 0, "prefetch_period": line}
        start, stride = self.panels.next_slab(block, slab, panel, piece)
        return {"prefetch_start": start, "prefetch_stride": stride, "prefetch_period": period}

    def _result_position(self, block: Block, row: Index) -> Index:
        """Return the position in the result at which a row of the block starts, if no line has a ragged end."""
        return (block.batch * self.product.m + row) * self.product.n + block.number * self.blocking.columns

    def _prefetch_for_epilogue(self, block: Block, rows: tuple[Value, Value]) -> None:
        """Prefetch some rows of the arrays that the epilogue will read and write.

        The epilogue walks a narrow strip of each array, a pattern that the hardware does not prefetch.
        """
        kernel, columns = self.context.kernel, self.blocking.columns
        is_narrow = columns <= _MAX_PREFETCHED_COLUMNS and self.panels.blocks > 1 and self.product.lines == 1
        if kernel.hero.array.nbytes < _MIN_PREFETCHED_BYTES or not is_narrow or self.row_tiles <= 2:
            return
        with counted_loop(self.b, self.product.m, *rows) as row:
            for value in [*kernel.outputs, *(value for value, stage in kernel.pointwise.items() if stage)]:
                start = self.context.memory[value].address(self.scalar, self._result_position(block, row))
                for line in range(0, columns * value.array.element.size, CACHE_LINE):
                    self.b.prefetch(self.b.offset(start, line), locality=2)

    def _epilogue(self, block: Block, rows: tuple[Value, Value], first_row: Value, sums: Value) -> None:
        """Run the kernel's stage over some rows of the block. The `sums` of its tile start at `first_row`."""
        b, context, product = self.b, self.context, self.product
        stage = StageBody(context, context.kernel.stages[0])
        with b.loop(*rows) as row:
            start = b.offset(sums, (row - first_row) * self.blocking.columns, self.type)

            def vector(lanes: Lanes, column: Column, place: Index) -> None:
                emitter, address = context.emitter(lanes), b.offset(start, lanes.value(place), self.type)
                emitter.held[context.kernel.hero] = b.load(address, self.type, lanes.count)
                stage.point(emitter, product.result_index(block.batch, index_below(product.m, row), column))

            self.panels.column_loop(block, vector)
