"""Eigenvectors and eigenvalues of Hermitian matrices, by a routine where that suits them and otherwise by loops.

The loops are Jacobi's method in Brent and Luk's parallel order, which keeps a GPU's threads busy.
A Jacobi rotation mixes two rows and the same two columns so that the element that couples them becomes zero. Repeated
rotations drive the matrix to a diagonal of eigenvalues, and their product holds the eigenvectors. Each rotation is
unitary, so rounding errors are not amplified.

Rotations of disjoint pairs are independent, so one step rotates row i against row i + n/2 for every i at once. It then
moves the rows one place, as the players move in a round-robin tournament. After a sweep of n - 1 steps every pair has
met, and the rows are back in their places. Sweeps repeat until the off-diagonal elements are negligible.
"""

import math

import numpy as np

from emitters.hlo.builder import (
    HloArray,
    compare,
    concatenate,
    constant,
    elementwise,
    for_loop,
    operands_of,
    sort,
    where,
    while_loop,
)
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import S32
from emitters.passes.expand import matrix_routines
from emitters.passes.expand.matrices import (
    adjoint,
    as_result,
    as_stack,
    columns,
    diagonal,
    divided,
    empty_result,
    identity_like,
    rows,
    scaled_norm,
    transposed,
)

_MOST_SWEEPS = 100
"""About ten sweeps reach f64's precision. This bound only makes sure that the loop ends."""


def eigh(instruction: Instruction) -> Instruction:
    """Return the eigenvectors, as columns, and the ascending eigenvalues. Only one triangle of the operand is read."""
    # The rest of the configuration is ignored. It may waive the sorting, and allow the iteration to stop early. JAX
    # asks for a tolerance of 1e-6 even in f64, and converging to the type's full precision costs little more.
    lower = instruction.attributes["backend_config"].startswith("1")
    (a,) = map(as_stack, operands_of(instruction))
    if 0 in a.dims:
        return empty_result(instruction)
    a = a if lower else adjoint(a)
    results = matrix_routines.call("eigh", [a]) if matrix_routines.suited(a) else eigh_by_loops(a)
    return as_result(instruction, *results)


def eigh_by_loops(a: HloArray) -> tuple[HloArray, HloArray]:
    batch, n, _ = a.dims
    # Rows are rotated in pairs, so an odd size is padded with a row and a column of zeros.
    even = n + n % 2
    a = a.pad_to((batch, even, even))
    triangle = where(rows(a) > columns(a), a, 0)
    # The diagonal is kept apart, so that its rounding errors never reach the elements that must vanish.
    values, off_diagonal = diagonal(a).real, triangle + adjoint(triangle)
    norm = scaled_norm(concatenate([abs(off_diagonal), values], 2), 1, 2)

    def unfinished(
        sweeps: HloArray, _values: HloArray, off_diagonal: HloArray, _basis: HloArray, negligible: HloArray
    ) -> HloArray:
        large = (abs(off_diagonal) > negligible).reduce("or", False, (0, 1, 2))
        return large.reshape(()) & (sweeps < _MOST_SWEEPS)

    def sweep(
        sweeps: HloArray, values: HloArray, off_diagonal: HloArray, basis: HloArray, _negligible: HloArray
    ) -> list[HloArray]:
        return [sweeps + 1, *for_loop(range(even - 1), _step, [values, off_diagonal, basis])]

    negligible = norm * (float(np.finfo(norm.element.dtype).eps) / n)
    state = [constant(S32, 0), values, off_diagonal, identity_like(a)]
    _, values, _, basis = while_loop(unfinished, sweep, state, [negligible])
    vectors, values = adjoint(basis[:, :n, :n]), transposed(values[:, :n])
    keys = values.broadcast_to(vectors.dims)
    keys, vectors = sort([keys, vectors], 2, lambda a, b: compare(a, b, "LT", total_order=True))
    # A NaN anywhere in a matrix makes its norm NaN, and then all its results are NaN.
    return where(norm.eq(norm), vectors, math.nan), where(norm.eq(norm), keys[:, :1], math.nan)[:, 0]


def _step(_: HloArray, values: HloArray, off_diagonal: HloArray, basis: HloArray) -> list[HloArray]:
    """Rotate each row of the top half against its partner in the bottom half, and move the rows to the next round.

    `values` is the diagonal, and `basis` is the adjoint of the eigenvectors so far.
    """
    half = values.dims[1] // 2
    upper, lower = values[:, :half], values[:, half:]
    coupling = diagonal(off_diagonal[:, :half, half:])
    strength = abs(coupling)
    # Two angles make the coupling zero. This is the tangent of the smaller, which disturbs the other elements least.
    ratio = (lower - upper) / (2 * strength)
    tangent = 1 / (abs(ratio) + elementwise("sqrt", 1 + ratio * ratio))
    tangent = where(strength > 0, where(ratio < 0, -tangent, tangent), 0)
    cosine = elementwise("rsqrt", 1 + tangent * tangent)
    sine = where(strength > 0, divided(coupling, strength), 0) * (tangent * cosine).convert(coupling.element)
    # The rotation is applied in Rutishauser's form, as a correction by the versine, 1 - cosine. Multiplying by a cosine
    # that has rounded to 1 would stretch the vectors.
    versine = (tangent * tangent * cosine * cosine / (1 + cosine)).convert(coupling.element)

    def rotate_rows(x: HloArray) -> HloArray:
        top, bottom = x[:, :half], x[:, half:]
        return _next_round(top - (versine * top + sine * bottom), bottom - (versine * bottom - sine.conj() * top))

    # The rotations make the couplings zero, so those are cleared rather than computed.
    rest = where(abs(rows(basis) - columns(basis)).eq(half), 0, off_diagonal)
    shift = tangent * strength
    return [_next_round(upper - shift, lower + shift), rotate_rows(adjoint(rotate_rows(rest))), rotate_rows(basis)]


def _next_round(top: HloArray, bottom: HloArray) -> HloArray:
    """Return the rows in their next order: the first stays, and the rest move down the top half and up the bottom."""
    if top.dims[1] == 1:
        return concatenate([top, bottom], 1)
    return concatenate([top[:, :1], bottom[:, :1], top[:, 1:-1], bottom[:, 1:], top[:, -1:]], 1)
