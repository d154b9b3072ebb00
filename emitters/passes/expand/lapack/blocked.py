"""LAPACK's calls on real matrices, in terms of our own routines. `routines.py` says what each function returns."""

from emitters.hlo.builder import HloArray, full, unpack, where
from emitters.hlo.external_calls import TYPED_FFI
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import F32, S32, ArrayShape, TupleShape
from emitters.passes.expand import matrix_routines
from emitters.passes.expand.matrices import columns, identity_like, rows, transposed


def potrf(a: HloArray, *, lower: bool) -> list[HloArray]:
    factor, info = matrix_routines.cholesky(a if lower else transposed(a))
    return [factor if lower else transposed(factor), info]


def getrf(a: HloArray) -> list[HloArray]:
    factors, pivots, _, info = matrix_routines.lu(a)
    return [factors, pivots + 1, info]


def orgqr(a: HloArray, taus: HloArray) -> list[HloArray]:
    return [matrix_routines.householder_product(a, taus)]


def gtsv(*bands_and_right: HloArray) -> list[HloArray]:
    return matrix_routines.call("tridiagonal-solve", bands_and_right)


def syevd(a: HloArray, *, lower: bool) -> list[HloArray]:
    """Return the eigenvalues and `info`. Bisection cannot fail, so that is zero."""
    return [matrix_routines.eigenvalues(a if lower else transposed(a)), full(S32, a.dims[:1], 0)]


def gesdd(a: HloArray, *, mode: str) -> list[HloArray]:
    """Factor a tall matrix as Q R, or a wide one as Rᵀ Qᵀ, and leave only the SVD of that triangle to the library."""
    is_tall = a.dims[1] > a.dims[2]
    packed, taus = matrix_routines.qr(a if is_tall else transposed(a))
    batch, m, n = packed.dims
    r = where(rows(packed) <= columns(packed), packed, 0)[:, :n]
    triangle = r if is_tall else transposed(r)
    values, u, vt, info = _library_call("gesdd", triangle, matrices=2, mode="N" if mode == "N" else "S")
    if mode == "N":
        return [values, info]
    short = transposed(u) if is_tall else vt
    if mode == "A":
        short = short.pad_to((batch, m, m))
        short = where(columns(short) < n, short, identity_like(short))
    (long,) = matrix_routines.call("householder-product", [packed, taus, short])
    return [values, long, vt, info] if is_tall else [values, u, transposed(long), info]


def library_eigenvalues(a: HloArray, *, lower: bool) -> list[HloArray]:
    """Call `syevd` for the eigenvalues alone. JAX always asks it for the eigenvectors too."""
    return _library_call("syevd", a, matrices=0, mode="N", uplo="L" if lower else "U")


def _library_call(name: str, a: HloArray, matrices: int, **flags: str) -> list[HloArray]:
    """Call a routine that overwrites a square matrix. Return its other results: a vector, `matrices`, and `info`."""
    batch, n, _ = a.dims
    column_major = (1, 2, 0)
    matrix = ArrayShape(a.element, a.dims, column_major)
    results = matrix, ArrayShape(a.element, (batch, n)), *[matrix] * matrices, ArrayShape(S32, (batch,))
    attributes = {
        "custom_call_target": f"lapack_{'s' if a.element is F32 else 'd'}{name}_ffi",
        "backend_config": "{" + ", ".join(f"{flag} = {ord(letter)} : ui8" for flag, letter in flags.items()) + "}",
        "api_version": TYPED_FFI,
        "custom_call_has_side_effect": False,
        "operand_layout_constraints": (column_major,),
        "output_to_operand_aliasing": (((0,), 0),),
    }
    return unpack(Instruction("custom-call", TupleShape(results), (a.instruction,), attributes))[1:]
