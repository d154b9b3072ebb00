"""The factorisations agree with NumPy and SciPy, on matrices of one block and of several with a padded last one."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import scipy.linalg

from tests.emitters.passes.support import assert_close, normal, run, shape_of


def adjoint(x):
    return x.conj().swapaxes(-1, -2)


def wide(x):
    return x.astype(np.result_type(x, np.float64))


def keep_triangle(x, lower, diagonal=True):
    """Return `x` with NaN outside one triangle, so that reading any other element spoils the result."""
    mask = np.tri(x.shape[-1], k=0 if diagonal else -1, dtype=bool)
    return np.where(mask if lower else mask.T, x, np.nan).astype(x.dtype)


def flag(value):
    return str(value).lower()


@pytest.mark.parametrize(
    ("dims", "dtype", "lower"),
    [((1, 1), "f4", True), ((2, 3, 7, 7), "c8", False), ((131, 131), "f8", True), ((2, 67, 67), "c16", True)],
)
def test_cholesky(dims, dtype, lower):
    x = normal(dims, dtype)
    a = x @ adjoint(x) + dims[-1] * np.eye(dims[-1], dtype=dtype)
    (got,) = run(f"{shape_of(a)} cholesky(p0), lower={flag(lower)}", keep_triangle(a, lower))
    assert_close(got, np.linalg.cholesky(wide(a), upper=not lower), 16)


def test_cholesky_fails_only_the_indefinite_matrix():
    a = np.array([[[4, 2], [2, 2]], [[1, 2], [2, 1]]], ml_dtypes.bfloat16)
    (got,) = run("bf16[2,2,2] cholesky(p0), lower=true", a)
    np.testing.assert_array_equal(got.astype(float), [[[2, 0], [1, 1]], np.full((2, 2), np.nan)])


@pytest.mark.parametrize(
    ("n", "dtype", "left", "lower", "transpose", "unit"),
    [
        *(
            (5, "c8", left, lower, transpose, left == lower)
            for left, lower, transpose in itertools.product(
                [True, False], [True, False], ["NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"]
            )
        ),
        (131, "f8", True, True, "NO_TRANSPOSE", False),
        (67, "f4", False, True, "NO_TRANSPOSE", True),
        (0, "f4", True, True, "NO_TRANSPOSE", False),
    ],
)
def test_triangular_solve(n, dtype, left, lower, transpose, unit):
    a = keep_triangle(normal((2, n, n), dtype) / (n + 1) + 2 * np.eye(n, dtype=dtype), lower, diagonal=not unit)
    b = normal((2, n, 3) if left else (2, 3, n), dtype, seed=1)
    options = f"left_side={flag(left)}, lower={flag(lower)}, unit_diagonal={flag(unit)}, transpose_a={transpose}"
    (got,) = run(f"{shape_of(b)} triangular-solve(p0, p1), {options}", a, b)
    a = np.nan_to_num(wide(a)) + unit * np.eye(n)
    inverse = np.linalg.inv({"NO_TRANSPOSE": a, "TRANSPOSE": a.swapaxes(1, 2), "ADJOINT": adjoint(a)}[transpose])
    assert_close(got, inverse @ b if left else b @ inverse, 16)


@pytest.mark.parametrize(("m", "n", "dtype"), [(1, 1, "f4"), (3, 0, "f4"), (90, 67, "c16"), (5, 9, "c8")])
def test_lu_matches_lapack(m, n, dtype):
    a = normal((2, m, n), dtype)
    a[1, :, 2:3] = 0
    shapes = f"({shape_of(a)}, s32[2,{min(m, n)}], s32[2,{m}])"
    results = run(f'{shapes} custom-call(p0), custom_call_target="LuDecomposition"', a)
    for matrix, packed, pivots, order in zip(a, *results):
        lower, upper = np.tril(packed, -1)[:, :m] + np.eye(m, min(m, n), dtype=dtype), np.triu(packed)[:n]
        assert_close(lower @ upper, matrix[order], 32)
        assert sorted(order) == list(range(m))
        if n:
            np.testing.assert_array_equal(pivots, scipy.linalg.get_lapack_funcs("getrf", [a])(matrix)[1])


def factor(a):
    taus = shape_of(a, (*a.shape[:-2], min(a.shape[-2:])))
    return run(f'({shape_of(a)}, {taus}) custom-call(p0), custom_call_target="Qr"', a)


@pytest.mark.parametrize(
    ("m", "n", "dtype"), [(1, 1, "c8"), (7, 4, "f4"), (600, 2, "f4"), (4, 7, "c8"), (90, 67, "c16"), (67, 90, "f8")]
)
def test_qr_and_householder_product_match_lapack(m, n, dtype):
    a = normal((2, m, n), dtype)
    packed, taus = factor(a)
    leading = packed[..., : min(m, n)]
    target = "ProductOfElementaryHouseholderReflectors"
    (q,) = run(f'{shape_of(leading)} custom-call(p0, p1), custom_call_target="{target}"', leading, taus)
    for index, matrix in enumerate(wide(a)):
        (want_packed, want_taus), _ = scipy.linalg.qr(matrix, mode="raw")
        assert_close(packed[index], want_packed, 128)
        assert_close(taus[index], want_taus, 128)
        assert_close(q[index], scipy.linalg.qr(matrix, mode="economic")[0], 256)


def test_qr_of_extreme_and_already_triangular_matrices():
    a = normal((3, 3), "f4")
    cases = np.stack([a * 1e30, a * 1e-30, np.triu(a), 0 * a])
    for matrix, packed, taus in zip(cases, *factor(cases)):
        (want_packed, want_taus), _ = scipy.linalg.qr(wide(matrix), mode="raw")
        np.testing.assert_allclose(packed, want_packed, rtol=1e-5)
        np.testing.assert_allclose(taus, want_taus, rtol=1e-5)


def decompose(a, config):
    shapes = f"({shape_of(a)}, {shape_of(a.real, a.shape[:-1])})"
    return run(f'{shapes} custom-call(p0), custom_call_target="Eigh", backend_config="{config}"', a)


@pytest.mark.parametrize(
    ("n", "dtype", "lower"), [(1, "f4", 1), (2, "f8", 0), (4, "f4", 1), (9, "c8", 0), (40, "f4", 1), (33, "c16", 1)]
)
def test_eigh(n, dtype, lower):
    x = normal((n, n), dtype)
    # A general matrix, one whose eigenvalue 0 is repeated, and a diagonal one.
    a = np.stack([x + adjoint(x), np.ones_like(x), np.diag(np.arange(n, 0, -1)).astype(dtype)])
    vectors, values = decompose(keep_triangle(a, lower), f"{lower},1,100,1e-6")
    assert_close(values, np.linalg.eigvalsh(wide(a)), 16)
    assert_close(adjoint(vectors) @ vectors, np.broadcast_to(np.eye(n), a.shape), 32)
    assert_close(vectors * values[:, None] @ adjoint(vectors), a, 32)


@pytest.mark.parametrize("dtype", ["f4", "c8"])
def test_eigh_of_a_matrix_with_a_nan_is_all_nan(dtype):
    a = np.array([[1, np.nan], [np.nan, 1]], dtype)
    assert all(np.isnan(result).all() for result in decompose(a, "1,1,100,1e-6"))
