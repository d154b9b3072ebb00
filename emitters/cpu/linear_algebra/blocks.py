"""What every factorisation is built from: copies to and from a panel, products, and the triangular solve."""

from emitters.cpu.linear_algebra.panels import SPARE_ROWS, Arithmetic, Matrix, Panel
from emitters.cpu.linear_algebra.routine_sets import RoutineSet
from emitters.indexing.sizes import ceil_div
from emitters.kernel.ir.builder import Operand, Value
from emitters.kernel.ir.types import BOOL, I32, I64

DEPTH = 128
"""The terms of a sum that are added up before they join the total. That many rows also fit the first-level cache."""
BLOCKS = RoutineSet("panel_blocks")


@BLOCKS.routine(Panel, Matrix, I64, I64)
def load_panel(on: Arithmetic, x: Panel, a: Matrix, rows: Value, columns: Value) -> None:
    """Copy the leading rows and columns of `a`, and pad each row with zeros."""
    b = on.b
    with b.when(b.as_value(a.column_stride, I64).eq(1)), b.loop(0, rows) as row:
        x.set(row, b.load(a.corner(row, 0).base, on.type, on.width, on.lanes_from() < columns.to(I32)))
    with b.otherwise(), b.loop(0, rows) as row:
        x.set(row, 0)
        with b.loop(0, columns) as column:
            x.matrix.set(row, column, a.get(row, column))


@BLOCKS.routine(Panel, Matrix, I64, I64)
def store_panel(on: Arithmetic, x: Panel, a: Matrix, rows: Value, columns: Value) -> None:
    """Copy the leading rows and columns of `x` back to `a`."""
    b = on.b
    with b.when(b.as_value(a.column_stride, I64).eq(1)), b.loop(0, rows) as row:
        b.store(a.corner(row, 0).base, x.get(row), on.lanes_from() < columns.to(I32))
    with b.otherwise(), b.loop(0, rows) as row, b.loop(0, columns) as column:
        a.set(row, column, x.matrix.get(row, column))


def tile_rows(on: Arithmetic) -> int:
    """Return the rows of a tile that takes half of the vector registers."""
    machine = on.b.machine
    return min(SPARE_ROWS, machine.vector_registers // 2 // ceil_div(on.width * on.type.size, machine.vector_bytes))


@BLOCKS.routine(Panel, I64, Matrix, Panel, I64)
def subtract_product(on: Arithmetic, y: Panel, rows: Value, a: Matrix, x: Panel, depth: Value) -> None:
    """Subtract a x from the leading `rows` of `y`, where `x` has `depth` rows.

    Rows past the end of `a` reread its last row, so the tile needs no mask.
    """
    b, height = on.b, tile_rows(on)
    with b.loop(0, depth, DEPTH) as first, b.loop(0, rows, height) as top:
        factors = [a.corner(b.minimum(top + row, rows - 1), 0) for row in range(height)]
        sums = [b.variable(on.zeros()) for _ in factors]
        with b.loop(first, b.minimum(first + DEPTH, depth)) as k:
            terms = x.get(k)
            for factor, total in zip(factors, sums):
                total.set(on.multiply_add(factor.get(0, k), terms, total.get()))
            # The rows of the next tile take turns to be prefetched.
            b.prefetch(a.corner(top + height, 0).corner(k & (height - 1), k).base)
        tile = y.after(top)
        for row, total in enumerate(sums):
            tile.set(row, tile.get(row) - total.get())


@BLOCKS.routine(Panel, I64, Matrix, BOOL)
def substitute(on: Arithmetic, x: Panel, rows: Value, a: Matrix, has_unit_diagonal: Value) -> None:
    """Replace the leading `rows` of `x` by the solution of a lower-triangular system, by forward substitution."""
    b, height = on.b, tile_rows(on)
    with b.loop(0, rows, height) as top:
        end = b.minimum(top + height, rows)
        subtract_product(on, x.after(top), end - top, a.corner(top, 0), x, top)
        with b.loop(top, end) as row:
            remainder = b.variable(x.get(row))
            with b.loop(top, row) as k:
                remainder.set(on.multiply_add(-a.get(row, k), x.get(k), remainder.get()))
            with b.when(~has_unit_diagonal):
                remainder.set(remainder.get() / a.get(row, row))
            x.set(row, remainder.get())


@BLOCKS.routine(Matrix, Matrix, Matrix, I64, I64, BOOL, Panel)
def solve(
    on: Arithmetic, a: Matrix, right: Matrix, result: Matrix, n: Value, columns: Value, is_unit: Value, x: Panel
) -> None:
    """Solve a lower-triangular system for one panel of right-hand sides."""
    load_panel(on, x, right, n, columns)
    with on.b.loop(0, n, on.width) as top:
        solve_rows(on, a, x, top, on.b.minimum(n - top, on.width), is_unit)
    store_panel(on, x, result, n, columns)


def solve_rows(on: Arithmetic, a: Matrix, x: Panel, top: Value, count: Operand, is_unit: Operand) -> None:
    """Solve for `count` rows of `x` from `top` on, given the rows above them."""
    subtract_product(on, x.after(top), count, a.corner(top, 0), x, top)
    substitute(on, x.after(top), count, a.corner(top, top), is_unit)
