"""Running sums, products and extremes along an axis, and scans by other associative operators."""

from functools import partial

import jax.numpy as jnp
from jax import lax

from benchmarks.sweep.cases import Case, array, grad, uniform


def recurrence(decay, drive):
    return lax.associative_scan(lambda x, y: (x[0] * y[0], y[0] * x[1] + y[1]), (decay, drive))[1]


def cases():
    for size in 1, 100, 10**4, 10**6, 10**7:
        yield Case("cumsum", jnp.cumsum, array("f32", size))
    for type in "pred", "u8", "s32", "s64", "f64", "c64":
        yield Case("cumsum", jnp.cumsum, array(type, 10**6))
    for shape in (300_000, 3), (50_000, 20), (1000, 1000), (3, 300_000):
        for axis in 0, 1:
            yield Case(f"cumsum along {axis}", partial(jnp.cumsum, axis=axis), array("f32", *shape))
    yield Case("cumsum along 1", partial(jnp.cumsum, axis=1), array("f64", 1000, 100, 3))
    yield Case("summed area", lambda x: x.cumsum(0).cumsum(1), array("f64", 512, 512))
    yield Case("cummax", lax.cummax, array("f32", 10**6))
    yield Case("cummin, backward", partial(lax.cummin, reverse=True), array("s32", 10**6))
    yield Case("cumlogsumexp", lax.cumlogsumexp, array("f32", 10**5))
    for title, change in ("", lambda function: function), ("grad ", grad):
        yield Case(f"{title}cumsum", change(jnp.cumsum), array("f64", 10**5))
        yield Case(f"{title}cumprod", change(partial(jnp.cumprod, axis=1)), uniform("f32", 0.9, 1, 4096, 64))
        for shape in (10**4,), (1024, 64):
            yield Case(f"{title}recurrence", change(recurrence), uniform("f32", 0, 1, *shape), array("f32", *shape))
