"""Triangular solves and the Cholesky factorisation, as routines where those suit them and otherwise as blocked loops.

The loops find their result a block of rows at a time. One dot subtracts the contribution of all the earlier blocks, and
an inner loop then finishes the block row by row. The result starts as zeros, so that dot can run over all the rows,
known or not. No block is inverted, so both are as stable as the row-by-row algorithms.
"""

import math

from emitters.hlo.builder import HloArray, dot, elementwise, for_loop, full, operands_of, where
from emitters.hlo.module import Instruction
from emitters.passes.expand import matrix_routines
from emitters.passes.expand.matrices import (
    as_result,
    as_stack,
    blocks,
    columns,
    diagonal,
    divided,
    empty_result,
    pad_with_identity,
    rows,
    transposed,
)


def triangular_solve(instruction: Instruction) -> Instruction:
    if instruction.array.size == 0:
        return empty_result(instruction)
    a, b = map(as_stack, operands_of(instruction))
    options = instruction.attributes
    a = a.conj() if options["transpose_a"] == "ADJOINT" else a
    variant = {name: options[name] for name in ("left_side", "lower", "unit_diagonal")}
    return as_result(instruction, solve(a, b, transpose=options["transpose_a"] != "NO_TRANSPOSE", **variant))


def solve(a: HloArray, b: HloArray, *, transpose: bool, left_side: bool, lower: bool, unit_diagonal: bool) -> HloArray:
    """Solve any variant by transposing it into a solve from the left."""
    # A solve from the right, x a = b, is aᵀ xᵀ = bᵀ. That transposition and a requested one cancel.
    if transpose == left_side:
        a, lower = transposed(a), not lower
    from_left = matrix_routines.solve if matrix_routines.suited(a) else solve_by_loops
    x = from_left(a, b if left_side else transposed(b), lower=lower, unit_diagonal=unit_diagonal)
    return x if left_side else transposed(x)


def solve_by_loops(a: HloArray, b: HloArray, *, lower: bool, unit_diagonal: bool) -> HloArray:
    if lower:
        return solve_lower(a, b, unit_diagonal)
    # Reversing both the rows and the columns of an upper triangle makes it a lower one.
    return solve_lower(a.reverse(1, 2), b.reverse(1), unit_diagonal).reverse(1)


def solve_lower(a: HloArray, b: HloArray, unit_diagonal: bool) -> HloArray:
    """Return the x with a x = b, by forward substitution. Only the lower triangle of `a` is read."""
    batch, n, width = b.dims
    starts = blocks(n)
    size = starts.step

    def solve_row(row: HloArray, x: HloArray, below: HloArray, pivots: HloArray, b: HloArray) -> list[HloArray]:
        remainder = b.read(1, row) - (transposed(below.read(1, row)) * x).sum(1)
        return [x.write(1, row, remainder if unit_diagonal else remainder / pivots.read(1, row))]

    def solve_block(start: HloArray, x: HloArray, below: HloArray, pivots: HloArray, b: HloArray) -> list[HloArray]:
        band, remainder = below.read(1, start, size), b.read(1, start, size)
        if len(starts) > 1:
            remainder = remainder - band @ x
        fixed = [band.read(2, start, size), pivots.read(1, start, size), remainder]
        (block,) = for_loop(range(size), solve_row, [full(b.element, remainder.dims, 0)], fixed)
        return [x.write(1, start, block)]

    a, b = pad_with_identity(a, starts.stop), b.pad_to((batch, starts.stop, width))
    below = where(columns(a) < rows(a), a, 0)
    (x,) = for_loop(starts, solve_block, [full(b.element, b.dims, 0)], [below, diagonal(a), b])
    return x[:, :n]


def cholesky(instruction: Instruction) -> Instruction:
    """Return the factor, with zeros in its other triangle. A matrix that is not positive definite gives all NaN."""
    if instruction.array.size == 0:
        return empty_result(instruction)
    (a,) = map(as_stack, operands_of(instruction))
    # The upper factor of a Hermitian matrix is the transpose of the lower factor of its transpose.
    a = a if instruction.attributes["lower"] else transposed(a)
    if matrix_routines.suited(a):
        packed, info = matrix_routines.cholesky(a)
        factor, definite = where(rows(a) >= columns(a), packed, 0), info.eq(0)[:, None, None]
    else:
        factor = cholesky_by_loops(a)
        definite = (diagonal(factor).real > 0).reduce("and", True, (1, 2))
    factor = where(definite, factor, math.nan)
    return as_result(instruction, factor if instruction.attributes["lower"] else transposed(factor))


def cholesky_by_loops(a: HloArray) -> HloArray:
    """Return the lower factor. Its diagonal is positive only if `a` is positive definite."""
    return transposed(_upper_factor(transposed(a)))


def _upper_factor(a: HloArray) -> HloArray:
    """Return the upper-triangular U with Uᴴ U = a.

    Row j follows from the rows above it: u[j, j] * u[j] = a[j] - Σ conj(u[i, j]) * u[i], where the sum is over i < j.
    """
    n = a.dims[1]
    starts = blocks(n)
    size = starts.step

    def factor_row(row: HloArray, u: HloArray, a: HloArray, start: HloArray) -> list[HloArray]:
        column = start + row
        remainder = a.read(1, row) - (u.read(2, column).conj() * u).sum(1)
        pivot = elementwise("sqrt", remainder.read(2, column).real)
        right = where(columns(remainder) > column, divided(remainder, pivot), 0)
        return [u.write(1, row, where(columns(remainder).eq(column), pivot.convert(u.element), right))]

    def factor_block(start: HloArray, u: HloArray, a: HloArray) -> list[HloArray]:
        band = a.read(1, start, size)
        if len(starts) > 1:
            band = band - dot(u.read(2, start, size).conj(), u, (1, 1), batch=1)
        (block,) = for_loop(range(size), factor_row, [full(a.element, band.dims, 0)], [band, start])
        return [u.write(1, start, block)]

    a = pad_with_identity(a, starts.stop)
    (u,) = for_loop(starts, factor_block, [full(a.element, a.dims, 0)], [a])
    return u[:, :n, :n]
