"""The products of attention: their operands in scratch, and the calls to the micro-kernels of `matmul`.

The elemental emitter packs every operand, so whatever splits the heads, scales, rotates or converts them is fused.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple, TypeAlias

from emitters.cpu.context import CpuContext
from emitters.cpu.matmul.microkernel import Arguments, Arithmetic, RegisterTile, microkernel
from emitters.cpu.vectorize import part_bounds, tile_loop
from emitters.indexing.algebra import ZERO, Index
from emitters.indexing.sizes import CACHE_LINE, ceil_div
from emitters.kernel.ir.builder import Operand, Value
from emitters.kernel.ir.types import F32, I64, POINTER
from emitters.kernel.lanes import Lanes, index_below
from emitters.kernel.loops import counted_loop, vector_loop

Elements: TypeAlias = Callable[[Lanes, Index, Index], Value]
"""Emits the elements of a matrix, given their row and their column."""

_SLAB_BYTES = 16 << 10
"""A product takes this much of a panel at a time, so that it stays in the first cache for all the tiles of a block."""


class RowCount(NamedTuple):
    """How many rows a block has, when `total` rows are cut into blocks of whole tiles."""

    value: Value
    total: int


class Rows:
    """A matrix in scratch, with a table of the addresses of its rows, through which a micro-kernel reads it."""

    def __init__(self, context: CpuContext, rows: int, columns: int) -> None:
        b = self._b = context.builder
        # An odd number of cache lines spreads the rows over the cache's sets.
        self.stride = (ceil_div(columns * F32.size, CACHE_LINE) | 1) * CACHE_LINE // F32.size
        self.start, self.table = context.scratch.take(rows * self.stride * F32.size), context.scratch.take(8 * rows)
        with b.loop(0, rows) as row:
            b.store(b.offset(self.table, row, POINTER), self.address(row, 0))

    def address(self, row: Value, column: Operand) -> Value:
        return self._b.offset(self._b.offset(self.start, row * self.stride, F32), column, F32)

    def load(self, lanes: Lanes, row: Index, column: Index) -> Value:
        """Load whole vectors. The lanes that are off get whatever lies there."""
        return self._b.load(self.address(lanes.value(row), lanes.start(column)), F32, lanes.count)

    def store(self, lanes: Lanes, row: Index, column: Index, value: Value) -> None:
        self._b.store(self.address(lanes.value(row), lanes.start(column)), _whole(lanes, value))


class Panels:
    """The right operand of a product, in scratch as [panel][step of the sum][column of the panel]."""

    def __init__(self, context: CpuContext, tile: RegisterTile, steps: int, columns: int) -> None:
        b = self._b = context.builder
        self.tile, self.steps, self.columns = tile, steps, columns
        self.count = ceil_div(columns, tile.columns)
        self._start = context.scratch.take(self.count * steps * tile.columns * F32.size)
        self._vectors, self._offsets = b.stack(8 * tile.vectors), b.stack(16)

    def pack(self, elements: Elements, is_transposed: bool) -> None:
        """Fill the panels. `is_transposed` says that the elements are contiguous along the steps in memory."""
        b, lanes = self._b, self.tile.lanes

        def store(inside: Lanes, step: Index, column: Index) -> None:
            b.store(self._address(inside, step, column - inside.index), _whole(inside, elements(inside, step, column)))

        def store_squares(inside: Lanes, column: Index) -> None:
            with counted_loop(b, ceil_div(self.steps, lanes)) as square:
                first, end = part_bounds(inside.value(square), lanes, self.steps)
                corner = index_below(self.steps, first) if self.steps % lanes else square * lanes
                count = end - first if self.steps % lanes else lanes
                tile_loop(inside, count, lambda tiled, step: store(tiled, corner + step, column))

        if is_transposed:
            vector_loop(b, self.columns, lanes, store_squares)
        else:
            with counted_loop(b, self.steps) as step:
                vector_loop(b, self.columns, lanes, lambda inside, column: store(inside, step, column))
        # The sums of the spare columns are discarded, but a subnormal number left there would be slow to multiply.
        if spare := range(ceil_div(self.columns, lanes) * lanes, self.count * self.tile.columns, lanes):
            with counted_loop(b, self.steps) as step:
                for column in spare:
                    b.store(self._address(Lanes(b), step, ZERO + column), b.constant(F32, 0, lanes))

    def multiply(
        self,
        left: Rows,
        out: Rows,
        rows: RowCount,
        panels: tuple[Operand, Operand] | None = None,
        steps: tuple[Value, Value] | None = None,
    ) -> None:
        """Store in `out` the product of `left` and this matrix, or of some of its `panels` or its `steps`."""
        b, tile = self._b, self.tile
        first, end = steps or (b.constant(I64, 0), b.constant(I64, self.steps))
        slab = _SLAB_BYTES // (tile.columns * F32.size)
        # Slabs start at fixed steps, so the order of a sum does not depend on which steps are left out.
        slabs: tuple[Operand, Operand] = 0, ceil_div(self.steps, slab)
        if steps and self.steps > slab:
            slabs = first / slab, (end + (slab - 1)) / slab
        with b.loop(*slabs) as number, b.loop(*panels or (0, self.count)) as panel:
            start, stop = b.maximum(number * slab, first), b.minimum(number * slab + slab, end)
            for vector in range(tile.vectors):
                address = b.offset(self._start, panel * (self.steps * tile.columns) + vector * tile.lanes, F32)
                b.store(b.offset(self._vectors, vector, POINTER), address)
            b.store(self._offsets, start * F32.size)
            b.store(b.offset(self._offsets, 1, I64), start * (tile.columns * F32.size))
            with b.loop(0, rows.value, tile.rows) as row:
                sums = out.address(row, panel * tile.columns)
                arguments: dict[str, Operand] = {
                    "rows": b.offset(left.table, row, POINTER),
                    "columns": self._vectors,
                    "run_offsets": self._offsets,
                    "segments": 1,
                    "run_length": stop - start,
                    "left_stride": F32.size,
                    "right_stride": tile.columns * F32.size,
                    "out": sums,
                    "out_stride": out.stride * F32.size,
                    "earlier": sums,
                    "earlier_stride": (start > first).to(I64) * (out.stride * F32.size),
                    "prefetch_start": sums,
                }
                self._call(row, rows, [b.as_value(arguments.get(name, 0), I64) for name in Arguments._fields])

    def _call(self, row: Value, rows: RowCount, arguments: list[Value]) -> None:
        """Call the micro-kernel for the tile that starts at `row`. The last may have fewer rows than the others."""
        b, tile, rest = self._b, self.tile, rows.total % self.tile.rows
        arithmetic: Arithmetic = "fused" if b.unit.allow_contraction else "separate"
        with b.when(row + tile.rows <= rows.value) if rest else nullcontext():
            b.call(microkernel(b.unit, tile, arithmetic, "nothing"), *arguments)
        if rest:
            with b.otherwise():
                b.call(microkernel(b.unit, tile._replace(rows=rest), arithmetic, "nothing"), *arguments)

    def _address(self, lanes: Lanes, step: Index, column: Index) -> Value:
        width = self.tile.columns
        position = (column // width * self.steps + step) * width + column % width
        return self._b.offset(self._start, lanes.value(position), F32)


def _whole(lanes: Lanes, value: Value) -> Value:
    """Return `value` as a whole vector, with zeros in the lanes that are off."""
    vector = lanes.builder.splat(value, lanes.count)
    return vector if lanes.mask is None else lanes.builder.select(lanes.mask, vector, 0)
