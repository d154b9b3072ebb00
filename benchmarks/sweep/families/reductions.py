"""Sums and other reductions along every kind of axis, and the pairwise interactions that are reduced at once."""

from functools import partial

import jax
import jax.numpy as jnp

from benchmarks.sweep.cases import Case, array, grad, uniform


def squared_distances(x, y):
    return ((x[:, None] - y) ** 2).sum(-1)


def kernel_sum(x, y):
    return jnp.exp(-squared_distances(x, y)).sum(1)


def gravity(points):
    apart = points[:, None] - points
    return (apart * ((apart**2).sum(-1, keepdims=True) + 0.1) ** -1.5).sum(1)


def periodic_energy(points):
    apart = points[:, None] - points
    inverse = 1 / (((apart - jnp.round(apart)) ** 2).sum(-1) + 0.01)
    return jnp.triu(inverse**6 - inverse**3, 1).sum()


def mixture(means, points):
    return jax.nn.logsumexp(-squared_distances(points, means), 1)


def cases():
    for size in 1, 1000, 10**5, 10**7:
        yield Case("sum", jnp.sum, array("f32", size))
    for type in "pred", "u8", "s64", "bf16", "f64", "c64":
        yield Case("sum", jnp.sum, array(type, 10**6))
    for shape in (300_000, 3), (150_000, 7), (50_000, 20), (1000, 1000), (3, 300_000):
        for axis in 0, 1:
            for reduce in jnp.sum, jnp.max, jnp.argmin:
                yield Case(f"{reduce.__name__} along {axis}", partial(reduce, axis=axis), array("f32", *shape))
    for axes in (1,), (0, 2), (0, 1):
        for shape in (100, 100, 100), (20_000, 10, 3):
            yield Case(f"sum along {axes}", partial(jnp.sum, axis=axes), array("f64", *shape))
    for reduce in jnp.max, jnp.argmax, jnp.var, jnp.nanmean, jnp.linalg.norm, jax.nn.logsumexp:
        yield Case(reduce.__name__, reduce, array("f64", 10**6))
    for shape in (10**6,), (10**5, 10), (1000, 1000):
        yield Case("all", partial(jnp.all, axis=-1), array("pred", *shape))
    yield Case("standardise", partial(jax.nn.standardize, axis=0), array("f32", 10**5, 10))
    for title, change in ("", lambda function: function), ("grad ", grad):
        for width in 3, 5, 10, 24, 1000:
            yield Case(f"{title}softmax", change(jax.nn.softmax), array("f32", 500_000 // width, width))
        yield Case(f"{title}norm", change(partial(jnp.linalg.norm, axis=1)), array("f64", 10**5, 3))
        yield Case(f"{title}prod", change(partial(jnp.prod, axis=1)), array("f32", 50_000, 6))
        yield Case(f"{title}max", change(partial(jnp.max, axis=1)), array("f32", 10**4, 50))
        for type, width in ("f32", 2), ("f64", 3), ("f32", 8):
            yield Case(f"{title}kernel sum", change(kernel_sum), array(type, 700, width), array(type, 600, width))
        yield Case(f"{title}gravity", change(gravity), array("f32", 500, 3))
        yield Case(f"{title}periodic energy", change(periodic_energy), uniform("f64", 0, 1, 500, 3))
        yield Case(f"{title}mixture", change(mixture), array("f32", 6, 2), array("f32", 50_000, 2))
    for width in 3, 16:
        inputs = array("f64", 20_000, width), array("f64", 12, width)
        yield Case("nearest centre", lambda x, y: squared_distances(x, y).argmin(1), *inputs)
