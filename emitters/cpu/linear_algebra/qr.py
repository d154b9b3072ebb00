"""The QR factorisation by Householder reflectors, and their product, in the format of LAPACK's `geqrf` and `orgqr`."""

from typing import NamedTuple

from emitters.cpu.linear_algebra.blocks import (
    BLOCKS,
    DEPTH,
    load_panel,
    store_panel,
    substitute,
    subtract_product,
)
from emitters.cpu.linear_algebra.elimination import ELIMINATION, eliminate, find_largest
from emitters.cpu.linear_algebra.panels import SPARE_ROWS, Arithmetic, Matrix, Panel, Vector, magnitude
from emitters.cpu.linear_algebra.relay import Relay
from emitters.cpu.linear_algebra.routine_sets import RoutineSet
from emitters.kernel.ir.builder import Operand, Value
from emitters.kernel.ir.types import F64, I32, I64, POINTER

QR = RoutineSet("qr", needs=[BLOCKS, ELIMINATION])


class Reflector(NamedTuple):
    """The I - tau v vᵀ that turns a column into `beta` followed by zeros. Its v is 1, and then the rest over `gap`."""

    beta: Value
    tau: Value
    gap: Value

    @classmethod
    def of(cls, alpha: Value, tail_squares: Value) -> "Reflector":
        """Return the reflector of a column, given its first element and the sum of the squares of the rest in f64."""
        b, wide = alpha.builder, alpha.to(F64)
        # Beta's sign is the opposite of alpha's, so their difference cannot cancel.
        beta = b.intrinsic("copysign", b.intrinsic("sqrt", wide * wide + tail_squares), -wide)
        return cls(*(value.to(alpha.type) for value in (beta, (beta - wide) / beta, wide - beta)))


def work_rows(width: int, rows: int) -> int:
    """Return the rows of the `work` panel that it takes to reflect a panel of that many `rows`."""
    return 2 * (width + SPARE_ROWS) + rows


@QR.routine(Panel, I64, Matrix, Vector, I64, I64, Panel)
def reflect(
    on: Arithmetic, x: Panel, rows: Value, stored: Matrix, taus: Vector, count: Value, direction: Value, work: Panel
) -> None:
    """Apply `count` reflectors to `x` at once, as x - V w. `direction` is 1 to start with the first, and otherwise -1.

    Reflector j subtracts v[j] w[j], where w[j] = tau[j] v[j]ᵀ (x - Σ v[i] w[i]) and the sum is over those before it.
    These equations are a lower-triangular system for w. Both of its sides are computed negated.
    """
    b = on.b
    system, weights, vectors = (work.after(number * (on.width + SPARE_ROWS)) for number in range(3))
    load_panel(on, vectors, stored, rows, count)
    with b.loop(0, count) as row:
        vectors.set(row, b.select(on.lanes_from() < row.to(I32), vectors.get(row), 0))
        vectors.matrix.set(row, row, 1)
        system.set(row, 0)
        weights.set(row, 0)
    start = b.select(direction > 0, 0, count - 1)
    v, triangle = (panel.matrix.corner(0, start)._replace(column_stride=direction) for panel in (vectors, system))
    subtract_product(on, system, count, v.transposed(), vectors, rows)
    subtract_product(on, weights, count, v.transposed(), x, rows)
    with b.loop(0, count) as j:
        triangle.set(j, j, -1 / taus.get(start + j * direction))
    substitute(on, weights, count, triangle, False)
    subtract_product(on, x, rows, v, weights, count)


@QR.routine(Matrix, I64, I64, POINTER, Vector, Panel, Panel)
def qr(on: Arithmetic, a: Matrix, m: Value, n: Value, status: Value, taus: Vector, x: Panel, work: Panel) -> None:
    """Replace `a` by R and the vectors of its reflectors. `taus` must start as zeros."""
    b, relay = on.b, Relay(on, status)
    with relay.panels(n) as (first, count):
        load_panel(on, x, a.corner(0, first), m, count)
        with b.loop(0, b.minimum(first, m), on.width) as top:
            relay.wait_for(top)
            reflectors = b.minimum(m - top, on.width)
            reflect(on, x.after(top), m - top, a.corner(top, top), taus.after(top), reflectors, 1, work)
        largest = b.variable(find_largest(on, x, first, m, 0))
        with b.loop(first, b.minimum(first + count, m)) as row:
            largest.set(_reduce_column(on, x, row, m, row - first, largest.get(), taus, work))
        store_panel(on, x, a.corner(0, first), m, count)
        relay.wait_for(first - on.width)
        relay.finish(first)


def _reduce_column(
    on: Arithmetic, x: Panel, top: Value, m: Value, column: Value, largest: Value, taus: Vector, work: Panel
) -> Value:
    """Find the reflector that zeroes `column` below the row `top`, and apply it to the rest of the panel.

    `largest` is the row of the column's largest element, by which it is scaled to keep its squares in range. Return
    that row for the next column.
    """
    b = on.b
    size = on.binade(magnitude(x.matrix.get(largest, column)))
    scale, next_largest = 1 / size, b.variable(largest)
    squares, products = b.variable(b.constant(F64, 0)), b.variable(on.zeros())
    with b.loop(top + 1, m, DEPTH) as first:
        some_squares, some_products = b.variable(b.constant(F64, 0)), b.variable(on.zeros())
        with b.loop(first, b.minimum(first + DEPTH, m)) as row:
            element = x.matrix.get(row, column) * scale
            some_squares.set(some_squares.get() + element.to(F64) * element.to(F64))
            some_products.set(on.multiply_add(element, x.get(row), some_products.get()))
        squares.set(squares.get() + some_squares.get())
        products.set(products.get() + some_products.get())
    with b.when(squares.get().eq(0)):
        next_largest.set(find_largest(on, x, top + 1, m, column + 1))
    with b.otherwise():
        beta, tau, gap = Reflector.of(x.matrix.get(top, column) * scale, squares.get())
        old = x.get(top)
        weights = (old + products.get() / gap) * tau
        x.set(top, b.select(on.lanes_from() > column.to(I32), old - weights, old))
        x.matrix.set(top, column, beta * size)
        taus.set(top, tau)
        work.set(0, weights)
        next_largest.set(eliminate(on, x, top + 1, m, column, work, scale, gap))
    return next_largest.get()


def fill_with_identity(on: Arithmetic, x: Panel, rows: Operand, first: Value, one: Operand = 1) -> None:
    """Make `x` the columns of the identity from `first` on."""
    with on.b.loop(0, rows) as row:
        x.set(row, on.lanes_from(first).eq(row.to(I32)).to(on.type) * one)


def multiply_by_q(on: Arithmetic, stored: Matrix, taus: Vector, m: int, count: Value, x: Panel, work: Panel) -> None:
    """Multiply `x` by the product of the first `count` reflectors, which is to apply them from last to first."""
    b = on.b
    with b.loop(0, count, on.width) as step:
        top = ((count - 1) & -on.width) - step
        size = b.minimum(count - top, on.width)
        reflect(on, x.after(top), m - top, stored.corner(top, top), taus.after(top), size, -1, work)
