"""Factorisations of matrices, and the solvers and determinants that are built on them."""

from collections.abc import Sequence
from typing import Any

import torch

from emitters.aten.gathers import gather_along, scatter_along
from emitters.aten.operators.views import diagonal
from emitters.aten.table import Call, aten, lowers
from emitters.hlo.builder import HloArray, broadcast_dims, elementwise, for_loop, full, iota, operation, unpack, where
from emitters.hlo.module import Instruction
from emitters.hlo.opcodes import OPCODES
from emitters.hlo.shapes import S32, ArrayShape


def _built_in(target: str, *operands: HloArray, config: str = "") -> list[HloArray]:
    """Return the results of one of the custom calls that hlokiln compiles itself."""
    row = OPCODES["custom-call"]
    attributes = {**row.attributes, "custom_call_target": target, "backend_config": config}
    call = Instruction("custom-call", operands[0].instruction.shape, tuple(x.instruction for x in operands), attributes)
    call.shape = row.rule(call)
    return [HloArray(call)] if isinstance(call.shape, ArrayShape) else unpack(call)


def _adjoint(x: HloArray) -> HloArray:
    return x.move_axis(-1, -2).conj()


def _below_diagonal(dims: Sequence[int]) -> HloArray:
    """Return how many rows below the diagonal each element of a stack of matrices lies."""
    return iota(S32, dims, len(dims) - 2) - iota(S32, dims, len(dims) - 1)


def _info(is_bad: HloArray) -> HloArray:
    """Return LAPACK's status: the number, from 1, of the first bad element of each diagonal, or else 0."""
    last, size = is_bad.rank - 1, is_bad.dims[-1]
    first = where(is_bad, iota(S32, is_bad.dims, last), size).reduce("minimum", size, [last])[..., 0]
    return where(first < size, first + 1, 0)


@lowers(aten._linalg_check_errors)
def check_errors(call: Call, info: HloArray, name: str = "linalg", *, is_matrix: bool = True) -> None:
    call.check(info.ne(0), torch.linalg.LinAlgError, f"{name}: the matrix is singular or not positive-definite")


def _checked(call: Call, info: HloArray, is_checked: bool) -> HloArray:
    if is_checked:
        check_errors(call, info)
    return info


def _solve_triangular(a: HloArray, b: HloArray, lower: bool, left: bool = True, unit: bool = False) -> HloArray:
    batch = broadcast_dims(a.dims[:-2], b.dims[:-2])
    a, b = (x.broadcast_to((*batch, *x.dims[-2:])) for x in (a, b))
    settings: dict[str, Any] = {"left_side": left, "lower": lower, "unit_diagonal": unit, "transpose_a": "NO_TRANSPOSE"}
    return operation("triangular-solve", b.element, b.dims, a, b, **settings)


@lowers(aten.linalg_solve_triangular)
def solve_triangular(
    call: Call, a: HloArray, b: HloArray, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> HloArray:
    return _solve_triangular(a, b, not upper, left, unitriangular)


@lowers(aten.triangular_solve)
def triangular_solve(
    call: Call, b: HloArray, a: HloArray, upper: bool = True, transpose: bool = False, unit: bool = False
) -> list[HloArray]:
    x = _solve_triangular(a.move_axis(-1, -2) if transpose else a, b, upper == transpose, unit=unit)
    return [x, a.broadcast_to((*x.dims[:-2], *a.dims[-2:]))]


@lowers(aten.linalg_cholesky_ex)
def cholesky(call: Call, a: HloArray, *, upper: bool = False, check_errors: bool = False) -> list[HloArray]:
    lower = operation("cholesky", a.element, a.dims, _adjoint(a) if upper else a, lower=True)
    info = _info(~(diagonal(call, lower, 0, -2, -1).real > 0))
    lower = where(_below_diagonal(a.dims) >= 0, lower, 0)
    return [_adjoint(lower) if upper else lower, _checked(call, info, check_errors)]


@lowers(aten.cholesky_solve)
def cholesky_solve(call: Call, b: HloArray, factor: HloArray, upper: bool = False) -> HloArray:
    lower = _adjoint(factor) if upper else factor
    return _solve_triangular(_adjoint(lower), _solve_triangular(lower, b, True), False)


def _lu(call: Call, a: HloArray) -> tuple[HloArray, HloArray, HloArray, HloArray]:
    """Return the factors, the pivots counted from 1, the status, and the permutation of the rows."""
    factors, pivots, permutation = _built_in("LuDecomposition", a)
    return factors, pivots + 1, _info(diagonal(call, factors, 0, -2, -1).eq(0)), permutation


@lowers(aten.linalg_lu_factor_ex, unless=lambda a, pivot=True, **_: None if pivot else "without pivoting")
def lu_factor(call: Call, a: HloArray, *, pivot: bool = True, check_errors: bool = False) -> list[HloArray]:
    factors, pivots, info, _ = _lu(call, a)
    return [factors, pivots, _checked(call, info, check_errors)]


def _solve(call: Call, a: HloArray, b: HloArray) -> HloArray:
    factors, _, _, permutation = _lu(call, a)
    return _solve_factored(factors, permutation, b)


def _solve_factored(factors: HloArray, permutation: HloArray, b: HloArray, is_adjoint: bool = False) -> HloArray:
    b = b.broadcast_to((*broadcast_dims(factors.dims[:-2], b.dims[:-2]), *b.dims[-2:]))
    rows, axis = permutation[..., None].broadcast_to(b.dims), b.rank - 2
    factors = _adjoint(factors) if is_adjoint else factors
    halfway = _solve_triangular(factors, b if is_adjoint else gather_along(b, axis, rows), True, unit=not is_adjoint)
    x = _solve_triangular(factors, halfway, False, unit=is_adjoint)
    return scatter_along(x, axis, rows, x, None) if is_adjoint else x


@lowers(aten.linalg_lu_solve)
def lu_solve(
    call: Call, factors: HloArray, pivots: HloArray, b: HloArray, *, left: bool = True, adjoint: bool = False
) -> HloArray:
    axis = pivots.rank - 1

    def exchange(row: HloArray, order: HloArray, pivots: HloArray) -> list[HloArray]:
        place, other = iota(S32, order.dims, axis), pivots.read(axis, row) - 1
        moved = where(place.eq(other), order.read(axis, row), order)
        return [where(place.eq(row), gather_along(order, axis, other), moved)]

    order = iota(S32, pivots.dims, axis)
    (order,) = for_loop(range(pivots.dims[-1]), exchange, [order], [pivots]) if pivots.dims[-1] else [order]
    if left:
        return _solve_factored(factors, order, b, adjoint)
    return _adjoint(_solve_factored(factors, order, _adjoint(b), not adjoint))


@lowers(aten._linalg_solve_ex)
def solve(call: Call, a: HloArray, b: HloArray, *, left: bool = True, check_errors: bool = False) -> list[HloArray]:
    if b.rank == 1 or b.dims == a.dims[:-1]:
        x = _solve(call, a, b[..., None])[..., 0]
    else:
        x = _solve(call, a, b) if left else _adjoint(_solve(call, _adjoint(a), _adjoint(b)))
    return [x, *lu_factor(call, a, check_errors=check_errors)]


@lowers(aten.linalg_inv_ex)
def inverse(call: Call, a: HloArray, *, check_errors: bool = False) -> list[HloArray]:
    identity = _below_diagonal(a.dims).eq(0).convert(a.element)
    return [_solve(call, a, identity), _checked(call, _lu(call, a)[2], check_errors)]


def _signed_pivots(call: Call, factors: HloArray, pivots: HloArray) -> HloArray:
    """Return numbers whose product is the determinant: the diagonal, negated for each exchange of rows."""
    values = diagonal(call, factors, 0, -2, -1)
    return where(pivots.eq(iota(S32, pivots.dims, pivots.rank - 1) + 1), values, -values)


def _product(x: HloArray) -> HloArray:
    return x.reduce("multiply", 1, [x.rank - 1])[..., 0]


def _as_factored(call: Call, a: HloArray) -> HloArray:
    """PyTorch factors the transpose of a contiguous real matrix, and the gradient of a determinant relies on that."""
    return _adjoint(a) if call.node.args[0].meta["val"].is_contiguous() and not a.element.is_complex else a


@lowers(aten._linalg_det)
def det(call: Call, a: HloArray) -> list[HloArray]:
    factors, pivots, _, _ = _lu(call, _as_factored(call, a))
    return [_product(_signed_pivots(call, factors, pivots)), factors, pivots]


@lowers(aten._linalg_slogdet)
def slogdet(call: Call, a: HloArray) -> list[HloArray]:
    factors, pivots, _, _ = _lu(call, _as_factored(call, a))
    terms = _signed_pivots(call, factors, pivots)
    log_size = elementwise("log", abs(terms)).sum(terms.rank - 1)[..., 0]
    return [_product(elementwise("sign", terms)), log_size, factors, pivots]


@lowers(aten._linalg_eigh)
def eigh(call: Call, a: HloArray, triangle: str = "L", has_vectors: bool = True) -> list[HloArray]:
    """The eigenvectors may differ from LAPACK's in sign, which PyTorch leaves open."""
    vectors, values = _built_in("Eigh", a, config=f"{int(triangle.upper() == 'L')},1,15,1e-6")
    return [values, vectors if has_vectors else full(a.element, [0], 0)]


@lowers(aten.linalg_qr)
def qr(call: Call, a: HloArray, mode: str = "reduced") -> list[HloArray]:
    packed, taus = _built_in("Qr", a)
    *batch, rows, columns = a.dims
    inner = rows if mode == "complete" else min(rows, columns)
    r = where(_below_diagonal(a.dims) <= 0, packed, 0)[..., :inner, :]
    if mode == "r":
        return [full(a.element, [0], 0), r]
    reflectors = packed[..., :inner].pad_to((*batch, rows, inner))
    return [*_built_in("ProductOfElementaryHouseholderReflectors", reflectors, taus), r]
