"""The portable lowering of the linear algebra for which JAX calls LAPACK. The reference is NumPy's, in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import emitters
import hlokiln
from hlokiln.adapters.jax import portable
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


def _kernel_matrix():
    t = np.linspace(0, 1, 120)
    return np.exp(-3 * (t[:, None] - t) ** 2)


@pytest.mark.parametrize(
    "a",
    [_kernel_matrix(), np.stack([np.zeros((5, 9)), np.ones((5, 9)), np.eye(5, 9)]), normal(4, 4) * (1 + 2j) + 1.0j],
    ids=["gaussian kernel", "rank deficient", "complex"],
)
def test_the_svd_is_backward_stable(a):
    a, k = a.astype(np.result_type(a, np.float64)), min(a.shape[-2:])
    with jax.enable_x64():
        module, _ = portable.lower(jax.make_jaxpr(jnp.linalg.svd)(a), donated=())
    u, s, vh = emitters.compile(module).load()(a)
    np.testing.assert_allclose(u[..., :k] * s[..., None, :] @ vh[..., :k, :], a, rtol=0, atol=1e-13)
    np.testing.assert_allclose(s, np.linalg.svd(a, compute_uv=False), rtol=0, atol=1e-12)
    for q in (u, vh):
        assert abs(q @ q.conj().swapaxes(-1, -2) - np.eye(q.shape[-1])).max() < 1e-13
