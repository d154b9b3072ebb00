"""The register tile at the heart of every dot and convolution."""

from typing import NamedTuple

from emitters.indexing.sizes import CACHE_LINE, ceil_div
from emitters.kernel.ir.builder import Unit
from emitters.kernel.ir.operations import Function
from emitters.kernel.ir.types import BOOL, I64, POINTER, Type
from emitters.machine import Machine

_MOST_ROWS = 8  # Each has its address in a register.
_MOST_VECTORS = 4
_STEPS_AHEAD = 8


class RegisterTile(NamedTuple):
    type: Type
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


def choose_tile(machine: Machine, type: Type, m: int, n: int, contracts: bool) -> RegisterTile:
    """The tile that covers an m by n result in the fewest cycles."""
    spare = 1 if contracts and machine.has_fma and type.is_float else 2

    def cycles(tile: RegisterTile) -> float:
        # A cycle has two multiply-adds, with a latency of four; two loads; and 24 bytes from the second-level cache.
        loads = tile.rows + tile.vectors
        step = max(tile.rows * tile.vectors / 2, 4, loads / 2, tile.vectors * machine.vector_bytes / 24)
        step += (loads + 4) / 8  # The rest of the loop is not quite free.
        if m <= 2 * tile.rows and n % tile.columns:
            step *= 2  # So few rows are not worth packing for, but a ragged edge needs it.
        return ceil_div(m, tile.rows) * ceil_div(n, tile.columns) * step

    tiles = [
        RegisterTile(type, rows, vectors, machine.vector_bytes // type.size)
        for rows in range(1, _MOST_ROWS + 1)
        for vectors in range(1, _MOST_VECTORS + 1)
        if (rows + 1) * vectors + spare <= machine.vector_registers
    ]
    return min(tiles, key=cycles)


def microkernel(
    unit: Unit, name: str, type: Type, height: int, vectors: int, lanes: int, is_strided: bool, contracts: bool = True
) -> Function:
    """`f(rows, offsets, segments, run, a_step, right, b_step, out, out_step, adds, ahead, ahead_step, pace)`.

    `rows` holds the address of each row of the left operand, which is read where it lies: `segments` runs of `run`
    elements `a_step` apart, each run starting at one of the `offsets`. `is_strided` says that every step is in
    another cache line. `right` moves by `b_step` throughout. The tile is stored to `out`, or added to it if `adds`.
    Once in `pace` steps it prefetches a tile's width from `ahead`, which then moves by `ahead_step`. All steps and
    offsets are in bytes.
    """
    b = unit.define(name, [POINTER, POINTER, I64, I64, I64, POINTER, I64, POINTER, I64, BOOL, POINTER, I64, I64])
    starts, offsets, segments, run, a_step, right, b_step, out, out_step, adds, ahead, ahead_step, pace = b.parameters
    rows = [b.load(b.offset(starts, row, POINTER), POINTER) for row in range(height)]
    sums = [[b.variable(b.constant(type, 0, lanes)) for _ in range(vectors)] for _ in rows]
    cursor, prefetched = b.variable(right), b.variable(ahead)
    with b.loop(0, segments) as segment:
        offset, left = b.variable(b.load(b.offset(offsets, segment, I64), I64)), b.variable(run)
        with b.forever():
            for line in range(0, vectors * lanes * type.size + 1, CACHE_LINE):
                b.prefetch(b.offset(prefetched.get(), line), locality=2)
            prefetched.set(b.offset(prefetched.get(), ahead_step))
            steps = b.minimum(pace, left.get())
            left.set(left.get() - steps)
            end = b.offset(cursor.get(), steps * b_step)
            with b.forever():
                at, source = offset.get(), cursor.get()
                columns = [b.load(b.offset(source, vector * lanes, type), type, lanes) for vector in range(vectors)]
                for row, row_sums in zip(rows, sums):
                    factor = b.load(b.offset(row, at), type)
                    for column, total in zip(columns, row_sums):
                        total.set(b.muladd(factor, column, total.get()) if contracts else factor * column + total.get())
                if is_strided:
                    b.prefetch(b.offset(rows[-1], at + a_step * _STEPS_AHEAD))
                offset.set(at + a_step)
                cursor.set(b.offset(source, b_step))
                b.leave_if(cursor.get().eq(end))
            b.leave_if(left.get().eq(0))

    places = [
        (b.offset(b.offset(out, out_step * row), vector * lanes, type), total)
        for row, row_sums in enumerate(sums)
        for vector, total in enumerate(row_sums)
    ]
    with b.when(adds):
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
