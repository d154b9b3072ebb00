"""The interfaces of the LAPACK routines that can be inlined, as jaxlib's FFI targets present them.

A call is inlined only if all of it is understood: its target, its attributes, and the shape and layout of each array.
Any other call is left to the library, which also reports what is wrong with it.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from emitters.hlo.builder import HloArray, operands_of
from emitters.hlo.external_calls import CallSite
from emitters.hlo.module import Instruction
from emitters.passes.expand.lapack import algorithms
from emitters.passes.expand.lapack.batches import BatchMap
from emitters.passes.expand.lapack.costs import Work, is_worth_inlining
from emitters.passes.expand.matrices import as_result, transposed
from hlokiln.format.imports import Import, ImportedArray

_TARGET = re.compile(r"lapack_([sdcz])([a-z]+)_ffi")
_FLAG = re.compile(r"\s*(\w+) = (\d{2}) : ui8\s*", re.ASCII)
_DTYPES = {"s": "f32", "d": "f64", "c": "c64", "z": "c128"}


class _Routine(NamedTuple):
    """One routine, for one size of matrix. An array's shape is given without its batch dimensions."""

    operands: Sequence[tuple[int, ...]]
    results: Sequence[tuple[int, ...]]
    """The results that have the type of the operands."""
    integer_results: Sequence[tuple[int, ...]]
    """The results that follow those, which are the pivots and `info`."""
    work: Work
    compute: Callable[..., Sequence[HloArray]]
    """Returns the results, given the operands. All have exactly one batch dimension."""
    omitted: Sequence[int] = ()
    """The results that `compute` only has placeholders for. A call that needs one is left to the library."""


def expand_if_small(call: Instruction) -> Instruction:
    """Return the results of an external call as HLO, or the call itself if the library should make it."""
    site: CallSite = call.attributes["site"]
    callee = site.callee
    target = _TARGET.fullmatch(callee.target)
    if not target or callee.has_side_effect or not callee.operands or len(callee.operands[0].shape) < 2:
        return call
    dtype, batch = _DTYPES[target[1]], callee.operands[0].shape[:-2]
    is_complex, count = dtype.startswith("c"), math.prod(batch)
    shapes = [operand.shape[len(batch) :] for operand in callee.operands]
    routine = _routine(target[2], is_complex, _flags(callee.attributes), shapes)
    if routine is None or not count or not _has_interface(callee, routine, dtype, batch):
        return call
    if any(site.results_read is None or number in site.results_read for number in routine.omitted):
        return call
    work = routine.work.on_complex_numbers() if is_complex else routine.work
    if not is_worth_inlining(work, count, site.is_in_loop):
        return call
    stacks = [operand.reshape((count, *shape)) for operand, shape in zip(operands_of(call), shapes)]
    return as_result(call, *routine.compute(*stacks))


def _flags(attributes: str) -> Mapping[str, str] | None:
    """Return LAPACK's one-letter arguments, from text like `{uplo = 76 : ui8}`, or None if it holds anything else."""
    entries = attributes.removeprefix("{").removesuffix("}")
    matches = [_FLAG.fullmatch(entry) for entry in entries.split(",")] if entries else []
    flags = {match[1]: chr(int(match[2])) for match in matches if match}
    return flags if len(flags) == len(matches) else None


def _routine(
    name: str, is_complex: bool, flags: Mapping[str, str] | None, shapes: list[tuple[int, ...]]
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
        case "syevd", [(2 | 3 as n, _)], {"mode": "N" | "V", "uplo": "L" | "U" as uplo, **others} if not others:
            return None if is_complex else _syevd(n, lower=uplo == "L")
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
    return callee.operands == arrays(dtype, routine.operands) and callee.results == results


def _potrf(n: int, *, lower: bool) -> _Routine:
    def compute(a: HloArray) -> list[HloArray]:
        batch = BatchMap(a.dims[0])
        # The upper factor of a Hermitian matrix is the transpose of the lower factor of its transpose.
        matrix = batch.matrix(a if lower else transposed(a))
        info = algorithms.cholesky(matrix)
        factor, infos = batch.results(matrix, info)
        return [factor if lower else transposed(factor), infos]

    return _Routine([(n, n)], [(n, n)], [()], Work(150 * n, n**3 // 3 + 8 * n, n * n), compute)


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

    work = Work(300 + 50 * size, size * size, size * (size + 3) // 2, repeats=systems)
    return _Routine([(size, size), (m, n)], [(m, n)], [], work, compute)


def _getrf(m: int, n: int) -> _Routine:
    def compute(a: HloArray) -> list[HloArray]:
        batch = BatchMap(a.dims[0])
        matrix = batch.matrix(a)
        pivots, info = algorithms.lu(matrix)
        return batch.results(matrix, pivots, info)

    k = min(m, n)
    # Exchanging rows by selection takes more operations than the arithmetic does.
    return _Routine([(m, n)], [(m, n)], [(k,), ()], Work(250 * n, 2 * m * (n + 2) * k, m * n), compute)


def _geqrf(m: int, n: int) -> _Routine:
    def compute(a: HloArray) -> list[HloArray]:
        batch = BatchMap(a.dims[0])
        matrix = batch.matrix(a)
        taus = algorithms.qr(matrix)
        return batch.results(matrix, taus)

    k = min(m, n)
    return _Routine([(m, n)], [(m, n), (k,)], [], Work(700 * k, 2 * m * (n + 4) * k, m * n), compute)


def _orgqr(m: int, n: int, k: int) -> _Routine:
    def compute(a: HloArray, taus: HloArray) -> list[HloArray]:
        batch = BatchMap(a.dims[0])
        matrix = batch.matrix(a)
        algorithms.householder_product(matrix, batch.vector(taus))
        return batch.results(matrix)

    return _Routine([(m, n), (k,)], [(m, n)], [], Work(500 * k, 2 * m * n * k, m * n), compute)


def _syevd(n: int, *, lower: bool) -> _Routine:
    """Only eigenvalues are inlined. The signs of LAPACK's eigenvectors depend on the course of its own iteration."""

    def compute(a: HloArray) -> list[HloArray]:
        batch = BatchMap(a.dims[0])
        return [a, *batch.results(*algorithms.eigenvalues(batch.matrix(a if lower else transposed(a))))]

    work = Work(1200 * n, 35 * len(algorithms.JACOBI_ROTATIONS[n]), n * n)
    return _Routine([(n, n)], [(n, n), (n,)], [()], work, compute, omitted=[0])
