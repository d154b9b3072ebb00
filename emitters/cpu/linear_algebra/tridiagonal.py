"""Reduces a symmetric matrix to a tridiagonal one with the same eigenvalues, by Householder reflectors.

Step k finds the reflector I - tau v vᵀ that zeroes row k after its first two elements. Applying it from both sides
subtracts v wᵀ + w vᵀ, where w follows from the product of the matrix and v. That subtraction waits for the next step's
product, so each step makes one pass over the rest of the matrix. The whole square is kept, as panels. The pass then
needs no sum across lanes, and it rounds the two triangles alike, so the matrix stays exactly symmetric.
"""

import math
from typing import NamedTuple

from emitters.cpu.linear_algebra.panels import SPARE_ROWS, Arithmetic, Matrix, Panel, Vector, magnitude
from emitters.cpu.linear_algebra.qr import Reflector
from emitters.cpu.linear_algebra.routine_sets import RoutineSet
from emitters.kernel.ir.builder import Operand, Value
from emitters.kernel.ir.types import F64, I32, I64

WORK_VECTORS = 3
"""The vectors in the `work` of `tridiagonalize`. Each has room for the columns of all the panels."""
_TRIDIAGONAL = RoutineSet("tridiagonal")


def panel_of(square: Panel, n: Value, first: Operand) -> Panel:
    """Return the panel that starts at the column `first`, in an n by n matrix whose panels follow each other."""
    return square._replace(base=square.base.builder.offset(square.base, first * (n + SPARE_ROWS), square.type))


class _Update(NamedTuple):
    """The v wᵀ + w vᵀ that is still to be subtracted from the matrix."""

    v: Vector
    w: Vector

    def columns(self, first: Value, count: int) -> tuple[Value, Value]:
        return self.v.get(first, count), self.w.get(first, count)

    def applied(self, elements: Value, row: Value, columns: tuple[Value, Value]) -> Value:
        return elements - (self.v.get(row) * columns[1] + self.w.get(row) * columns[0])


def _sum_of_lanes(x: Value) -> Value:
    while x.lanes > 1:
        half = x.lanes // 2
        x = x.builder.shuffle(x, range(half)) + x.builder.shuffle(x, range(half, x.lanes))
    return x


@_TRIDIAGONAL.routine(Matrix, I64, Vector, Vector, Vector, I64, Panel, Vector)
def tridiagonalize(
    on: Arithmetic,
    a: Matrix,
    n: Value,
    bands: Vector,
    taus: Vector,
    vectors: Vector,
    stride: Value,
    square: Panel,
    work: Vector,
) -> None:
    """Reduce the matrix whose lower triangle is that of `a`.

    `bands` gets the diagonal, the n - 1 elements beside it, and the number by which both have been divided to keep
    their squares in range. That is NaN if the matrix is not finite. Each reflector's v goes to `vectors`, `stride`
    after the one before it, and takes one more element than a vector of `work`.
    """
    b, padded = on.b, (n + (on.width - 1)) & -on.width
    # Only the pass over the matrix takes a panel's row at a time. The other loops take one vector, for shorter code.
    narrow = on._replace(width=min(on.width, b.machine.vector_bytes // on.type.size))
    step = narrow.width
    pending = _Update(work, work.after(padded))
    product, size = work.after(padded * 2), _load_scaled(on, a, n, square)
    with b.loop(0, padded * 2, step) as first:
        work.set(first, narrow.zeros())

    with b.loop(0, n) as k:
        v, start, head = vectors.after(k * stride), k & -on.width, (k + 1).to(I32)
        squares = b.variable(narrow.zeros())
        with b.loop(start, padded, step) as first:
            stored = Vector(on.type, panel_of(square, n, first & -on.width).after(k).base)
            elements = pending.applied(stored.get(first & (on.width - 1), step), k, pending.columns(first, step))
            v.set(first, elements)
            squares.set(squares.get() + b.select(narrow.lanes_from(first) > head, elements * elements, 0))
        alpha, tail = v.get(k + 1), _sum_of_lanes(squares.get())
        beta, tau, gap = Reflector.of(alpha, tail.to(F64))
        is_reduced = tail < on.tiny / on.epsilon
        tau, reciprocal = b.select(is_reduced, 0, tau), b.select(is_reduced, 0, 1 / gap)
        bands.set(k, v.get(k))
        bands.set(n + k, b.select(is_reduced, alpha, beta))
        taus.set(k, tau)
        with b.loop(start, padded, step) as first:
            lanes = narrow.lanes_from(first)
            v.set(first, b.select(lanes > head, v.get(first, step) * reciprocal, lanes.eq(head).to(on.type)))

        correction = _update_and_multiply(on, square, n, k, pending, v, product) * tau * -0.5
        with b.loop(start, padded, step) as first:
            part = v.get(first, step)
            pending.v.set(first, part)
            weights = on.multiply_add(correction, part, product.get(first, step)) * tau
            pending.w.set(first, b.select(narrow.lanes_from(first) >= head, weights, 0))
    bands.set(n * 2 - 1, size)


def _update_and_multiply(
    on: Arithmetic, square: Panel, n: Value, k: Value, pending: _Update, v: Vector, product: Vector
) -> Value:
    """Update the rows after `k`, and make `product` that of the matrix and `v`. Return its dot product with `v`."""
    b = on.b
    dot = b.variable(on.zeros())
    with b.loop(k & -on.width, n, on.width) as first:
        x, columns, total = panel_of(square, n, first), pending.columns(first, on.width), b.variable(on.zeros())
        with b.loop(k + 1, n) as row:
            elements = pending.applied(x.get(row), row, columns)
            x.set(row, elements)
            total.set(on.multiply_add(v.get(row), elements, total.get()))
        product.set(first, total.get())
        dot.set(on.multiply_add(total.get(), v.get(first, on.width), dot.get()))
    return _sum_of_lanes(dot.get())


def _load_scaled(on: Arithmetic, a: Matrix, n: Value, square: Panel) -> Value:
    """Fill `square` from the lower triangle of `a`, divided by about its largest element, and return that divisor."""
    b, width = on.b, on.width
    largest = b.variable(b.constant(I64, 0))
    with b.loop(0, n) as row, b.loop(0, row + 1) as column:
        # Compared as integers, a NaN is larger than any number.
        largest.set(b.maximum(largest.get(), magnitude(a.get(row, column)).to(F64).bitcast(I64)))
    size = largest.get().bitcast(F64).to(on.type)
    size = b.select(size < math.inf, on.binade(size), math.nan)
    with b.loop(0, n) as row:
        panel_of(square, n, (n - 1) & -width).set(row, 0)
        with b.loop(0, row + 1) as column:
            element = a.get(row, column) * (1 / size)
            for i, j in ((row, column), (column, row)):
                panel_of(square, n, j & -width).matrix.set(i, j & (width - 1), element)
    return size
