"""The LU factorisation with partial pivoting."""

from emitters.cpu.linear_algebra.blocks import (
    BLOCKS,
    load_panel,
    store_panel,
    substitute,
    subtract_product,
)
from emitters.cpu.linear_algebra.elimination import ELIMINATION, eliminate, find_largest
from emitters.cpu.linear_algebra.panels import Arithmetic, Matrix, Panel, Vector
from emitters.cpu.linear_algebra.relay import Relay
from emitters.cpu.linear_algebra.routine_sets import RoutineSet
from emitters.hlo.rules.linear_algebra import Status
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import I32, I64, POINTER

_LU = RoutineSet("lu", needs=[BLOCKS, ELIMINATION])


@_LU.routine(Vector, I64, I64, POINTER, Panel)
def lu(on: Arithmetic, elements: Vector, m: Value, n: Value, status: Value, x: Panel) -> None:
    """Replace a row-major matrix by L and U, as LAPACK's `getrf` does.

    The pivots' rows follow the words of `status`, and count from 0. The permutation that they make follows them.
    """
    b, relay, a = on.b, Relay(on, status), Matrix(on.type, elements.base, n, 1)
    steps, pivots = b.minimum(m, n), relay.status.after(len(Status))
    with relay.panels(n) as (first, count):
        load_panel(on, x, a.corner(0, first), m, count)
        with b.loop(0, b.minimum(first, m), on.width) as top:
            relay.wait_for(top)
            end = b.minimum(top + on.width, m)
            with b.loop(top, end) as row:
                _swap(x, row, pivots.get(row).to(I64))
            substitute(on, x.after(top), end - top, a.corner(top, top), True)
            subtract_product(on, x.after(end), m - end, a.corner(end, top), x.after(top), on.width)
        _factor_panel(on, x, first, b.minimum(first + count, m), m, pivots, relay)
        store_panel(on, x, a.corner(0, first), m, count)
        relay.wait_for(first - on.width)
        relay.finish(first)
        # Other threads read the finished panels, so those get the later swaps only once the last one is finished.
        with b.when((first + count).eq(n)):
            _swap_earlier_panels(on, a, steps, pivots)
            _write_permutation(on, pivots, steps, m)


def _swap(rows: Panel | Vector, first: Value, second: Value) -> None:
    upper, lower = rows.get(first), rows.get(second)
    rows.set(first, lower)
    rows.set(second, upper)


def _factor_panel(on: Arithmetic, x: Panel, first: Value, end: Value, m: Value, pivots: Vector, relay: Relay) -> None:
    """Eliminate below the diagonal elements [first, end), one column at a time."""
    b = on.b
    chosen = b.variable(find_largest(on, x, first, m, 0))
    with b.loop(first, end) as row:
        pivots.set(row, chosen.get().to(I32))
        _swap(x, row, chosen.get())
        pivot = x.matrix.get(row, row - first)
        with b.when(pivot.eq(0), rarely=True):
            relay.report_failure(row)
        divisor = b.select(pivot.eq(0), 1, pivot)
        chosen.set(eliminate(on, x, row + 1, m, row - first, x.after(row), 1, divisor))


def _swap_earlier_panels(on: Arithmetic, a: Matrix, steps: Value, pivots: Vector) -> None:
    b = on.b
    with b.loop(on.width, steps) as row:
        other = pivots.get(row).to(I64)
        with b.when(other.ne(row)), b.loop(0, row & -on.width, on.width) as column:
            places = [Panel(on.type, on.width, a.corner(each, column).base) for each in (row, other)]
            upper, lower = (place.get(0) for place in places)
            places[0].set(0, lower)
            places[1].set(0, upper)


def _write_permutation(on: Arithmetic, pivots: Vector, steps: Value, m: Value) -> None:
    permutation = pivots.after(steps)
    with on.b.loop(0, m) as row:
        permutation.set(row, row.to(I32))
    with on.b.loop(0, steps) as row:
        _swap(permutation, row, pivots.get(row).to(I64))
