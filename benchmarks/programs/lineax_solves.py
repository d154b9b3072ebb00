"""Lineax: dense, least-squares, tridiagonal and matrix-free solves, and a gradient through a solve."""

import jax
import jax.numpy as jnp
import jax.random as jr
import lineax as lx

jax.config.update("jax_enable_x64", True)
keys = iter(jr.split(jr.key(0), 8))

matrix = jr.normal(next(keys), (1000, 1000)) + 50 * jnp.eye(1000)
vector = jr.normal(next(keys), (1000,))
operator = lx.MatrixLinearOperator(matrix)
print("LU:", *lx.linear_solve(operator, vector).value[:3])
print("GMRES:", *lx.linear_solve(operator, vector, lx.GMRES(rtol=1e-10, atol=1e-10)).value[:3])

design = jr.normal(next(keys), (4000, 200))
observed = design @ jnp.linspace(1, 2, 200) + jr.normal(next(keys), (4000,))
for solver in (lx.QR(), lx.SVD()):
    print(f"{type(solver).__name__}:", *lx.linear_solve(lx.MatrixLinearOperator(design), observed, solver).value[:3])


def negative_laplacian(u):
    padded = jnp.pad(u, 1)
    return 4 * u - padded[2:, 1:-1] - padded[:-2, 1:-1] - padded[1:-1, 2:] - padded[1:-1, :-2]


charge = jr.normal(next(keys), (256, 256))
poisson = lx.FunctionLinearOperator(negative_laplacian, jax.eval_shape(lambda: charge), lx.positive_semidefinite_tag)
potential = lx.linear_solve(poisson, charge, lx.CG(rtol=1e-8, atol=1e-8, max_steps=5000)).value
print("CG:", potential.min(), potential.max())


@jax.jit
def diffuse(temperature, rate):
    size = len(temperature)
    beside = jnp.full(size - 1, -rate)
    implicit = lx.TridiagonalLinearOperator(jnp.full(size, 1 + 2 * rate), beside, beside)
    return jax.lax.fori_loop(0, 2000, lambda _, old: lx.linear_solve(implicit, old).value, temperature)


print("tridiagonal:", diffuse(jnp.zeros(2000).at[900:1100].set(1.0), 2.0).max())


@jax.jit
@jax.value_and_grad
def validation_error(log_length, xs, ys):
    def kernel(a, b):
        return jnp.exp(-((a[:, None] - b[None, :]) ** 2) / jnp.exp(2 * log_length))

    gram = kernel(xs[::2], xs[::2]) + 0.1 * jnp.eye(len(xs) // 2)
    weights = lx.linear_solve(lx.MatrixLinearOperator(gram, lx.positive_semidefinite_tag), ys[::2]).value
    return jnp.mean((kernel(xs[1::2], xs[::2]) @ weights - ys[1::2]) ** 2)


xs = jnp.linspace(0, 10, 1000)
ys = jnp.sin(3 * xs) + 0.1 * jr.normal(next(keys), xs.shape)
log_length = jnp.array(0.5)
for _ in range(30):
    error, slope = validation_error(log_length, xs, ys)
    log_length -= 0.3 * slope
print("kernel regression:", error, log_length)
