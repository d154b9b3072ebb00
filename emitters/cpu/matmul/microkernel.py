"""The micro-kernel: the innermost loops of every dot and convolution, which keep a tile of the result in registers.

    sums[rows][vectors] = 0
    for each segment, for each step of its run:
        columns = the next `vectors` vectors of the right operand
        for each row: sums[row] += broadcast(left[row][step]) * columns
    store the sums, or add them to those of an earlier block

Only the tile's shape and type are fixed in the code. Lengths and strides are arguments, so the micro-kernel is a
routine that is compiled once and serves every module.
"""

from typing import NamedTuple

from emitters.indexing.sizes import CACHE_LINE, ceil_div
from emitters.kernel.ir.builder import Unit
from emitters.kernel.ir.operations import Function
from emitters.kernel.ir.types import BOOL, I64, POINTER, Type
from emitters.machine import Machine

_MAX_TILE_ROWS = 8
"""Each row of a tile keeps its address in a general-purpose register, and x86 has few."""
_MAX_TILE_VECTORS = 4
"""The width of the widest tile that is considered, in vectors."""
_LEFT_PREFETCH_STEPS = 8
"""A strided left operand is prefetched this many steps of k before it is read."""


class RegisterTile(NamedTuple):
    """The part of the result that is summed in registers: `rows` rows of `vectors` vectors of `lanes` elements."""

    type: Type
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


def choose_tile(machine: Machine, type: Type, m: int, n: int, contracts: bool) -> RegisterTile:
    """Return the tile that fits the vector registers and covers an m by n result in the fewest estimated cycles."""
    # One register holds the broadcast element. Without a fused multiply-add, another holds the product.
    temporaries = 1 if contracts and machine.has_fma and type.is_float else 2

    def registers(tile: RegisterTile) -> int:
        return tile.rows * tile.vectors + tile.vectors + temporaries

    def cycles(tile: RegisterTile) -> float:
        # In one cycle the model core starts two multiply-adds, which take four cycles each; does two loads; and brings
        # 24 bytes from the second-level cache. The slowest of these limits sets the time of a step of k.
        multiply_adds, loads = tile.rows * tile.vectors, tile.rows + tile.vectors
        step = max(multiply_adds / 2, 4, loads / 2, tile.vectors * machine.vector_bytes / 24)
        step += (loads + 4) / 8  # The loads and the loop's bookkeeping do not overlap perfectly with the arithmetic.
        if m <= 2 * tile.rows and n % tile.columns:
            step *= 2  # A ragged last panel forces packing, and with so few rows that doubles the time.
        return ceil_div(m, tile.rows) * ceil_div(n, tile.columns) * step

    tiles = (
        RegisterTile(type, rows, vectors, machine.vector_bytes // type.size)
        for rows in range(1, _MAX_TILE_ROWS + 1)
        for vectors in range(1, _MAX_TILE_VECTORS + 1)
    )
    return min((tile for tile in tiles if registers(tile) <= machine.vector_registers), key=cycles)


def microkernel(
    unit: Unit, name: str, type: Type, height: int, vectors: int, lanes: int, is_strided: bool, contracts: bool = True
) -> Function:
    """Emit the micro-kernel for a tile of `height` rows and `vectors` vectors.

    `is_strided` says that each step of the left operand is in another cache line, so the routine prefetches that
    operand. The routine's parameters are these, with every stride and offset in bytes:

        row_addresses           an array with the address of each of the tile's rows in the left operand
        run_offsets             an array with the offset within a row at which each run starts
        segments, run_length    the number of runs, and of steps in each
        left_stride             the distance between the left operand's elements within a run
        right, right_stride     the right operand's panel, and the distance between its rows, across runs too
        out, out_stride         where the tile goes, and the distance between its rows there
        accumulates             whether to add the tile to what `out` holds
        prefetch_start, prefetch_stride, prefetch_period
                                once in `prefetch_period` steps, a tile's width is prefetched from an address that
                                begins at `prefetch_start` and advances by `prefetch_stride`
    """
    b = unit.define(name, [POINTER, POINTER, I64, I64, I64, POINTER, I64, POINTER, I64, BOOL, POINTER, I64, I64])
    row_addresses, run_offsets, segments, run_length, left_stride, right, right_stride = b.parameters[:7]
    out, out_stride, accumulates, prefetch_start, prefetch_stride, prefetch_period = b.parameters[7:]
    rows = [b.load(b.offset(row_addresses, row, POINTER), POINTER) for row in range(height)]
    sums = [[b.variable(b.constant(type, 0, lanes)) for _ in range(vectors)] for _ in rows]
    cursor, prefetch_cursor = b.variable(right), b.variable(prefetch_start)
    with b.loop(0, segments) as segment:
        offset = b.variable(b.load(b.offset(run_offsets, segment, I64), I64))
        steps_left = b.variable(run_length)
        # The run is cut into stretches of `prefetch_period` steps, which keeps this prefetch out of the innermost loop.
        with b.forever():
            for line in range(0, vectors * lanes * type.size + 1, CACHE_LINE):
                b.prefetch(b.offset(prefetch_cursor.get(), line), locality=2)
            prefetch_cursor.set(b.offset(prefetch_cursor.get(), prefetch_stride))
            steps = b.minimum(prefetch_period, steps_left.get())
            steps_left.set(steps_left.get() - steps)
            end = b.offset(cursor.get(), steps * right_stride)
            with b.forever():
                at, source = offset.get(), cursor.get()
                columns = [b.load(b.offset(source, vector * lanes, type), type, lanes) for vector in range(vectors)]
                for row, row_sums in zip(rows, sums):
                    factor = b.load(b.offset(row, at), type)
                    for column, total in zip(columns, row_sums):
                        total.set(b.muladd(factor, column, total.get()) if contracts else factor * column + total.get())
                if is_strided:
                    b.prefetch(b.offset(rows[-1], at + left_stride * _LEFT_PREFETCH_STEPS))
                offset.set(at + left_stride)
                cursor.set(b.offset(source, right_stride))
                b.leave_if(cursor.get().eq(end))
            b.leave_if(steps_left.get().eq(0))

    places = [
        (b.offset(b.offset(out, out_stride * row), vector * lanes, type), total)
        for row, row_sums in enumerate(sums)
        for vector, total in enumerate(row_sums)
    ]
    with b.when(accumulates):
        for address, total in places:
            total.set(total.get() + b.load(address, type, lanes))
    for address, total in places:
        b.store(address, total.get())
    return b.function


def uncontracted_microkernel(
    unit: Unit, name: str, type: Type, height: int, vectors: int, lanes: int, is_strided: bool
) -> Function:
    """Emit a `microkernel` that rounds each product before adding it. Its name keeps the two routines apart."""
    return microkernel(unit, name, type, height, vectors, lanes, is_strided, contracts=False)
