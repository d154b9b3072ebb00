"""Products of matrices and vectors: square, narrow, batched, of every type, and inside loops."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.sweep.cases import Case, array, grad


def product(equation, left, right, type="f32", differentiated=False):
    """Yield the case of one einsum, and that of its gradients if it is `differentiated`."""

    def function(a, b):
        return jnp.einsum(equation, a, b)

    inputs = array(type, *left), array(type, *right)
    yield Case(equation, function, *inputs)
    if differentiated:
        yield Case(f"grad of {equation}", grad(function, (0, 1)), *inputs)


def quantized(a, b):
    return jnp.matmul(a.astype(np.int8), b.astype(np.int8), preferred_element_type=np.int32)


def recurrence(w, u, xs):
    return lax.scan(lambda h, x: (jnp.tanh(0.05 * (h @ w + x @ u)), None), jnp.zeros_like(xs[0] @ u), xs)[0]


def neural_ode(a, b, y):
    return lax.fori_loop(0, 100, lambda _, y: y + 1e-4 * (jnp.tanh(y @ a.T) @ b.T), y)


def cases():
    for side in 1, 8, 50, 200, 1000:
        yield from product("mk,kn", (side, side), (side, side), differentiated=side in (50, 200))
    yield from product("km,kn", (1024, 1024), (1024, 1024))
    yield from product("mk,nk", (509, 521), (499, 521))
    for type in "f64", "c64", "c128", "s32", "s64", "bf16":
        yield from product("mk,kn", (300, 300), (300, 300), type)
        yield from product("mk,k", (1000, 1000), (1000,), type)
    yield Case("s8 into s32", quantized, array("u8", 512, 512), array("u8", 512, 512))

    for length in 100, 10**7:
        yield from product("k,k", (length,), (length,))
    for rows, columns in (200, 200), (3001, 3001), (200_000, 10), (10, 200_000):
        yield from product("mk,k", (rows, columns), (columns,), differentiated=True)
        yield from product("k,kn", (rows,), (rows, columns))
    for rows in 4, 16:
        yield from product("mk,kn", (rows, 1021), (1021, 2039), differentiated=True)
        yield from product("mk,nk", (rows, 1021), (2039, 1021))
    for rows, depth, columns in (10**6, 3, 3), (10**5, 8, 8), (50_000, 64, 2), (2000, 1000, 4), (4096, 512, 10):
        yield from product("mk,kn", (rows, depth), (depth, columns), differentiated=True)
    yield from product("mk,nk", (2000, 3), (2000, 3))
    yield from product("km,kn", (50_021, 23), (50_021, 23))
    yield from product("mk,nk", (8, 200_000), (8, 200_000))

    for batch, side in (200_000, 2), (100_000, 3), (50_000, 4), (10_000, 8), (500, 32):
        yield from product("bmk,bkn->bmn", (batch, side, side), (batch, side, side), differentiated=True)
    yield from product("bmk,bkn->bmn", (20_000, 6, 6), (20_000, 6, 6), "f64")
    yield from product("bmk,bkn->bmn", (20_000, 2, 2), (20_000, 2, 2), "c128")
    yield from product("bmk,bk->bm", (10_000, 12, 12), (10_000, 12), differentiated=True)
    yield from product("qhd,khd->hqk", (197, 6, 48), (197, 6, 48), differentiated=True)
    yield from product("aibj,jcid->abcd", (16, 12, 16, 12), (12, 16, 12, 16), "f64")

    for batch, width in (3, 67), (32, 256):
        inputs = array("f32", width, width), array("f32", 29, width), array("f32", 50, batch, 29)
        yield Case("recurrence", recurrence, *inputs)
        yield Case("grad of a recurrence", grad(recurrence, (0, 1)), *inputs)
    for state in (32,), (16, 32):
        yield Case("neural ODE", neural_ode, array("f32", 128, 32), array("f32", 32, 128), array("f32", *state))
