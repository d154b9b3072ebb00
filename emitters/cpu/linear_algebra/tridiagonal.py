"""Reduces a symmetric matrix to a tridiagonal one by Householder reflectors, and finds its eigenvalues by bisection.

Step k finds the reflector I - tau v vᵀ that zeroes row k after its first two elements. Applying it from both sides
subtracts v wᵀ + w vᵀ, where w follows from the product of the matrix and v. That subtraction waits for the next step's
product, so each step makes one pass over the rest of the matrix. The whole square is kept, as panels. The pass then
needs no sum across lanes, and it rounds the two triangles alike, so the matrix stays exactly symmetric.
"""

import math

from emitters.cpu.linear_algebra.panels import SPARE_ROWS, Arithmetic, Matrix, Panel, Vector, magnitude
from emitters.cpu.linear_algebra.qr import Reflector
from emitters.cpu.linear_algebra.routine_sets import RoutineSet
from emitters.kernel.ir.builder import Operand, Value
from emitters.kernel.ir.types import F64, I32, I64, SIGNED

WORK_VECTORS = 3
"""The vectors in the `work` of `tridiagonalize`. Each has room for the columns of all the panels."""
_TRIDIAGONAL = RoutineSet("tridiagonal")


def panel_of(square: Panel, n: Value, first: Operand) -> Panel:
    """Return the panel that starts at the column `first`, in an n by n matrix whose panels follow each other."""
    return square._replace(base=square.base.builder.offset(square.base, first * (n + SPARE_ROWS), square.type))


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
    b, width = on.b, on.width
    padded = (n + (width - 1)) & -width
    v, w, product = (work.after(number * padded) for number in range(WORK_VECTORS))
    size = _load_scaled(on, a, n, square)
    with b.loop(0, padded * 2, width) as first:
        work.set(first, on.zeros())

    def updated(row: Value, first: Value, v_part: Value, w_part: Value) -> Value:
        return panel_of(square, n, first).get(row) - (v.get(row) * w_part + w.get(row) * v_part)

    with b.loop(0, n) as k:
        new, start, head = vectors.after(k * stride), k & -width, (k + 1).to(I32)
        sums = b.variable(on.zeros())
        with b.loop(start, n, width) as first:
            elements = updated(k, first, v.get(first, width), w.get(first, width))
            new.set(first, elements)
            sums.set(sums.get() + b.select(on.lanes_from(first) > head, elements * elements, 0))
        alpha, squares = new.get(k + 1), _sum_of_lanes(sums.get())
        beta, tau, gap = Reflector.of(alpha, squares.to(F64))
        is_reduced = squares < on.tiny / on.epsilon
        tau, reciprocal = b.select(is_reduced, 0, tau), b.select(is_reduced, 0, 1 / gap)
        bands.set(k, new.get(k))
        bands.set(n + k, b.select(is_reduced, alpha, beta))
        taus.set(k, tau)
        with b.loop(start, n, width) as first:
            lanes = on.lanes_from(first)
            new.set(first, b.select(lanes > head, new.get(first, width) * reciprocal, lanes.eq(head).to(on.type)))

        sums.set(0)
        with b.loop(start, n, width) as first:
            parts, total = (v.get(first, width), w.get(first, width)), b.variable(on.zeros())
            with b.loop(k + 1, n) as row:
                elements = updated(row, first, *parts)
                panel_of(square, n, first).set(row, elements)
                total.set(on.multiply_add(new.get(row), elements, total.get()))
            product.set(first, total.get() * tau)
            sums.set(on.multiply_add(total.get(), new.get(first, width), sums.get()))
        correction = _sum_of_lanes(sums.get()) * tau * tau * -0.5
        with b.loop(start, n, width) as first:
            part = new.get(first, width)
            v.set(first, part)
            weights = on.multiply_add(correction, part, product.get(first, width))
            w.set(first, b.select(on.lanes_from(first) >= head, weights, 0))
    bands.set(n * 2 - 1, size)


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


def ordered(bits: Value) -> Value:
    """Turn a float's bits into a signed integer that has the floats' total order, or turn such an integer back."""
    top = bits.type.bits - 1
    return bits ^ ((bits >> top) & ((1 << top) - 1))


@_TRIDIAGONAL.routine(Vector, I64, I64, Vector)
def bisect(on: Arithmetic, bands: Vector, n: Value, first: Value, values: Vector) -> None:
    """Find a panel's width of the ascending eigenvalues, from number `first` on.

    The eigenvalues below x are as many as the negative pivots of the matrix less x. A pivot of zero makes the next one
    infinite, which leaves that count right. Each bisection decides one bit of the result, so that a small eigenvalue is
    as accurate as the bands allow.
    """
    b, integer = on.b, SIGNED[on.type.bits]
    numbers = on.lanes_from(first)
    lower_bound = b.variable(b.constant(integer, -1 << (integer.bits - 1), on.width))
    with b.loop(0, integer.bits) as step:
        middle = lower_bound.get() + (b.constant(integer, 1) << (integer.bits - 1 - step).to(integer))
        x = ordered(middle).bitcast(on.type)
        pivot, spare = b.variable(bands.get(0) - x), b.variable(numbers.to(integer))
        with b.loop(0, n) as row:
            spare.set(spare.get() + (pivot.get().bitcast(integer) >> (integer.bits - 1)))
            coupling, shifted = bands.get(n + row), bands.get(row + 1) - x
            square = coupling * coupling
            with b.when(square.eq(0), rarely=True):
                pivot.set(1)  # The matrix splits here, and a pivot of zero must not make a NaN.
            pivot.set(shifted - square / pivot.get())
        lower_bound.set(b.select(spare.get() >= 0, middle, lower_bound.get()))
    found = ordered(lower_bound.get()).bitcast(on.type) * bands.get(n * 2 - 1)
    b.store(values.after(first).base, found, numbers < n.to(I32))
