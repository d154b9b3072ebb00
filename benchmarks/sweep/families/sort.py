"""Sorts, and what is built on them: ranks, medians, the largest few and unique values."""

from functools import partial

import jax.numpy as jnp
from jax import lax

from benchmarks.sweep.cases import Case, array, grad, increasing, indices


def median_filter(image):
    shifted = [jnp.roll(image, (down, across), (0, 1)) for down in (-1, 0, 1) for across in (-1, 0, 1)]
    return jnp.median(jnp.stack(shifted), 0)


def nearest(points):
    return lax.top_k(-abs(points[:, None] - points), 8)[0]


def cases():
    for shape in (1,), (30,), (1000,), (30_000,), (500_000,), (50_000, 3), (10**4, 16), (1000, 100), (100, 2000):
        yield Case("sort", jnp.sort, array("f32", *shape))
    for type in "pred", "u8", "s16", "s32", "s64", "bf16", "f64", "c64":
        yield Case("sort", jnp.sort, array(type, 50_000))
    for shape in (5, 30_000), (300, 300):
        yield Case("sort columns", partial(jnp.sort, axis=0), array("f64", *shape))
    for type, shape in ("f32", (100,)), ("f32", (10**5,)), ("f64", (10**5,)), ("f32", (10**4, 8)), ("s32", (300, 300)):
        yield Case("argsort", jnp.argsort, array(type, *shape))
    yield Case("sort, already sorted", jnp.sort, increasing("f64", 10**5))
    yield Case("argsort, already sorted", jnp.argsort, increasing("f32", 10**5))
    yield Case("argsort, few values", jnp.argsort, indices(100, 10**5))
    yield Case("descending", partial(jnp.sort, descending=True), array("f32", 10**5))
    yield Case("unstable", partial(jnp.sort, stable=False), array("s32", 10**5))
    yield Case("grad sort", grad(lambda x: jnp.diff(jnp.sort(x))), array("f32", 50_000))
    for shape in (50_000,), (1000, 50):
        yield Case("two keys", lambda *keys: jnp.lexsort(keys), array("f32", *shape), indices(100, *shape))
    for shape in (10**5,), (10**4, 9):
        yield Case("median", partial(jnp.median, axis=-1), array("f32", *shape))
    yield Case("median filter", median_filter, array("f32", 128, 128))
    yield Case("unique", partial(jnp.unique, size=1000, return_counts=True), indices(1000, 50_000))
    yield Case("unique rows", partial(jnp.unique, size=1000, axis=0), indices(10, 10**4, 3))
    yield Case("partition", lambda x: jnp.sort(jnp.partition(x, 100)[:100]), array("f32", 30_000))
    for shape, k in ((10,), 1), ((10**6,), 10), ((10**5,), 100), ((10**5,), 1000), ((10**5, 8), 2), ((1000, 1000), 200):
        yield Case(f"top {k}", partial(lax.top_k, k=k), array("f32", *shape))
    yield Case("top 10, already sorted", partial(lax.top_k, k=10), increasing("f32", 10**5))
    yield Case("nearest", nearest, array("f64", 500))
