"""The loops around the micro-kernel: the tasks, the slabs of the right operand, and the fused epilogue.

    for each strip, which is a few consecutive tasks that share a band of rows and a block of columns:
        for each slab of the depth:
            pack the slab, unless this thread still has it
            for each register tile of the strip's rows:
                for each panel of the block: microkernel(...), which adds to the tile's sums in scratch
                after the last slab, apply the epilogue to the tile's sums, and store the results

Rows vary fastest among the tasks, so the consecutive tasks that a thread claims reuse one packed block. Strips depend
on how tasks are claimed, but slabs do not, and they alone decide the order of a sum.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from emitters.cpu.context import CpuContext
from emitters.cpu.matmul.blocking import choose_blocking
from emitters.cpu.matmul.computed_tile import emit_computed_tile
from emitters.cpu.matmul.epilogue import Epilogue
from emitters.cpu.matmul.margins import Margins
from emitters.cpu.matmul.microkernel import Arguments, Arithmetic, microkernel
from emitters.cpu.matmul.panels import Block, PackedPanels, Panels, Slab
from emitters.cpu.matmul.prefetching import Prefetcher
from emitters.cpu.matmul.product import Depth, MatrixProduct
from emitters.cpu.vectorize import part_bounds
from emitters.indexing.algebra import ZERO, Index, delinearize
from emitters.indexing.sizes import ceil_div
from emitters.kernel.ir.builder import Operand, Value
from emitters.kernel.ir.types import I64, POINTER
from emitters.kernel.lanes import Lanes, index_below
from emitters.kernel.loops import counted_loop


def emit_matmul(context: CpuContext) -> int:
    """Emit a `matmul` with its epilogue, and return the number of tasks."""
    return _MatmulSchedule(context).emit()


class _MatmulSchedule:
    def __init__(self, context: CpuContext) -> None:
        self.context, self.b, self.scalar = context, context.builder, Lanes(context.builder)
        product = self.product = MatrixProduct(context.kernel.hero, context.memory, self.b.machine)
        blocking = self.blocking = choose_blocking(self.b.machine, product, self.b.unit.allow_contraction)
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
        self.margins = Margins(self.panels)
        self.epilogue, self.prefetcher = Epilogue(self.panels, self.margins), Prefetcher(self.panels)
        self.arithmetic: Arithmetic = product.words or ("fused" if self.b.unit.allow_contraction else "separate")

    def emit(self) -> int:
        b, panels, value = self.b, self.panels, self.scalar.value
        bands = ceil_div(self.row_tiles, self.blocking.band_tiles)
        task_dims = (
            bands,
            self.product.batches * panels.blocks,
            ceil_div(self.blocking.band_tiles, self.blocking.task_tiles),
        )
        if not self.context.task_range:
            b.store(self.packed_block, b.constant(I64, 0))
        has_tables = not self.blocking.is_computed
        if has_tables and panels.slabs == 1:
            self._write_run_offsets(panels.slab(ZERO))
        with self._strips(*task_dims) as (number, tiles):
            block = Block(*delinearize(number, (self.product.batches, panels.blocks)))
            if has_tables:
                self._write_rows(block, tiles)
                panels.write_addresses(block)
            must_pack = None
            if self.blocking.keeps_block:
                must_pack = b.load(self.packed_block, I64).ne(value(number + 1))
                b.store(self.packed_block, value(number + 1))
            with counted_loop(b, panels.slabs) as slab_number:
                slab = panels.slab(slab_number)
                if has_tables and panels.slabs > 1:
                    self._write_run_offsets(slab)
                with nullcontext() if must_pack is None else b.when(must_pack):
                    panels.pack(block, slab)
                with b.loop(*tiles) as tile:
                    self._compute_tile(block, slab, tile, tiles)
        return math.prod(task_dims)

    @contextmanager
    def _strips(self, bands: int, blocks: int, row_tasks: int) -> Iterator[tuple[Index, tuple[Value, Value]]]:
        """Emit the loop over the tasks, and yield each strip's block and its range of register tiles."""
        b, blocking, task_range = self.b, self.blocking, self.context.task_range
        if bands == 1 and (row_tasks == 1 or (not task_range and row_tasks <= blocking.strip_tasks)):
            with counted_loop(b, blocks, *task_range or ()) as block:
                yield block, (b.constant(I64, 0), b.constant(I64, self.row_tiles))
            return
        tasks = bands * blocks * row_tasks
        begin, end = task_range or (b.constant(I64, 0), b.constant(I64, tasks))
        next_task = b.variable(begin)
        with b.forever():
            task = next_task.get()
            band, block, row_task = delinearize(index_below(tasks, task), (bands, blocks, row_tasks))
            count = b.minimum(b.minimum(end - task, row_tasks - self.scalar.value(row_task)), blocking.strip_tasks)
            first = self.scalar.value(band * row_tasks + row_task)  # In the last band, this may be past the last row.
            yield block, (first * blocking.task_tiles, b.minimum((first + count) * blocking.task_tiles, self.row_tiles))
            next_task.set(task + count)
            b.leave_if(task + count >= end)

    def _write_rows(self, block: Block, tiles: tuple[Value, Value]) -> None:
        """Fill the array of the addresses of the strip's rows, and of the next tile's if those are prefetched."""
        b, product, height = self.b, self.product, self.tile.rows
        first, end = tiles[0] * height, (tiles[1] + (self.prefetcher.kind == "rows")) * height
        overlap = self.blocking.overlap
        with b.loop(first, b.minimum(end, product.m + overlap)) as slot:
            row = b.select(slot < (self.row_tiles - 1) * height, slot, slot - overlap) if overlap else slot
            memory, position = product.locate_left(block.batch, self.margins.row(row), Depth())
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
        if self.epilogue.prefetches:
            with self._if_last(slab):
                self.epilogue.prefetch(block, rows)
        self._multiply(block, slab, tile, tiles, sums)
        if self.epilogue.is_needed:
            with self._if_last(slab):
                self.epilogue.emit(block, rows, sums, self._first_row(tile))

    def _is_last(self, slab: Slab) -> Value:
        return self.scalar.value(slab.number).eq(self.panels.slabs - 1)

    def _if_last(self, slab: Slab) -> AbstractContextManager[None]:
        return self.b.when(self._is_last(slab)) if self.panels.slabs > 1 else nullcontext()

    def _multiply(self, block: Block, slab: Slab, tile: Value, tiles: tuple[Value, Value], sums: Value) -> None:
        """Call the micro-kernel for one register tile's rows and each panel of the block."""
        b, blocking, panels, size = self.b, self.blocking, self.panels, self.type.size
        out, out_stride = self._destination(block, slab, tile, sums)
        has_earlier_sums = b.minimum(self.scalar.value(slab.number), 1) if panels.slabs > 1 else 0
        all_panels = ceil_div(panels.vectors, self.tile.vectors)
        first, end = part_bounds(self.scalar.value(block.number), blocking.panels, all_panels)
        narrowed = self.margins.narrowed(slab, tile, self.run_offsets)
        with b.loop(0, end - first if all_panels % blocking.panels else blocking.panels) as panel:
            stream = self.prefetcher.stream(block, slab, tile, tiles, panel)
            named: dict[str, Operand] = {
                "rows": b.offset(self.rows, (tile - tiles[0]) * self.tile.rows, POINTER),
                "columns": b.offset(panels.addresses, panel * self.tile.vectors, POINTER),
                "run_offsets": self.run_offsets,
                "segments": slab.segments[1] - slab.segments[0],
                "run_length": slab.steps[1] - slab.steps[0],
                "left_stride": self.product.left_stride * size,
                "right_stride": panels.stride * size,
                "out": b.offset(out, panel * self.tile.columns, self.type),
                "out_stride": out_stride,
                "earlier": b.offset(sums, panel * self.tile.columns, self.type),
                "earlier_stride": has_earlier_sums * (blocking.columns * size),
                "prefetch_start": stream.start,
                "prefetch_stride": stream.stride,
                "prefetch_period": stream.period,
                **narrowed,
            }
            arguments = Arguments(*(b.as_value(named[name], I64) for name in Arguments._fields))
            if blocking.is_computed:
                emit_computed_tile(panels, block, slab, panel, arguments, self.arithmetic)
            else:
                self._call_microkernel(tile, arguments)

    def _destination(self, block: Block, slab: Slab, tile: Value, sums: Value) -> tuple[Value, Operand]:
        """Return where the micro-kernel stores a tile's rows, and the distance between them in bytes."""
        b, product, sums_stride = self.b, self.product, self.blocking.columns * self.type.size
        if self.epilogue.is_needed:
            return sums, sums_stride
        result = self.epilogue.result_address(block, index_below(product.m, self._first_row(tile)))
        stride = b.constant(I64, product.n * self.type.size)
        if self.panels.slabs == 1:
            return result, stride
        return b.select(self._is_last(slab), result, sums), b.select(self._is_last(slab), stride, sums_stride)

    def _call_microkernel(self, tile: Value, arguments: Arguments) -> None:
        """Call the routine for the register tile numbered `tile`. The last may have fewer rows than the others."""
        b, (whole_tiles, last_rows) = self.b, divmod(self.product.m + self.blocking.overlap, self.tile.rows)
        prefetches = self.prefetcher.kind
        with b.when(tile < whole_tiles) if last_rows else nullcontext():
            b.call(microkernel(b.unit, self.tile, self.arithmetic, prefetches), *arguments)
        if last_rows:
            prefetches = prefetches if isinstance(prefetches, int) else "nothing"
            with b.otherwise():
                b.call(microkernel(b.unit, self.tile._replace(rows=last_rows), self.arithmetic, prefetches), *arguments)
