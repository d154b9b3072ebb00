"""Pooling, moving windows, stencils and the resizing of images."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.sweep.cases import Case, array, grad


def moving(operator, initial, window, strides=None, padding="SAME"):
    return lambda x: lax.reduce_window(x, np.array(initial, x.dtype), operator, window, strides, padding)


largest, total = partial(moving, lax.max, -np.inf), partial(moving, lax.add, 0)


def periodic_laplacian(x):
    return sum(jnp.roll(x, step, axis) - x for axis in range(x.ndim) for step in (1, -1))


def padded_laplacian(x):
    p = jnp.pad(x, 1, "edge")
    return p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * x


def life(cells):
    count = sum(jnp.roll(cells.astype(np.uint8), (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1))
    return (count == 3) | (cells & (count == 4))


def cases():
    for size, window in (100, 3), (10**6, 5), (10**5, 100), (10**4, 2000):
        yield Case(f"sum of {window}", total((window,)), array("f32", size))
    yield Case("max of 50", largest((50,)), array("f64", 10**5))
    for side in 3, 15:
        yield Case(f"max of {side}x{side}", largest((side, side)), array("f32", 300, 300))
        yield Case(f"sum of {side}x{side}", total((side, side)), array("f64", 300, 300))
    yield Case("max of 5x5", moving(lax.max, 0, (5, 5)), array("u8", 512, 512))
    yield Case("any of 3x3", moving(lax.bitwise_or, False, (3, 3)), array("pred", 512, 512))
    yield Case("sum of 3x3x3", total((3, 3, 3)), array("f32", 64, 64, 64))
    yield Case("sum of 5x5x1", total((5, 5, 1)), array("f32", 256, 256, 3))
    for title, change in ("", lambda function: function), ("grad ", grad):
        for shape, window in ((8, 64, 64, 16), (1, 2, 2, 1)), ((8, 16, 64, 64), (1, 1, 2, 2)), ((10**6,), (10,)):
            yield Case(f"{title}max pool", change(largest(window, window, "VALID")), array("f32", *shape))
            yield Case(f"{title}sum pool", change(total(window, window, "VALID")), array("f32", *shape))
        yield Case(f"{title}overlapping pool", change(largest((1, 3, 3, 1), (1, 2, 2, 1))), array("f32", 8, 56, 56, 16))
        yield Case(f"{title}max of 7x7", change(largest((7, 7))), array("f32", 200, 200))
        for shape in (10**5,), (500, 500), (64, 64, 64):
            yield Case(f"{title}periodic laplacian", change(periodic_laplacian), array("f64", *shape))
        yield Case(f"{title}padded laplacian", change(padded_laplacian), array("f32", 500, 500))
    yield Case("gradient", jnp.gradient, array("f64", 64, 64, 64))
    yield Case("life", life, array("pred", 512, 512))
    for method in "nearest", "linear":
        yield Case(
            f"resize, {method}",
            partial(jax.image.resize, shape=(384, 384, 3), method=method),
            array("f32", 128, 128, 3),
        )
