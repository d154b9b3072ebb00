"""The interfaces of the LAPACK routines that can be replaced, as jaxlib's FFI targets present them.

A call is replaced only if all of it is understood: its target, its attributes, and the shape and layout of each array.
Any other call is left to the library, which also reports what is wrong with it.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from emitters.hlo.builder import HloArray, full, operands_of
from emitters.hlo.external_calls import CallSite
from emitters.hlo.module import Instruction
from emitters.passes.expand import matrix_routines
from emitters.passes.expand.lapack import algorithms, blocked
from emitters.passes.expand.lapack.batches import BatchMap
from emitters.passes.expand.lapack.costs import Calls, Work, is_worth_a_routine, is_worth_inlining
from emitters.passes.expand.matrices import as_result, transposed
from emitters.passes.expand.triangular import solve
from hlokiln.format.imports import Import, ImportedArray

_TARGET = re.compile(r"lapack_([sdcz])([a-z]+)_ffi")
_FLAG = re.compile(r"\s*(\w+) = (\d{2}) : ui8\s*", re.ASCII)
_DTYPES = {"s": "f32", "d": "f64", "c": "c64", "z": "c128"}
_FEWEST_TRIDIAGONAL_SYSTEMS = 4
"""Our tridiagonal solve gains only by having several matrices, or several right-hand sides, in its lanes."""
_MOST_ROWS_OF_ITERATED_SVD = 25
"""LAPACK finds so small an SVD by iteration alone, and a change in rounding then often flips the vectors' signs."""

_Compute: TypeAlias = Callable[..., Sequence[HloArray]]
"""Returns a call's results, given its operands. All have exactly one batch dimension."""


class _Routine(NamedTuple):
    """One routine, for one size of matrix. An array's shape is given without its batch dimensions."""

    operands: Sequence[tuple[int, ...]]
    results: Sequence[tuple[int, ...]]
    """The results that have the type of the operands."""
    integer_results: Sequence[tuple[int, ...]]
    """The results that follow those, which are the pivots and `info`."""
    work: Work
    unrolled: _Compute | None
    blocked: _Compute
    """The computation by our own routines, which take only real matrices."""
    omitted: Sequence[int] = ()
    """The results that the computations leave out. A call that needs one is left to the library."""
    cheaper_call: _Compute | None = None
    """The computation by another call of the library, which skips the omitted results."""


def expand_if_faster(call: Instruction) -> Instruction:
    """Return the results of an external call as HLO, or the call itself if the library should make it."""
    site: CallSite = call.attributes["site"]
    callee = site.callee
    target = _TARGET.fullmatch(callee.target)
    if not target or callee.has_side_effect or not callee.operands:
        return call
    dtype, batch = _DTYPES[target[1]], max((operand.shape[:-2] for operand in callee.operands), key=len)
    is_complex, count = dtype.startswith("c"), math.prod(batch)
    shapes = [operand.shape[len(batch) :] for operand in callee.operands]
    routine = _routine(target[2], is_complex, _flags(callee.attributes), shapes, count)
    if routine is None or not count or not _has_interface(callee, routine, dtype, batch):
        return call
    if any(site.results_read is None or number in site.results_read for number in routine.omitted):
        return call
    compute = _choose(routine, is_complex, Calls(count, site.is_in_loop))
    if compute is None:
        return call
    stacks = [operand.reshape((count, *shape)) for operand, shape in zip(operands_of(call), shapes)]
    results = list(compute(*stacks))
    for number in routine.omitted:
        results.insert(number, full(stacks[0].element, callee.results[number].shape, 0))
    return as_result(call, *results)


def _choose(routine: _Routine, is_complex: bool, calls: Calls) -> _Compute | None:
    work = routine.work.on_complex_numbers() if is_complex else routine.work
    if routine.unrolled and is_worth_inlining(work, calls, has_routine=not is_complex):
        return routine.unrolled
    if not is_complex and is_worth_a_routine(work, calls):
        return routine.blocked
    return routine.cheaper_call


def _flags(attributes: str) -> Mapping[str, str] | None:
    """Return LAPACK's one-letter arguments, from text like `{uplo = 76 : ui8}`, or None if it holds anything else."""
    entries = attributes.removeprefix("{").removesuffix("}")
    matches = [_FLAG.fullmatch(entry) for entry in entries.split(",")] if entries else []
    flags = {match[1]: chr(int(match[2])) for match in matches if match}
    return flags if len(flags) == len(matches) else None


def _routine(
    name: str, is_complex: bool, flags: Mapping[str, str] | None, shapes: list[tuple[int, ...]], count: int
) -> _Routine | None:
    if flags is None or any(0 in shape for shape in shapes):
        return None
    match name, shapes, flags:
        case "potrf", [(n, _)], {"uplo": "L" | "U" as uplo, **others} if not others:
            return _potrf(n, lower=uplo == "L")
        case "trsm", [_, (m, n)], {
            "side": "L" | "R" as side,
            "uplo": "L" | "U" as uplo,
            "trans_x": "N" | "T" | "C" as transposition,
            "diag": "N" | "U" as diag,
            **others,
        } if not others:
            return _trsm(m, n, transposition, left_side=side == "L", lower=uplo == "L", unit_diagonal=diag == "U")
        case "getrf", [(m, n)], _ if not flags:
            return _getrf(m, n)
        case "geqrf", [(m, n)], _ if not flags:
            return _geqrf(m, n)
        case "syevd", [(n, _)], {"mode": "N" | "V" as mode, "uplo": "L" | "U" as uplo, **others} if not others:
            return None if is_complex else _syevd(n, mode, lower=uplo == "L")
        case "gtsv", [_, _, _, (n, k)], _ if not flags and max(count, k) >= _FEWEST_TRIDIAGONAL_SYSTEMS:
            return _gtsv(n, k)
        case "gesdd", [(m, n)], {"mode": "N" | "S" | "A" as mode, **others} if not others:
            return None if is_complex else _gesdd(m, n, mode)
        case _, [(m, n), (k,)], _ if name == ("ungqr" if is_complex else "orgqr") and not flags and m >= n >= k:
            return _orgqr(m, n, k)
    return None


def _has_interface(callee: Import, routine: _Routine, dtype: str, batch: tuple[int, ...]) -> bool:
    """Return whether the call's arrays are the routine's, with each matrix in LAPACK's column-major layout."""

    def arrays(dtype: str, shapes: Sequence[tuple[int, ...]]) -> tuple[ImportedArray, ...]:
        return tuple(
            ImportedArray(dtype, batch + shape, (*range(len(batch)), *reversed(range(len(batch), len(batch + shape)))))
            for shape in shapes
        )

    results = arrays(dtype, routine.results) + arrays("s32", routine.integer_results)
    computed = [number for number in range(len(results)) if number not in routine.omitted]
    has_results = len(callee.results) == len(results) and all(callee.results[n] == results[n] for n in computed)
    return has_results and callee.operands == arrays(dtype, routine.operands)


def _potrf(n: int, *, lower: bool) -> _Routine:
    def compute(a: HloArray) -> list[HloArray]:
        batch = BatchMap(a.dims[0])
        # The upper factor of a Hermitian matrix is the transpose of the lower factor of its transpose.
        matrix = batch.matrix(a if lower else transposed(a))
        info = algorithms.cholesky(matrix)
        factor, infos = batch.results(matrix, info)
        return [factor if lower else transposed(factor), infos]

    work = Work(150 * n, n**3 // 3 + 8 * n, n * n, n**3 // 6)
    return _Routine([(n, n)], [(n, n)], [()], work, compute, partial(blocked.potrf, lower=lower))


def _trsm(m: int, n: int, transposition: str, *, left_side: bool, lower: bool, unit_diagonal: bool) -> _Routine:
    size, systems = (m, n) if left_side else (n, m)
    # A solve from the right, x a = b, is aᵀ xᵀ = bᵀ. That transposition and a requested one cancel.
    is_transposed = (transposition != "N") == left_side

    def compute(a: HloArray, b: HloArray) -> list[HloArray]:
        a = a.conj() if transposition == "C" else a
        a = transposed(a) if is_transposed else a
        b = transposed(b) if left_side else b
        # Each right-hand side is a point of the map, so the code's size does not depend on how many there are. The
        # longer of the map's axes comes last, where the lanes store their results side by side.
        order, a = ((0, 1, 2), a[:, None]) if systems > a.dims[0] else ((1, 0, 2), a[None])
        b = b.transpose(order)
        batch = BatchMap(*b.dims[:2])
        vector = batch.vector(b)
        algorithms.substitute(batch.matrix(a), vector, lower=lower != is_transposed, unit_diagonal=unit_diagonal)
        x = batch.results(vector)[0].transpose(order)
        return [transposed(x) if left_side else x]

    def by_routines(a: HloArray, b: HloArray) -> list[HloArray]:
        transpose = transposition != "N"
        return [solve(a, b, transpose=transpose, left_side=left_side, lower=lower, unit_diagonal=unit_diagonal)]

    products = size * size * max(systems, 8) // 2  # With a few right-hand sides, reading the triangle takes the time.
    work = Work(300 + 50 * size, size * size, size * (size + 3) // 2, products, repeats=systems)
    return _Routine([(size, size), (m, n)], [(m, n)], [], work, compute, by_routines)


def _getrf(m: int, n: int) -> _Routine:
    def compute(a: HloArray) -> list[HloArray]:
        batch = BatchMap(a.dims[0])
        matrix = batch.matrix(a)
        pivots, info = algorithms.lu(matrix)
        return batch.results(matrix, pivots, info)

    k = min(m, n)
    # Exchanging rows by selection takes more operations than the arithmetic does.
    work = Work(250 * n, 2 * m * (n + 2) * k, m * n, m * n * k // 3, shape=(m, n))
    return _Routine([(m, n)], [(m, n)], [(k,), ()], work, compute, blocked.getrf)


def _geqrf(m: int, n: int) -> _Routine:
    def compute(a: HloArray) -> list[HloArray]:
        batch = BatchMap(a.dims[0])
        matrix = batch.matrix(a)
        taus = algorithms.qr(matrix)
        return batch.results(matrix, taus)

    k = min(m, n)
    work = Work(700 * k, 2 * m * (n + 4) * k, m * n, 2 * m * n * k, shape=(m, n))
    return _Routine([(m, n)], [(m, n), (k,)], [], work, compute, matrix_routines.qr)


def _orgqr(m: int, n: int, k: int) -> _Routine:
    def compute(a: HloArray, taus: HloArray) -> list[HloArray]:
        batch = BatchMap(a.dims[0])
        matrix = batch.matrix(a)
        algorithms.householder_product(matrix, batch.vector(taus))
        return batch.results(matrix)

    work = Work(500 * k, 2 * m * n * k, m * n, 2 * m * n * k, shape=(m, n))
    return _Routine([(m, n), (k,)], [(m, n)], [], work, compute, blocked.orgqr)


def _syevd(n: int, mode: str, *, lower: bool) -> _Routine:
    """Only eigenvalues are computed. The signs of LAPACK's eigenvectors depend on the course of its own iteration."""

    def compute(a: HloArray) -> list[HloArray]:
        batch = BatchMap(a.dims[0])
        return batch.results(*algorithms.eigenvalues(batch.matrix(a if lower else transposed(a))))

    rotations = algorithms.JACOBI_ROTATIONS.get(n, ())
    work = Work(800 * n + 150 * n * n, 35 * len(rotations), n * n, 4 * n**3)
    unrolled, by_routines = compute if rotations else None, partial(blocked.syevd, lower=lower)
    cheaper_call = partial(blocked.library_eigenvalues, lower=lower) if mode == "V" else None
    return _Routine([(n, n)], [(n, n), (n,)], [()], work, unrolled, by_routines, [0], cheaper_call)


def _gtsv(n: int, k: int) -> _Routine:
    bands, work = [(n,)] * 3, Work(100 + 20 * n * (k + 1), 0, 0, 0)
    return _Routine([*bands, (n, k)], [*bands, (n, k)], [()], work, None, blocked.gtsv, [0, 1, 2])


def _gesdd(m: int, n: int, mode: str) -> _Routine | None:
    """Only the QR factorisation is ours, with which LAPACK too begins if one side is nearly twice the other."""
    k = min(m, n)
    if max(m, n) < k * 11 // 6 or k <= _MOST_ROWS_OF_ITERATED_SVD:
        return None
    factors = [(m, m), (n, n)] if mode == "A" else [(m, k), (k, n)]
    work = Work(1200 * k, 0, m * n, 4 * m * n * k, shape=(max(m, n), k))
    omitted = [0, 2, 3] if mode == "N" else [0]
    results, by_routines = [(m, n), (k,), *factors], partial(blocked.gesdd, mode=mode)
    return _Routine([(m, n)], results, [()], work, None, by_routines, omitted)
