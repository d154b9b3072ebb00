"""Matrices in scratch, and their products, which the micro-kernels of `matmul` compute."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple, TypeAlias

from emitters.cpu.context import CpuContext
from emitters.cpu.matmul.microkernel import Arguments, Arithmetic, RegisterTile, microkernel
from emitters.indexing.algebra import ZERO, Index
from emitters.indexing.sizes import CACHE_LINE, ceil_div
from emitters.kernel.ir.builder import Operand, Unit, Value
from emitters.kernel.ir.operations import Function
from emitters.kernel.ir.types import F32, I64, POINTER
from emitters.kernel.lanes import Lanes, index_below
from emitters.kernel.loops import counted_loop, vector_loop
from emitters.kernel.transpose import transposed

Elements: TypeAlias = Callable[[Lanes, Index, Index], Value]
"""Emits the elements of a matrix, given their row and their column."""
Bounds: TypeAlias = tuple[Operand, Operand]
"""A range [first, end)."""

_SLAB_BYTES, _SHORTEST_SLAB = 16 << 10, 128
"""A product takes this much of a panel at a time, so that it stays in the first cache for all the tiles of a block."""


class Left(NamedTuple):
    """The left operand of a product. Strides count elements."""

    table: Value
    """The address of each of its rows."""
    step_stride: int
    rows: Operand
    most_rows: int
    """The rows of the whole matrix. This operand is one of its blocks, of which only the last may be ragged."""


class Right(NamedTuple):
    """The right operand of a product, as panels that are one `tile` wide."""

    tile: RegisterTile
    start: Value
    panel_stride: int
    step_stride: int
    most_steps: int


class Place(NamedTuple):
    """Where a row-major matrix lies: its first element, and the elements between its rows."""

    start: Value
    stride: int


class Rows:
    """A row-major matrix in scratch. Each row has room for whole vectors."""

    def __init__(self, context: CpuContext, rows: int, columns: int) -> None:
        self._b, self._scratch, self.rows, self.columns = context.builder, context.scratch, rows, columns
        # An odd number of cache lines spreads the rows over the cache's sets.
        self.stride = (ceil_div(columns * F32.size, CACHE_LINE) | 1) * CACHE_LINE // F32.size
        self.start = context.scratch.take(rows * self.stride * F32.size)
        self.place = Place(self.start, self.stride)

    def address(self, row: Operand, column: Operand) -> Value:
        return self._b.offset(self._b.offset(self.start, row * self.stride, F32), column, F32)

    def load(self, lanes: Lanes, row: Index, column: Index) -> Value:
        """Load whole vectors. The lanes that are off get whatever lies there."""
        return self._b.load(self.address(lanes.value(row), lanes.start(column)), F32, lanes.count)

    def store(self, lanes: Lanes, row: Index, column: Index, value: Value) -> None:
        self._b.store(self.address(lanes.value(row), lanes.start(column)), _whole(lanes, value))

    def addresses(self, of_columns: bool = False) -> Value:
        """Make a table of the addresses of the rows, or of the columns, through which a micro-kernel reads them."""
        b, count = self._b, self.columns if of_columns else self.rows
        table = self._scratch.take(8 * count)
        with b.loop(0, count) as at:
            b.store(b.offset(table, at, POINTER), self.address(0, at) if of_columns else self.address(at, 0))
        return table

    def as_right(self, tile: RegisterTile) -> Right:
        return Right(tile, self.start, tile.columns, self.stride, self.rows)


class Panels:
    """A right operand that is packed in scratch, as [panel][step of the sum][column of the panel]."""

    def __init__(self, context: CpuContext, tile: RegisterTile, steps: int, columns: int) -> None:
        self._context, self._b, self.tile, self.steps, self.columns = context, context.builder, tile, steps, columns
        self.count = ceil_div(columns, tile.columns)
        self.padded_columns = self.count * tile.columns
        panel_size = ceil_div(steps, tile.lanes) * tile.lanes * tile.columns
        self.right = Right(
            tile, context.scratch.take(self.count * panel_size * F32.size), panel_size, tile.columns, steps
        )

    def pack(self, elements: Elements) -> None:
        """Fill the panels from elements that are emitted with the lanes along the columns."""
        b, lanes = self._b, self.tile.lanes
        with counted_loop(b, self.steps) as step:

            def copy(inside: Lanes, column: Index) -> None:
                b.store(self._address(step, column - inside.index), _whole(inside, elements(inside, step, column)))

            vector_loop(b, self.columns, lanes, copy)
            # The sums of the spare columns are discarded, but a subnormal number there would be slow to multiply.
            for column in range(ceil_div(self.columns, lanes) * lanes, self.padded_columns, lanes):
                b.store(self._address(step, ZERO + column), b.constant(F32, 0, lanes))

    def pack_transposed(self, elements: Elements) -> None:
        """Fill the panels from elements that are emitted with the lanes along the steps, a few columns at a time."""
        b, lanes, staged = self._b, self.tile.lanes, Rows(self._context, self.tile.columns, self.steps)
        with counted_loop(b, self.count) as panel:
            with counted_loop(b, self.tile.columns) as row:
                column = panel * self.tile.columns + row
                if self.columns < self.padded_columns:  # The spare columns repeat the last one.
                    column = index_below(self.columns, b.minimum(Lanes(b).value(column), self.columns - 1))
                vector_loop(b, self.steps, lanes, lambda on, at: staged.store(on, row, at, elements(on, at, column)))
            destination = Place(self._address(ZERO, panel * self.tile.columns), self.tile.columns)
            transpose(staged.place, destination, self.tile.columns, self.steps)

    def _address(self, step: Index, column: Index) -> Value:
        width = self.tile.columns
        position = column // width * self.right.panel_stride + step * width + column % width
        return self._b.offset(self.right.start, Lanes(self._b).value(position), F32)


def transpose(source: Place, destination: Place, rows: int, columns: int) -> None:
    """Transpose a matrix in scratch, in squares of whole vectors."""
    b = source.start.builder
    sizes = (b.constant(I64, size) for size in (source.stride, destination.stride, rows, columns))
    b.call(b.unit.routine(_transpose_squares), source.start, destination.start, *sizes)


def _transpose_squares(unit: Unit, name: str) -> Function:
    b, side = unit.define(name, [POINTER, POINTER, I64, I64, I64, I64]), unit.machine.vector_bytes // F32.size
    source, destination, source_stride, destination_stride, rows, columns = b.parameters
    with b.loop(0, rows, side) as row, b.loop(0, columns, side) as column:
        corner = b.offset(source, row * source_stride + column, F32)
        square = [b.load(b.offset(corner, source_stride * at, F32), F32, side) for at in range(side)]
        corner = b.offset(destination, column * destination_stride + row, F32)
        for at, vector in enumerate(transposed(square)):
            b.store(b.offset(corner, destination_stride * at, F32), vector)
    return b.function


def multiply(left: Left, right: Right, out: Place, panels: Bounds, steps: Bounds, adds: bool = False) -> None:
    """Store in `out` the product over some `panels` and some `steps` of the sum. If it `adds`, add to what is there."""
    b, tile = right.start.builder, right.tile
    first, end = (b.as_value(bound, I64) for bound in steps)
    vectors, offsets = b.stack(8 * tile.vectors), b.stack(16)
    # Slabs start at fixed steps, so the order of a sum does not depend on which steps are left out.
    slab = max(_SLAB_BYTES // (tile.columns * F32.size), _SHORTEST_SLAB)
    slabs = (first / slab, (end + (slab - 1)) / slab) if right.most_steps > slab else (0, 1)
    with b.loop(*slabs) as number, b.loop(*panels) as panel:
        start, stop = b.maximum(number * slab, first), b.minimum(number * slab + slab, end)
        for vector in range(tile.vectors):
            address = b.offset(right.start, panel * right.panel_stride + vector * tile.lanes, F32)
            b.store(b.offset(vectors, vector, POINTER), address)
        for side, stride in enumerate((left.step_stride, right.step_stride)):
            b.store(b.offset(offsets, side, I64), start * (stride * F32.size))
        with b.loop(0, left.rows, tile.rows) as row:
            sums, out_stride = b.offset(out.start, row * out.stride + panel * tile.columns, F32), out.stride * F32.size
            arguments: dict[str, Operand] = {
                "rows": b.offset(left.table, row, POINTER),
                "columns": vectors,
                "run_offsets": offsets,
                "segments": 1,
                "run_length": stop - start,
                "left_stride": left.step_stride * F32.size,
                "right_stride": right.step_stride * F32.size,
                "out": sums,
                "out_stride": out_stride,
                "earlier": sums,
                "earlier_stride": out_stride if adds else (start > first).to(I64) * out_stride,
                "prefetch_start": sums,
            }
            _call(tile, row, left, [b.as_value(arguments.get(name, 0), I64) for name in Arguments._fields])


def _call(tile: RegisterTile, row: Value, left: Left, arguments: list[Value]) -> None:
    """Call the micro-kernel for the tile that starts at `row`. The last may have fewer rows than the others."""
    b, rest = row.builder, left.most_rows % tile.rows
    arithmetic: Arithmetic = "fused" if b.unit.allow_contraction else "separate"
    with b.when(row + tile.rows <= left.rows) if rest else nullcontext():
        b.call(microkernel(b.unit, tile, arithmetic, "nothing"), *arguments)
    if rest:
        with b.otherwise():
            b.call(microkernel(b.unit, tile._replace(rows=rest), arithmetic, "nothing"), *arguments)


def _whole(lanes: Lanes, value: Value) -> Value:
    """Return `value` as a whole vector, with zeros in the lanes that are off."""
    vector = lanes.builder.splat(value, lanes.count)
    return vector if lanes.mask is None else lanes.builder.select(lanes.mask, vector, 0)
