"""Builds the internal operations that a CPU computes with routines. `hlo/rules/linear_algebra.py` describes them.

Each function takes stacks of matrices that are `suited`. On a GPU, `passes/matrix_routines.py` turns the operations
into the loops that complex matrices get on every target.
"""

from collections.abc import Collection, Sequence

from emitters.hlo.builder import HloArray, full, instructions, tuple_shape, unpack
from emitters.hlo.module import Instruction
from emitters.hlo.rules.linear_algebra import Status, matrix_routine, status_words
from emitters.hlo.shapes import F32, F64, S32


def suited(a: HloArray) -> bool:
    return a.element in (F32, F64)


def call(routine: str, operands: Sequence[HloArray], flags: Collection[str] = ()) -> list[HloArray]:
    """Return the results of a `matrix-routine`."""
    attributes = {"routine": routine, "flags": tuple(sorted(flags))}
    unshaped = Instruction("matrix-routine", tuple_shape([]), instructions(operands), attributes)
    return unpack(Instruction(unshaped.opcode, matrix_routine(unshaped), unshaped.operands, attributes))


def _factorize(routine: str, a: HloArray, *others: HloArray) -> list[HloArray]:
    batch, m, n = a.dims
    operands = [a, full(S32, (batch, status_words(routine, m, n)), 0), *others]
    return unpack(Instruction("factorize", tuple_shape(operands), instructions(operands), {"routine": routine}))


def cholesky(a: HloArray) -> tuple[HloArray, HloArray]:
    """Return `a` with its lower triangle replaced by the factor, and `info`."""
    factor, status = _factorize("cholesky", a)
    return factor, status[:, Status.INFO]


def lu(a: HloArray) -> tuple[HloArray, HloArray, HloArray, HloArray]:
    """Return L and U in one matrix, the pivots' rows, which count from 0, their permutation, and `info`."""
    factors, status = _factorize("lu", a)
    end = len(Status) + min(a.dims[1:])
    return factors, status[:, len(Status) : end], status[:, end:], status[:, Status.INFO]


def qr(a: HloArray) -> tuple[HloArray, HloArray]:
    """Return R and the reflectors' vectors in one matrix, and their taus."""
    packed, _, taus = _factorize("qr", a, full(a.element, (a.dims[0], min(a.dims[1:])), 0))
    return packed, taus


def householder_product(a: HloArray, taus: HloArray) -> HloArray:
    return call("householder-product", [a, taus])[0]


def solve(a: HloArray, b: HloArray, *, lower: bool, unit_diagonal: bool) -> HloArray:
    """Return the x with a x = b. Only one triangle of `a` is read."""
    return call("solve", [a, b], ["upper"] * (not lower) + ["unit"] * unit_diagonal)[0]


def eigenvalues(a: HloArray) -> HloArray:
    """Return the ascending eigenvalues of a symmetric matrix, given its lower triangle."""
    return call("bisect", call("tridiagonalize", [a]))[0]
