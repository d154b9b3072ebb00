"""Searches of sorted tables, the interpolation that is built on them, and searches for true elements."""

from functools import partial

import jax
import jax.numpy as jnp
from jax.scipy.interpolate import RegularGridInterpolator

from benchmarks.sweep.cases import Case, array, grad, increasing, indices, uniform


def on_grid(values, axis, points):
    return RegularGridInterpolator((axis, axis), values, fill_value=0.0)(points)


def cases():
    for size, count in (10, 1), (10**6, 1), (100, 100), (16, 10**5), (1000, 10**5), (10**6, 10**5):
        yield Case("searchsorted", jnp.searchsorted, increasing("f32", size), uniform("f32", 0, 1, count))
    for method in "scan", "scan_unrolled", "sort", "compare_all":
        yield Case(
            method, partial(jnp.searchsorted, method=method), increasing("f64", 200), uniform("f64", 0, 1, 30_000)
        )
    in_each_row = jax.vmap(lambda steps, x: jnp.searchsorted(jnp.cumsum(steps), x))
    yield Case("in each row", in_each_row, indices(9, 10**4, 32), indices(100, 10**4))
    yield Case("digitize", jnp.digitize, uniform("f32", 0, 1, 300, 300), increasing("f32", 50))
    for type, size, count in ("f32", 20, 1), ("f32", 1000, 10**5), ("f64", 100, 1000), ("f64", 10**4, 10**5):
        inputs = uniform(type, 0, 1, count), increasing(type, size), array(type, size)
        yield Case("interp", jnp.interp, *inputs)
        yield Case("grad interp", grad(jnp.interp, (0, 2)), *inputs)
    yield Case(
        "on a grid", on_grid, array("f64", 100, 100), increasing("f64", 100), uniform("f64", 0.1, 0.9, 50_000, 2)
    )
    for shape in (100,), (10**6,), (300, 300):
        yield Case("nonzero", partial(jnp.nonzero, size=shape[0]), array("pred", *shape))
    yield Case("compress", lambda x: jnp.compress(x > 0, x, size=len(x)), array("f32", 10**5))
    yield Case("isin", jnp.isin, indices(1000, 10**4), indices(1000, 100))
    yield Case("first true", lambda x: jnp.argmax(x > 2, -1), array("f32", 1000, 1000))
