"""Triangular solves by blocked forward substitution, and the blocked Cholesky factorisation.

Both find their result a block of rows at a time. One dot subtracts the contribution of all the earlier blocks, and an
inner loop then finishes the block row by row. The result starts as zeros, so that dot can run over all the rows, known
or not. No block is inverted, so both are as stable as the row-by-row algorithms.
"""

import math

from emitters.hlo.builder import HloArray, dot, elementwise, for_loop, full, operands_of, where
from emitters.hlo.module import Instruction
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
    """Solve any variant by transposing and reversing it into a lower-triangular solve from the left."""
    if instruction.array.size == 0:
        return empty_result(instruction)
    a, b = map(as_stack, operands_of(instruction))
    options = instruction.attributes
    lower, left_side = options["lower"], options["left_side"]
    if options["transpose_a"] == "ADJOINT":
        a = a.conj()
    # A solve from the right, x a = b, is aᵀ xᵀ = bᵀ. That transposition and a requested one cancel.
    if (options["transpose_a"] != "NO_TRANSPOSE") == left_side:
        a, lower = transposed(a), not lower
    if not left_side:
        b = transposed(b)
    if lower:
        x = solve_lower(a, b, options["unit_diagonal"])
    else:
        # Reversing both the rows and the columns of an upper triangle makes it a lower one.
        x = solve_lower(a.reverse(1, 2), b.reverse(1), options["unit_diagonal"]).reverse(1)
    return as_result(instruction, x if left_side else transposed(x))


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
    factor = transposed(_upper_factor(transposed(a))) if instruction.attributes["lower"] else _upper_factor(a)
    definite = (diagonal(factor).real > 0).reduce("and", True, (1, 2))
    return as_result(instruction, where(definite, factor, math.nan))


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
