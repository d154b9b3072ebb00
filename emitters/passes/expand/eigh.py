"""Eigenvectors and eigenvalues of Hermitian matrices, by Jacobi's method in Brent and Luk's parallel order.

A step rotates row i against row i + n/2, for every i at once, and then moves the rows one place round a tournament
table. After a sweep of n - 1 steps every pair has met, and the rows are back in their places.
"""

import math

import numpy as np

from emitters.hlo.builder import (
    Array,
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
from emitters.passes.expand.matrices import (
    adjoint,
    as_result,
    as_stack,
    columns,
    diagonal,
    divided,
    empty_result,
    rows,
    scaled_norm,
    transposed,
)


def eigh(instruction: Instruction) -> Instruction:
    # The tolerance, which comes last, is ignored: JAX asks for 1e-6 even in f64, and the rest costs about a sweep.
    lower, ascending, most_sweeps = map(int, instruction.attributes["backend_config"].split(",")[:3])
    (a,) = map(as_stack, operands_of(instruction))
    if 0 in a.dims:
        return empty_result(instruction)
    batch, n, _ = a.dims
    even = n + n % 2
    a = a.pad_to((batch, even, even))
    triangle = where(rows(a) > columns(a) if lower else rows(a) < columns(a), a, 0)
    # The diagonal is kept apart, so that its rounding errors never reach the elements that must vanish.
    values, off_diagonal = diagonal(a).real, triangle + adjoint(triangle)
    norm = scaled_norm(concatenate([abs(off_diagonal), values], 2), 1, 2)

    def unfinished(sweeps: Array, _values: Array, off_diagonal: Array, _basis: Array, negligible: Array) -> Array:
        large = (abs(off_diagonal) > negligible).reduce("or", False, (0, 1, 2))
        return large.reshape(()) & (sweeps < most_sweeps)

    def sweep(sweeps: Array, values: Array, off_diagonal: Array, basis: Array, _negligible: Array) -> list[Array]:
        return [sweeps + 1, *for_loop(range(even - 1), _step, [values, off_diagonal, basis])]

    state = [constant(S32, 0), values, off_diagonal, rows(a).eq(columns(a)).convert(a.element)]
    _, values, _, basis = while_loop(unfinished, sweep, state, [norm * (float(np.finfo(norm.element.dtype).eps) / n)])
    vectors, values = adjoint(basis[:, :n, :n]), transposed(values[:, :n])
    if ascending:
        keys = values.broadcast_to(vectors.dims)
        keys, vectors = sort([keys, vectors], 2, lambda a, b: compare(a, b, "LT", total_order=True))
        values = keys[:, :1]
    return as_result(instruction, *(where(norm.eq(norm), result, math.nan) for result in (vectors, values)))


def _step(_: Array, values: Array, off_diagonal: Array, basis: Array) -> list[Array]:
    """`basis` is the adjoint of the eigenvectors so far."""
    half = values.dims[1] // 2
    upper, lower = values[:, :half], values[:, half:]
    coupling = diagonal(off_diagonal[:, :half, half:])
    strength = abs(coupling)
    # The tangent of the smaller of the two angles that annihilate the coupling.
    ratio = (lower - upper) / (2 * strength)
    tangent = 1 / (abs(ratio) + elementwise("sqrt", 1 + ratio * ratio))
    tangent = where(strength > 0, where(ratio < 0, -tangent, tangent), 0)
    cosine = elementwise("rsqrt", 1 + tangent * tangent)
    sine = where(strength > 0, divided(coupling, strength), 0) * (tangent * cosine).convert(coupling.element)
    # Rutishauser's form, with 1 - cosine computed from the sine: a cosine that rounds to 1 would stretch the vectors.
    versine = (tangent * tangent * cosine * cosine / (1 + cosine)).convert(coupling.element)

    def rotate_rows(x: Array) -> Array:
        top, bottom = x[:, :half], x[:, half:]
        return _next_round(top - (versine * top + sine * bottom), bottom - (versine * bottom - sine.conj() * top))

    rest = where(abs(rows(basis) - columns(basis)).eq(half), 0, off_diagonal)
    shift = tangent * strength
    return [_next_round(upper - shift, lower + shift), rotate_rows(adjoint(rotate_rows(rest))), rotate_rows(basis)]


def _next_round(top: Array, bottom: Array) -> Array:
    """The first row stays, and the others move down the top half and up the bottom half."""
    if top.dims[1] == 1:
        return concatenate([top, bottom], 1)
    return concatenate([top[:, :1], bottom[:, :1], top[:, 1:-1], bottom[:, 1:], top[:, -1:]], 1)
