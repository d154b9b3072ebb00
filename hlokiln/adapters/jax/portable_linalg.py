"""The portable lowerings of the linear algebra for which JAX's own are missing, slow or unstable."""

from typing import Any

import jax.numpy as jnp
from jax._src.interpreters import mlir
from jax.extend.core import primitives
from jaxlib.mlir import ir

_EIGH_SWEEPS = 100


def _custom_call(context: Any, target: str, operand: Any, config: str = "") -> Any:
    types = [ir.RankedTensorType.get(a.shape, mlir.dtype_to_ir_type(a.dtype)) for a in context.avals_out]
    return mlir.custom_call(
        target, result_types=types, operands=[operand], backend_config=config, api_version=1
    ).results


def _eigh(context: Any, operand: Any, *, lower: bool, sort_eigenvalues: bool, subset_by_index: Any, **_: Any) -> Any:
    """Lower `eigh` to the `Eigh` custom call that JAX uses on TPUs, with the type's own epsilon as its tolerance."""
    (matrix,) = context.avals_in
    if subset_by_index not in (None, (0, matrix.shape[-1])):
        raise NotImplementedError("'eigh' with subset_by_index is not supported")
    config = f"{lower:d},{sort_eigenvalues:d},{_EIGH_SWEEPS},{jnp.finfo(matrix.dtype).eps:.3g}"
    return _custom_call(context, "Eigh", operand, config)


def _lu(context: Any, operand: Any) -> Any:
    """Lower `lu` to the custom call that JAX uses on TPUs. Its portable rule unrolls the blocks."""
    return _custom_call(context, "LuDecomposition", operand)


def _svd(a: Any, *, full_matrices: bool, compute_uv: bool, subset_by_index: Any, **_: Any) -> list[Any]:
    """Return the singular values and, if they are wanted, U and Vᴴ.

    JAX's portable rule iterates to the polar factor with QR factorisations that do not pivot. That is not backward
    stable, and loses six digits on the matrix of a Gaussian kernel.
    """
    m, n = a.shape[-2:]
    if subset_by_index not in (None, (0, min(m, n))):
        raise NotImplementedError("'svd' with subset_by_index is not supported")
    values, u, v = _tall_svd(a if m >= n else _adjoint(a), full_matrices)
    u, v = (u, v) if m >= n else (v, u)
    return [values, u, _adjoint(v)] if compute_uv else [values]


def _tall_svd(a: Any, full_matrices: bool) -> tuple[Any, Any, Any]:
    m, n = a.shape[-2:]
    if m == n:
        return _square_svd(a)
    q, r = jnp.linalg.qr(a, "complete" if full_matrices else "reduced")
    values, u, v = _square_svd(r[..., :n, :])
    return values, jnp.concatenate([q[..., :n] @ u, q[..., n:]], -1), v


def _square_svd(a: Any) -> tuple[Any, Any, Any]:
    """The eigenvalues of [[0, Aᴴ], [A, 0]] are the singular values and their negations, with the vectors [v; ±u].

    Rounding mixes those two for a small singular value, which leaves its u and v short of orthogonal to the others.
    Orthogonalising each against the larger values' vectors repairs that, and moves the product only by a rounding.
    """
    n, zeros = a.shape[-1], jnp.zeros_like(a)
    values, vectors = jnp.linalg.eigh(jnp.block([[zeros, zeros], [a, zeros]]), "L", symmetrize_input=False)
    values, vectors = values[..., n:][..., ::-1], vectors[..., n:][..., ::-1]
    q, r = jnp.linalg.qr(jnp.stack([vectors[..., :n, :], vectors[..., n:, :]]))
    v, u = jnp.where(jnp.diagonal(r, 0, -2, -1).real[..., None, :] < 0, -q, q)
    return jnp.maximum(values, 0), u, v


def _adjoint(a: Any) -> Any:
    return a.conj().swapaxes(-1, -2)


RULES = ((primitives.eigh_p, _eigh), (primitives.lu_p, _lu), (primitives.svd_p, mlir.lower_fun(_svd)))
