"""The eigenvectors of a symmetric matrix, from the tridiagonal form that `tridiagonal.py` gives it.

Implicit QR steps with Wilkinson's shift drive that matrix to a diagonal of eigenvalues. Their rotations are applied to
the product of the reflectors.
"""

import sys

from emitters.cpu.linear_algebra.bisection import ordered
from emitters.cpu.linear_algebra.panels import Arithmetic, Matrix, Panel, Vector, magnitude
from emitters.cpu.linear_algebra.qr import QR, fill_with_identity, reflect
from emitters.cpu.linear_algebra.routine_sets import RoutineSet
from emitters.cpu.linear_algebra.tridiagonal import panel_of
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import F64, I64, POINTER

SCALAR_VECTORS = 4
"""The vectors of n doubles in the `scalars` of `diagonalize`: the two bands, and a QR step's cosines and sines."""
_MOST_STEPS_PER_ROW = 30
"""An eigenvalue takes about two QR steps. This bound only makes sure that the loop ends."""
_EIGENVECTORS = RoutineSet("eigenvectors", needs=[QR])


@_EIGENVECTORS.routine(Vector, Vector, Matrix, I64, Vector, Matrix, Panel, Panel, POINTER)
def diagonalize(
    on: Arithmetic,
    bands: Vector,
    taus: Vector,
    reflectors: Matrix,
    n: Value,
    values: Vector,
    vectors: Matrix,
    square: Panel,
    work: Panel,
    scalars: Value,
) -> None:
    """Write the ascending eigenvalues, and the eigenvectors as columns. Until then they are the rows of `square`."""
    b, size = on.b, bands.get(n * 2 - 1)
    with b.loop(0, n, on.width) as first:
        x = panel_of(square, n, first)
        fill_with_identity(on, x, n, first, size / size)  # This is NaN if the matrix is not finite.
        with b.loop(0, n - 1, on.width) as top:
            rows = n - 1 - top
            count = b.minimum(rows, on.width)
            reflect(on, x.after(top + 1), rows, reflectors.corner(top + 1, top), taus.after(top), count, 1, work)

    iteration = _Iteration(on, Vector(F64, scalars), bands, n)
    iteration.converge(square)
    keys = Vector(I64, scalars)
    with b.loop(0, n) as row:
        rank, key = b.variable(b.constant(I64, 0)), ordered(keys.get(row))
        with b.loop(0, n) as other:
            other_key = ordered(keys.get(other))
            rank.set(rank.get() + ((other_key < key) | (other_key.eq(key) & (other < row))).to(I64))
        values.set(rank.get(), iteration.diagonal.get(row).to(on.type) * size)
        with b.loop(0, n) as column:
            element = panel_of(square, n, column & -on.width).matrix.get(row, column & (on.width - 1))
            vectors.set(column, rank.get(), element)


class _Iteration:
    """Emits the QR steps on a copy of the bands. They are computed in f64, whatever the type of the matrix."""

    def __init__(self, on: Arithmetic, scalars: Vector, bands: Vector, n: Value) -> None:
        self._on, self._b, self._n = on, on.b, n
        self.diagonal, self._beside, self._cosines, self._sines = (scalars.after(k * n) for k in range(SCALAR_VECTORS))
        with on.b.loop(0, n * 2) as index:
            scalars.set(index, bands.get(index).to(F64))

    def converge(self, square: Panel) -> None:
        """Take steps on the last block that is not yet diagonal, until there is none."""
        b = self._b
        end = b.variable(self._n - 1)
        with b.loop(0, self._n * _MOST_STEPS_PER_ROW):
            last, first = end.get(), b.variable(end.get())
            b.leave_if(last <= 0)
            with b.forever():
                b.leave_if(first.get().eq(0))
                b.leave_if(~self._is_coupled(first.get() - 1))
                first.set(first.get() - 1)
            with b.when(first.get().eq(last)):
                end.set(last - 1)
            with b.otherwise():
                self._step(first.get(), last)
                self._rotate(square, first.get(), last)

    def _is_coupled(self, row: Value) -> Value:
        """Return whether the element between `row` and the next matters. The matrix's largest is about 1."""
        epsilon = self._on.epsilon
        neighbours = magnitude(self.diagonal.get(row)) + magnitude(self.diagonal.get(row + 1))
        return magnitude(self._beside.get(row)) > (neighbours + epsilon) * (epsilon / 4)

    def _step(self, first: Value, last: Value) -> None:
        """Chase the bulge that the shift makes down the rows [first, last], and record each rotation."""
        b, diagonal, beside = self._b, self.diagonal, self._beside
        coupling = beside.get(last - 1)
        ratio = (diagonal.get(last - 1) - diagonal.get(last)) / (coupling * 2)
        root = b.intrinsic("copysign", b.intrinsic("sqrt", ratio * ratio + 1), ratio)
        lead = b.variable(diagonal.get(first) - diagonal.get(last) + coupling / (ratio + root))
        cosine, sine, moved = (b.variable(b.constant(F64, value)) for value in (1, 1, 0))
        with b.loop(first, last) as row:
            bulge, kept = sine.get() * beside.get(row), cosine.get() * beside.get(row)
            squares = bulge * bulge + lead.get() * lead.get()
            length, has_vanished = b.intrinsic("sqrt", squares), squares < sys.float_info.min / sys.float_info.epsilon
            with b.when(row > first):
                beside.set(row - 1, length)
            c, s = b.select(has_vanished, 1, lead.get() / length), b.select(has_vanished, 0, bulge / length)
            upper = diagonal.get(row) - moved.get()
            mixed = (diagonal.get(row + 1) - upper) * s + c * (kept * 2)
            diagonal.set(row, upper + s * mixed)
            self._cosines.set(row, c)
            self._sines.set(row, s)
            for variable, value in ((cosine, c), (sine, s), (moved, s * mixed), (lead, c * mixed - kept)):
                variable.set(value)
        diagonal.set(last, diagonal.get(last) - moved.get())
        beside.set(last - 1, lead.get())

    def _rotate(self, square: Panel, first: Value, last: Value) -> None:
        """Apply a step's rotations to each panel. Consecutive rotations share a row, which stays in registers."""
        on, b = self._on, self._b
        with b.loop(0, self._n, on.width) as column:
            x = panel_of(square, self._n, column)
            carried = b.variable(x.get(first))
            with b.loop(first, last) as row:
                c, s = (factors.get(row).to(on.type) for factors in (self._cosines, self._sines))
                upper, lower = carried.get(), x.get(row + 1)
                x.set(row, on.multiply_add(c, upper, s * lower))
                carried.set(on.multiply_add(-s, upper, c * lower))
            x.set(last, carried.get())
