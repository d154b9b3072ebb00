"""The shape rules of `factorize` and `matrix-routine`, the internal operations on stacks of real matrices.

Each names a `routine`. These are their operands and results, with the batch dimension left out and k = min(m, n):

    factorize, in place
        cholesky                a[n, n], status             only the lower triangle is read and written
        lu                      a[m, n], status             k pivots and a permutation of m rows follow the status
        qr                      a[m, n], status, taus[k]
    matrix-routine
        solve                   a[n, n], b[n, k]            -> x[n, k], where a x = b
        householder-product     a[m, n], taus[k]            -> q[m, n]
                                a[m, n], taus[k], c[s, r]   -> Q cᵀ[m, s], where rows of zeros extend cᵀ
        tridiagonal-solve       three bands[n], b[n, k]     -> x[n, k], info[]
        eigh                    a[n, n]                     -> vectors[n, n], values[n], from the lower triangle
        tridiagonalize          a[n, n]                     -> bands[2 n], likewise
        bisect                  bands[2 n]                  -> values[n]

The status and the taus start as zeros. A `solve` has `flags`: "upper" and "unit" describe the triangle of a, and
"transposed-a" and "transposed-b" say that a, or both b and x, are stored as their transposes.
"""

import enum

from emitters.hlo.module import Instruction
from emitters.hlo.rules.checks import arrays, expect, require
from emitters.hlo.shapes import F32, F64, S32, ArrayShape, Shape, TupleShape


class Status(enum.IntEnum):
    """The first words of a factorisation's status."""

    INFO = 0
    """The first column whose pivot fails, counting from 1, or else zero."""
    CLAIMED = 1
    """This word and the next are for the threads that share the work."""
    FINISHED = 2


def status_words(routine: str, m: int, n: int) -> int:
    return len(Status) + (min(m, n) + m if routine == "lu" else 0)


def _first_operand(instruction: Instruction) -> ArrayShape:
    first = arrays(instruction)[0]
    require(first.element in (F32, F64) and first.size, "{} must be f32 or f64, and not empty", first)
    return first


def factorize(instruction: Instruction) -> Shape:
    a, routine = _first_operand(instruction), instruction.attributes["routine"]
    batch, m, n = a.dims
    require(routine in ("lu", "qr") or (routine == "cholesky" and m == n), "{} cannot factorise {}", routine, a)
    taus = [ArrayShape(a.element, (batch, min(m, n)))] if routine == "qr" else []
    shape = TupleShape((a, ArrayShape(S32, (batch, status_words(routine, m, n))), *taus))
    expect(TupleShape(tuple(arrays(instruction))), shape, "the operands")
    return shape


def matrix_routine(instruction: Instruction) -> Shape:
    first, routine = _first_operand(instruction), instruction.attributes["routine"]
    batch, is_transposed = first.dims[0], "transposed-b" in instruction.attributes["flags"]
    results: list[tuple[int, ...]] = []
    match routine, [operand.dims[1:] for operand in arrays(instruction)]:
        case "solve", [(m, n), (rows, columns)] if m == n == (columns if is_transposed else rows):
            results = [(rows, columns)]
        case "householder-product", [(m, n), (k,)] if m >= n >= k:
            results = [(m, n)]
        case "householder-product", [(m, n), (k,), (columns, rows)] if m >= n >= k and m >= rows:
            results = [(m, columns)]
        case "tridiagonal-solve", [*bands, (n, k)] if bands == [(n,)] * 3:
            results = [(n, k)]
        case "eigh", [(m, n)] if m == n:
            results = [(n, n), (n,)]
        case "tridiagonalize", [(m, n)] if m == n:
            results = [(2 * n,)]
        case "bisect", [(size,)]:
            results = [(size // 2,)]
    is_alike = all(operand.element is first.element and operand.dims[0] == batch for operand in arrays(instruction))
    require(results and is_alike, "{} cannot take these operands", routine)
    info = [ArrayShape(S32, (batch,))] if routine == "tridiagonal-solve" else []
    return TupleShape((*(ArrayShape(first.element, (batch, *dims)) for dims in results), *info))
