"""LAPACK's unblocked algorithms, unrolled into straight-line arithmetic on the scalars of one matrix.

The loops here run in the compiler, and every branch on data is a `select`. Each function overwrites the matrix that
it works on, as its LAPACK routine does.

The factorisations round in the order that OpenBLAS does: they sum the products before they subtract, and multiply by a
pivot's reciprocal. That order decides whether a singular matrix of small integers gets a pivot of exactly zero.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from emitters.hlo.builder import (
    HloArray,
    compare,
    constant,
    elementwise,
    make_complex,
    tuple_shape,
    unpack,
    where,
)
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import S32
from emitters.passes.expand.matrices import divided

Vector: TypeAlias = list[HloArray]
Matrix: TypeAlias = list[Vector]
"""The rows of a matrix, in which each element is a scalar."""

JACOBI_ROTATIONS: Mapping[int, Sequence[tuple[int, int]]] = {2: [(1, 0)], 3: [(1, 0), (2, 0), (2, 1)] * 5}
"""For each size of matrix, the elements that are rotated to zero in turn.

One rotation diagonalises a 2x2 matrix. Convergence is quadratic: in trials, four sweeps take any 3x3 matrix to
f64's precision, and the fifth is a margin. A matrix that still had not converged would be reported in `info`.
"""


def cholesky(a: Matrix) -> HloArray:
    """Replace the lower triangle by its Cholesky factor, and return `info`, as `potf2` does.

    Unless `info` is zero, the triangle means nothing. A NaN on the factor's diagonal is a failure too.
    """
    failures = []
    for j, row in enumerate(a):
        conjugates = [x.conj() for x in row[:j]]
        square = _minus_dot(row[j].real, _parts(row[:j]), _parts(row[:j]))
        failures.append(~(square > 0))
        root = elementwise("sqrt", square)
        row[j], reciprocal = root.convert(row[j].element), 1 / root
        for later in a[j + 1 :]:
            later[j] = _scaled(_minus_dot(later[j], later[:j], conjugates), reciprocal)
    return _first_of(failures)


def substitute(a: Matrix, b: Vector, *, lower: bool, unit_diagonal: bool) -> None:
    """Replace `b` by the x with a x = b, reading only one triangle of `a`."""
    order = range(len(b)) if lower else range(len(b))[::-1]
    for step, j in enumerate(order):
        if not unit_diagonal:
            b[j] = b[j] / a[j][j]
        for i in order[step + 1 :]:
            b[i] = b[i] - a[i][j] * b[j]


def lu(a: Matrix) -> tuple[Vector, HloArray]:
    """Replace `a` by L and U, and return the pivots' rows, which count from 1, and `info`, as `getf2` does."""
    pivots, failures = [], []
    for j in range(len(a[0])):
        for i, row in enumerate(a):
            row[j] = _minus_dot(row[j], row[: min(i, j)], [above[j] for above in a[: min(i, j)]])
        if j >= len(a):
            continue
        pivot, size = _largest([row[j] for row in a[j:]], first=j + 1)
        for i in range(j + 1, len(a)):
            is_chosen = pivot.eq(i + 1)
            a[j], a[i] = _either(is_chosen, a[i], a[j]), _either(is_chosen, a[j], a[i])
        # A pivot of zero leaves its column as it is. So does a subnormal pivot, whose reciprocal could overflow.
        reciprocal = where(size >= float(np.finfo(size.element.dtype).tiny), 1 / a[j][j], 1)
        for row in a[j + 1 :]:
            row[j] = row[j] * reciprocal
        pivots.append(pivot)
        failures.append(size.eq(0))
    return pivots, _first_of(failures)


def qr(a: Matrix) -> Vector:
    """Replace `a` by R and the vectors of its Householder reflectors, and return their taus, as `geqr2` does."""
    taus = []
    for j in range(min(len(a), len(a[0]))):
        tau, column = _reflector([row[j] for row in a[j:]])
        for row, element in zip(a[j:], column):
            row[j] = element
        _reflect_later_columns(a, j, tau.conj())
        taus.append(tau)
    return taus


def householder_product(a: Matrix, taus: Vector) -> None:
    """Replace the reflectors' vectors in `a` by the leading columns of the reflectors' product, as `org2r` does."""
    element = a[0][0].element
    for i, row in enumerate(a):
        row[len(taus) :] = [constant(element, int(i == j)) for j in range(len(taus), len(row))]
    for j, tau in reversed(list(enumerate(taus))):
        _reflect_later_columns(a, j, tau)
        for i, row in enumerate(a):
            row[j] = constant(element, 0) if i < j else 1 - tau if i == j else -tau * row[j]


def eigenvalues(a: Matrix) -> tuple[Vector, HloArray]:
    """Return the ascending eigenvalues of a real symmetric matrix, given its lower triangle, and `info`.

    This is Jacobi's method, which unlike LAPACK's needs no branches. A matrix that is not finite gives all NaN.
    """
    n, eps = len(a), float(np.finfo(a[0][0].element.dtype).eps)
    norm = _maximum(abs(a[i][j]) for i in range(n) for j in range(i + 1))
    for q, p in JACOBI_ROTATIONS[n]:
        _rotate(a, p, q, negligible=norm * eps**2)
    values = [a[i][i] for i in range(n)]
    for i, j in itertools.combinations(range(n), 2):
        values[i], values[j] = (elementwise(extreme, values[i], values[j]) for extreme in ("minimum", "maximum"))
    is_unfinished = _maximum(abs(a[i][j]) for i in range(n) for j in range(i)) > norm * eps
    return [where(norm < math.inf, value, math.nan) for value in values], _first_of([is_unfinished])


def _rotate(a: Matrix, p: int, q: int, negligible: HloArray) -> None:
    """Rotate the rows and columns p < q of a symmetric matrix's lower triangle, so that a[q][p] becomes zero."""
    coupling = a[q][p]
    # Two angles make the coupling zero. This is the tangent of the smaller, which disturbs the other elements least.
    ratio = (0.5 * a[q][q] - 0.5 * a[p][p]) / coupling
    root = elementwise("sqrt", 1 + ratio * ratio)
    # A negligible coupling is dropped, or it would go on shrinking into the subnormal numbers, which are slow.
    tangent = where(abs(coupling) > negligible, 1 / (ratio + where(ratio < 0, -root, root)), 0)
    a[p][p], a[q][q], a[q][p] = a[p][p] - tangent * coupling, a[q][q] + tangent * coupling, constant(root.element, 0)
    cosine = elementwise("rsqrt", 1 + tangent * tangent)
    for r in set(range(len(a))) - {p, q}:
        x, y = a[max(r, p)][min(r, p)], a[max(r, q)][min(r, q)]
        a[max(r, p)][min(r, p)], a[max(r, q)][min(r, q)] = cosine * (x - tangent * y), cosine * (y + tangent * x)


def _reflector(column: Vector) -> tuple[HloArray, Vector]:
    """Return the tau of the reflector that zeroes `column` after its first element, and what `larfg` stores there.

    That is beta, which the first element becomes, followed by the reflector's vector without its leading 1.
    """
    (alpha, *tail), parts = column, _parts(column)
    if len(parts) == 1:
        return constant(alpha.element, 0), column
    is_reduced = functools.reduce(operator.and_, (part.eq(0) for part in parts[1:]))
    # Dividing by the largest part first keeps the squares in range.
    largest = _maximum(map(abs, parts))
    ratios = [part / largest for part in parts]
    norm = largest * elementwise("sqrt", _dot(ratios, ratios))
    # Beta's sign is the opposite of alpha's, even if alpha is a zero, so their difference cannot cancel.
    beta = where(compare(alpha.real, 0, "LT", total_order=True), norm, -norm)
    gap = alpha - beta.convert(alpha.element)
    stored = [beta.convert(alpha.element), *(x / gap for x in tail)]
    return where(is_reduced, 0, divided(-gap, beta)), _either(is_reduced, column, stored)


def _reflect_later_columns(a: Matrix, j: int, tau: HloArray) -> None:
    """Multiply the columns after `j` by I - tau v vᴴ, where v is a 1 in row `j` followed by column `j` below it."""
    top, *below = a[j:]
    conjugates, is_identity = [row[j].conj() for row in below], tau.eq(0)
    for k in range(j + 1, len(top)):
        projection = sum((v * row[k] for v, row in zip(conjugates, below)), top[k])
        weight = where(is_identity, 0, tau * projection)  # The identity must not turn an infinity into NaN.
        top[k] = top[k] - weight
        for row in below:
            row[k] = row[k] - weight * row[j]


def _largest(candidates: Vector, first: int) -> tuple[HloArray, HloArray]:
    """Return the number of the first of the largest candidates, counting from `first`, and its size.

    As in the BLAS's `iamax`, the size of a complex number is |re| + |im|.
    """
    size, *others = (_total(map(abs, _parts([x]))) for x in candidates)
    chosen = constant(S32, first)
    for number, other in enumerate(others, first + 1):
        is_larger = other > size
        chosen, size = where(is_larger, number, chosen), where(is_larger, other, size)
    return chosen, size


def _first_of(conditions: Vector) -> HloArray:
    """Return the number of the first condition that holds, counting from 1, or 0 if none does."""
    first = constant(S32, 0)
    for number in range(len(conditions), 0, -1):
        first = where(conditions[number - 1], number, first)
    return first


def _minus_dot(x: HloArray, left: Vector, right: Vector) -> HloArray:
    """Return `x` less a dot product, which is rounded before it is subtracted."""
    if not left:
        return x
    total = _dot(left, right)
    if len(left) == 1:  # A barrier keeps the one multiplication from being contracted with the subtraction.
        (total,) = unpack(Instruction("opt-barrier", tuple_shape([total]), (total.instruction,)))
    return x - total


def _dot(left: Vector, right: Vector) -> HloArray:
    # Of two products that are added, the left one is contracted, so this order rounds only the first product.
    return functools.reduce(lambda total, product: product + total, (x * y for x, y in zip(left, right)))


def _total(terms: Iterable[HloArray]) -> HloArray:
    return functools.reduce(operator.add, terms)


def _maximum(terms: Iterable[HloArray]) -> HloArray:
    return functools.reduce(functools.partial(elementwise, "maximum"), terms)


def _either(condition: HloArray, on_true: Vector, on_false: Vector) -> Vector:
    return [where(condition, yes, no) for yes, no in zip(on_true, on_false)]


def _parts(numbers: Sequence[HloArray]) -> Vector:
    """Return the real numbers that `numbers` are made of, which are two for each complex one."""
    return [part for x in numbers for part in ((x.real, x.imag) if x.element.is_complex else (x,))]


def _scaled(x: HloArray, real: HloArray) -> HloArray:
    return make_complex(x.real * real, x.imag * real) if x.element.is_complex else x * real
