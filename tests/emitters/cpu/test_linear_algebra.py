"""The routines of dense linear algebra, on matrices of several panels with a ragged last one.

A GPU gets loops of HLO in their place. Run as a script, this prints a digest of the results, with every buffer against
a guard page.
"""

import hashlib
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import lax

from hlokiln.adapters.jax import portable
from tests.differential.compare import RUNNABLE_TARGETS
from tests.emitters.cpu.guarded import guard, guarded_copy
from tests.emitters.passes.support import assert_close
from tests.emitters.support import loaded, normal


def compiled(function, *arguments, target="host"):
    with jax.enable_x64():
        return loaded(portable.lower(jax.make_jaxpr(function)(*arguments), donated=())[0], target)


def everything(definite, oblong):
    solved = lax.linalg.triangular_solve(definite, oblong, left_side=True, lower=True, transpose_a=True)
    factors = *lax.linalg.lu(oblong), *jnp.linalg.qr(oblong)
    return jnp.linalg.cholesky(definite), solved, *factors, *jnp.linalg.eigh(definite)


def matrices(m, n, dtype):
    x = normal(m, m, dtype=np.float64) / (4 * m**0.5)
    return (x + x.T + np.eye(m)).astype(dtype), normal(m, n, dtype=dtype)


CASES = [(target, *case) for target, case in zip(RUNNABLE_TARGETS, [(37, 43, "f8"), (45, 35, "f4"), (141, 67, "f8")])]
ON_A_GPU = "sm_90", 9, 6, "f4"


@pytest.mark.parametrize(("target", "m", "n", "dtype"), [*CASES, ON_A_GPU])
def test_every_routine(target, m, n, dtype):
    a, b = matrices(m, n, dtype)
    root, solved, factors, pivots, order, q, r, values, vectors = compiled(everything, a, b, target=target)(a, b)
    a, b = a.astype("f8"), b.astype("f8")
    assert_close(root, np.linalg.cholesky(a), 16)
    assert_close(solved, np.linalg.solve(np.triu(a), b), 16)
    np.testing.assert_array_equal(pivots, scipy.linalg.lu_factor(b)[1])
    assert_close((np.tril(factors, -1) + np.eye(m, n, dtype=dtype))[:, :m] @ np.triu(factors)[:n], b[order], 32)
    for got, want in zip((q, r), np.linalg.qr(b)):
        assert_close(got, want, 128)
    assert_close(values, np.linalg.eigvalsh(a), 32)
    assert_close(vectors.T @ vectors, np.eye(m), 64)
    assert_close(vectors * values @ vectors.T, a, 64)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_singular_graded_and_extreme_matrices_keep_orthogonal_factors(dtype):
    n, limits = 40, np.finfo(dtype)
    x, grades = matrices(n, n, "f8")[0], np.logspace(-18, 0, n)
    graded = x * grades * grades[:, None]
    wilkinson = np.diag(abs(np.arange(n) - 19.5)) + np.eye(n, k=1) + np.eye(n, k=-1)
    extremes = [x * (float(limits.max) / 64), x * float(limits.tiny) * 4096]
    a = np.stack([0 * x, 0 * x + 1, graded, graded[::-1, ::-1], wilkinson, *extremes]).astype(dtype)
    results = compiled(lambda a: (*jnp.linalg.qr(a), *jnp.linalg.eigh(a)), a)(a)
    for matrix, q, r, values, vectors in zip(a, *results):
        assert_close(np.stack([q.T @ q, vectors.T @ vectors]), np.stack([np.eye(n)] * 2), 32)
        for product in (q @ r, vectors * values @ vectors.T):
            assert abs(product - matrix).max() <= 32 * limits.eps * np.linalg.norm(matrix, 2)


def test_the_routines_stay_inside_their_buffers_and_ignore_the_number_of_threads():
    command = [sys.executable, "-m", __name__]
    runs = [subprocess.Popen([*command, cores], stdout=subprocess.PIPE, text=True) for cores in ("one", "all")]
    digests = [run.communicate()[0] for run in runs]
    assert [run.returncode for run in runs] == [0, 0]
    assert digests[0] == digests[1] != ""


if __name__ == "__main__":
    if sys.argv[1] == "one":
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    buffer_type = guard(at_end=sys.argv[1] == "one")
    a, b = (guarded_copy(each, buffer_type) for each in matrices(135, 170, "f8"))
    function = compiled(everything, a, b)
    print(hashlib.sha256(b"".join(result.tobytes() for result in function(a, b))).hexdigest())
    a[::7], b[::5] = np.nan, np.inf
    function(a, b)
