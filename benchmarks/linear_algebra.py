"""Prints XLA's time over hlokiln's for linear algebra in an unchanged JAX program: python -m benchmarks.linear_algebra

The first table has small matrices, on both sides of the rule for inlining. The second alternates large factorisations
with parallel kernels. LAPACK keeps the eigenvectors, so there two sets of threads could compete for the cores. Run it
again with OPENBLAS_THREAD_TIMEOUT=16 to see what the spinning of OpenBLAS's idle threads costs.
"""

import os
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import hlokiln
from benchmarks.timing import median_time, once
from emitters.hlo.readers import read
from emitters.passes.inline import inline

STEPS = 1000
OPENBLAS_SPIN_SECONDS = 0.2
"""How long to wait for OpenBLAS's threads to stop spinning, so that one measurement does not slow the next."""


def definite(*shape):
    a = np.random.default_rng(0).standard_normal(shape, np.float32)
    return a @ a.swapaxes(-1, -2) / shape[-1] + np.eye(shape[-1], dtype=np.float32)


def solve(a):
    return jnp.linalg.solve(a, a[..., :1] + 1)


def tridiagonal(a):
    """Solve the system of the three middle diagonals, with the matrix's own columns as right-hand sides."""
    middle = jnp.diagonal(a, 0, -2, -1)
    return lax.linalg.tridiagonal_solve(a[..., 0] / 8, middle, a[..., 1] / 8, a)


def kalman_filter(noises):
    """Filter with the given covariance of each step's measurement. The measurements themselves are its first row."""
    identity = jnp.eye(noises.shape[-1])
    motion = 0.9 * identity + 0.1 * jnp.roll(identity, 1, 0)

    def step(state, noise):
        mean, covariance = motion @ state[0], motion @ state[1] @ motion.T + identity
        gain = jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(covariance + noise), True), covariance).T
        mean = mean + gain @ (noise[0] - mean)
        return (mean, covariance - gain @ covariance), mean

    return lax.scan(step, (identity[0], identity), noises)[1]


def newton_steps(matrices):
    """Take one Newton step on a x + tanh(x) = 1 for each matrix, as an implicit ODE solver does."""

    def step(x, a):
        def residual(x):
            return a @ x + jnp.tanh(x) - 1

        return x - jnp.linalg.solve(jax.jacfwd(residual)(x), residual(x)), None

    return lax.scan(step, matrices[0, 0], matrices)[0]


def alternating(library_call):
    """Return a loop in which each turn calls LAPACK, and then runs a parallel kernel that needs the result."""

    def loop(a):
        def turn(_, x):
            return jnp.tanh(jnp.sin(x) + library_call(a + 1e-3 * x[0, 0])[-1, -1])

        return lax.fori_loop(0, 8, turn, jnp.zeros((1024, 1024))).sum()

    return loop


SMALL = [
    ("solve", solve, [(3, 3), (16, 3, 3), (10_000, 3, 3), (10_000, 8, 8), (1000, 24, 24)]),
    ("cholesky", jnp.linalg.cholesky, [(10_000, 4, 4), (10_000, 12, 12), (1000, 24, 24)]),
    ("inv", jnp.linalg.inv, [(10_000, 4, 4)]),
    ("slogdet", lambda a: jnp.linalg.slogdet(a)[1], [(10_000, 4, 4)]),
    ("grad of solve", jax.grad(lambda a: solve(a).sum()), [(10_000, 3, 3)]),
    ("qr", lambda a: jnp.linalg.qr(a)[0], [(10_000, 3, 3), (1000, 16, 16)]),
    ("eigvalsh", jnp.linalg.eigvalsh, [(10_000, 3, 3), (1000, 4, 4)]),
    ("tridiagonal", tridiagonal, [(256, 256), (200, 64, 64)]),
    ("Kalman filter", kalman_filter, [(STEPS, 4, 4), (STEPS, 24, 24)]),
    ("Newton steps", newton_steps, [(STEPS, 3, 3), (STEPS, 7, 7), (STEPS, 24, 24)]),
]
LARGE = [
    ("cholesky, tanh", alternating(jnp.linalg.cholesky), [(128, 128), (512, 512)]),
    ("solve, tanh", alternating(solve), [(128, 128), (512, 512)]),
    ("eigh, tanh", alternating(lambda a: jnp.linalg.eigh(a)[1] ** 2), [(128, 128)]),
]


def library_calls(computation):
    return sum(
        (instruction.opcode == "external-call") + sum(map(library_calls, instruction.calls))
        for instruction in computation.instructions()
    )


def measure(function, argument, pause):
    """Return the seconds to compile `function`, the seconds to run it, and its result."""
    lowered = jax.jit(lambda a: function(a)).lower(argument)  # A new function, so that JAX compiles it again.
    compile_seconds, compiled = once(lowered.compile)
    time.sleep(pause)
    return compile_seconds, median_time(lambda: compiled(argument).block_until_ready()), compiled(argument)


def table(cases, pause):
    print(f"{'':32}{'calls kept':>11}{'XLA':>12}{'hlokiln':>12}{'XLA / ours':>12}{'compile: XLA, ours':>22}")
    for name, function, shapes in cases:
        for shape in shapes:
            argument = jnp.asarray(definite(*shape))
            their_compile, theirs, expected = measure(function, argument, pause)
            hlokiln.enable(fallback=False)
            our_compile, ours, result = measure(function, argument, pause)
            hlokiln.disable()
            np.testing.assert_allclose(result, expected, rtol=1e-3, atol=1e-3)
            module = jax.jit(function).lower(argument).compiler_ir("hlo").as_serialized_hlo_module_proto()
            print(
                f"{name:16}{'x'.join(map(str, shape)):16}{library_calls(inline(read(module))):11}"
                f"{theirs * 1e6:9.0f} us{ours * 1e6:9.0f} us{theirs / ours:11.2f}x"
                f"{their_compile * 1e3:11.0f} ms{our_compile * 1e3:5.0f} ms",
                flush=True,
            )


def main():
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache  # An empty cache makes every compile a real one.
        table(SMALL, pause=0)
        print()
        table(LARGE, pause=OPENBLAS_SPIN_SECONDS)


if __name__ == "__main__":
    main()
