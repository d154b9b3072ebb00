"""Applies the elementwise work that was fused onto a product to each register tile, and stores the results.

The epilogue alone deals with the result's ragged edges and with rows that are out of order, so the micro-kernel needs
no masks. With none of these and no fused work, there is no epilogue, and the micro-kernel stores the result itself.
"""

from emitters.cpu.matmul.margins import Margins
from emitters.cpu.matmul.panels import Block, Panels
from emitters.cpu.matmul.product import Column
from emitters.indexing.algebra import Index
from emitters.indexing.sizes import CACHE_LINE
from emitters.kernel.ir.builder import Value
from emitters.kernel.lanes import Lanes
from emitters.kernel.stage import StageBody

_MIN_PREFETCHED_BYTES = 1 << 17
"""A smaller result is likely to be in cache already, so it is not prefetched."""
_MAX_PREFETCHED_COLUMNS = 128
"""The hardware prefetches the rows of a wider block by itself."""
_LONG_SUM = 256


class Epilogue:
    """Emits what a kernel does with a tile's finished sums, if that `is_needed`."""

    def __init__(self, panels: Panels, margins: Margins) -> None:
        self._margins = margins
        self._panels, self._context, self._product, self._b = panels, panels.context, panels.product, panels.b
        self._columns, product, tile = panels.blocking.columns, panels.product, panels.tile
        is_whole = product.width % tile.vector_columns == 0 and product.n % tile.columns == 0
        self.is_needed = len(self._context.kernel.stages[0].members) > 1 or not is_whole or margins.skips
        # The hardware follows whole rows by itself, unless a deep sum leaves long pauses between them.
        is_unpredictable = panels.blocks > 1 or product.segments * product.run_length >= _LONG_SUM
        is_narrow = self._columns <= _MAX_PREFETCHED_COLUMNS and product.lines == 1
        is_large = self._context.kernel.hero.array.nbytes >= _MIN_PREFETCHED_BYTES
        self.prefetches = is_unpredictable and is_narrow and is_large and product.m > 2 * tile.rows

    def result_address(self, block: Block, row: Index) -> Value:
        """Return where a row of the block starts in the product, for a micro-kernel that stores it there."""
        return self._context.memory[self._context.kernel.hero].address(Lanes(self._b), self._position(block, row))

    def _position(self, block: Block, row: Index) -> Index:
        return (block.batch * self._product.m + row) * self._product.n + block.number * self._columns

    def prefetch(self, block: Block, rows: tuple[Value, Value]) -> None:
        """Prefetch some rows of the results, and of the inputs that are read beside them."""
        b, kernel = self._b, self._context.kernel
        with b.loop(*rows) as slot:
            row = self._margins.row(slot)
            for value in [*kernel.outputs, *(value for value, stage in kernel.pointwise.items() if stage)]:
                start = self._context.memory[value].address(Lanes(b), self._position(block, row))
                for line in range(0, self._columns * value.array.element.size, CACHE_LINE):
                    b.prefetch(b.offset(start, line), locality=2, for_writing=value in kernel.outputs)

    def emit(self, block: Block, rows: tuple[Value, Value], sums: Value, first_row: Value) -> None:
        """Run the kernel's stage over some `rows` of the block. The `sums` of their tile start at `first_row`."""
        b, context, product = self._b, self._context, self._product
        stage = StageBody(context, context.kernel.stages[0])
        with b.loop(*rows) as slot:
            row, start = self._margins.row(slot), b.offset(sums, (slot - first_row) * self._columns, product.type)

            def vector(lanes: Lanes, column: Column, place: Index) -> None:
                emitter, address = context.emitter(lanes), b.offset(start, lanes.value(place), product.type)
                emitter.held[context.kernel.hero] = b.load(address, product.type, lanes.count)
                stage.point(emitter, product.result_index(block.batch, row, column))

            self._panels.column_loop(block, vector)
