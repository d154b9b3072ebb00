"""Prints hlokiln's time over LAPACK's for dense linear algebra with no library: python -m benchmarks.factorisations

Each function is given the portable lowering, which an exported object gets, and the peer is `jax.jit`, which calls
LAPACK. A ratio below 1 is a win. The matrices have 500 rows, or as many as the first argument says.
"""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import emitters
from benchmarks.linear_algebra import OPENBLAS_SPIN_SECONDS
from benchmarks.timing import median_time, once
from hlokiln.adapters.jax import portable

CASES = {
    "cholesky": jnp.linalg.cholesky,
    "triangular solve": lambda a: jax.scipy.linalg.solve_triangular(a, a, lower=True),
    "lu": lambda a: jax.lax.linalg.lu(a)[0],
    "qr": lambda a: jnp.linalg.qr(a)[0],
    "eigh": lambda a: jnp.linalg.eigh(a)[1] ** 2,  # The squares do not depend on the vectors' signs.
}


def measure(function, a):
    """Return the seconds that LAPACK takes, that hlokiln takes, and that hlokiln takes to compile."""
    module, _ = portable.lower(jax.make_jaxpr(function)(a), donated=())
    compile_seconds, artifact = once(lambda: emitters.compile(module))
    assert not artifact.manifest.get("imports")
    ours, theirs, on_device = artifact.load(), jax.jit(function), jnp.asarray(a)
    np.testing.assert_allclose(ours(a)[0], theirs(a), atol=np.finfo(a.dtype).eps ** 0.5 * 10)
    their_seconds = median_time(lambda: theirs(on_device).block_until_ready())
    time.sleep(OPENBLAS_SPIN_SECONDS)
    return their_seconds, median_time(lambda: ours(a)), compile_seconds


def main(n=500):
    jax.config.update("jax_enable_x64", True)
    x = np.random.default_rng(0).standard_normal((n, n))
    print(f"{f'n = {n}':24}{'LAPACK':>12}{'hlokiln':>12}{'ours / LAPACK':>15}{'compile':>10}")
    for name, function in CASES.items():
        for dtype in ("float32", "float64"):
            theirs, ours, compiling = measure(function, (x @ x.T / n + np.eye(n)).astype(dtype))
            times = f"{theirs * 1e3:9.2f} ms{ours * 1e3:9.2f} ms{ours / theirs:14.2f}x{compiling * 1e3:7.0f} ms"
            print(f"{name:17}{dtype:7}{times}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
