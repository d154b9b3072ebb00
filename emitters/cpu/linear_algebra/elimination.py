"""The passes over a panel by which LU and QR finish it, one column at a time."""

from emitters.cpu.linear_algebra.panels import Arithmetic, Panel, magnitude
from emitters.cpu.linear_algebra.routine_sets import RoutineSet
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import I32, I64

ELIMINATION = RoutineSet("elimination")


class _Largest:
    """Tracks the first row whose element has the largest magnitude. A NaN is never larger than another element."""

    def __init__(self, on: Arithmetic, first: Value) -> None:
        self._b = on.b
        self.row, self._size = on.b.variable(first), on.b.variable(on.b.constant(on.type, 0))

    def offer(self, row: Value, element: Value) -> None:
        size = magnitude(element)
        with self._b.when(size > self._size.get(), rarely=True):
            self.row.set(row)
            self._size.set(size)


@ELIMINATION.routine(Panel, I64, I64, I64, result=I64)
def find_largest(on: Arithmetic, x: Panel, first: Value, end: Value, column: Value) -> Value:
    """Return the first of the rows [first, end) that has the largest magnitude in `column`."""
    largest = _Largest(on, first)
    with on.b.loop(first, end) as row:
        largest.offer(row, x.matrix.get(row, column))
    return largest.row.get()


@ELIMINATION.routine(Panel, I64, I64, I64, Panel, float, float, result=I64)
def eliminate(
    on: Arithmetic, x: Panel, first: Value, end: Value, column: Value, pivot: Panel, scale: Value, divisor: Value
) -> Value:
    """Subtract a multiple of the first row of `pivot` from each of the rows [first, end), to the right of `column`.

    The multiple is the row's element in `column`, times `scale` and over `divisor`, and it replaces that element.
    Return what `find_largest` would for the next column.
    """
    b, largest = on.b, _Largest(on, first)
    negated, is_right = -pivot.get(0), on.lanes_from() > column.to(I32)
    next_negated = -pivot.matrix.get(0, column + 1)
    with b.loop(first, end) as row:
        multiple, old = x.matrix.get(row, column) * scale / divisor, x.get(row)
        # The next column's element is computed twice, because loading it from a masked store would stall.
        largest.offer(row, on.multiply_add(multiple, next_negated, x.matrix.get(row, column + 1)))
        x.set(row, b.select(is_right, on.multiply_add(multiple, negated, old), old))
        x.matrix.set(row, column, multiple)
    return largest.row.get()
