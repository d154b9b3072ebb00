"""The portable lowering of the linear algebra for which JAX calls LAPACK. The reference is NumPy's, in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlokiln
from tests.hlokiln.adapters.support import normal


# Factors are unique only up to signs, so each case returns a quantity that does not depend on the signs.
def _qr(xp, a, b):
    q, r = xp.linalg.qr(b)
    return q @ r, q.T @ q, abs(r)


def _eigh(xp, a, b):
    values, vectors = xp.linalg.eigh(a)
    return values, vectors * values @ vectors.T


def _svd(xp, a, b):
    u, s, vh = xp.linalg.svd(b, full_matrices=False)
    return s, u * s @ vh


CASES = {
    "solve": lambda xp, a, b: [xp.linalg.solve(a, b)],
    "cholesky": lambda xp, a, b: [xp.linalg.cholesky(a)],
    "qr": _qr,
    "eigh": _eigh,
    "svd": _svd,
    "lstsq": lambda xp, a, b: [xp.linalg.lstsq(b, a[0])[0]],
}


def check(server, name, dtype, tolerance):
    root = normal(7, 7).astype(np.float64)
    a, b = root @ root.T / 7 + np.eye(7), normal(7, 4).astype(np.float64)
    function, arguments = (
        hlokiln.jit(lambda a, b: CASES[name](jnp, a, b), url=server.url),
        (a.astype(dtype), b.astype(dtype)),
    )
    results = function.lower(*arguments).compile()(*arguments)
    for got, expected in zip(results, CASES[name](np, a, b), strict=True):
        np.testing.assert_allclose(got, expected, tolerance, tolerance)


@pytest.mark.parametrize("name", CASES)
def test_single_precision(server, name):
    check(server, name, np.float32, 1e-5)


def test_eigh_reaches_double_precision(server):
    with jax.enable_x64():
        check(server, "eigh", np.float64, 1e-13)
