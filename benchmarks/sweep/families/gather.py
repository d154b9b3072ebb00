"""Reads at positions that come from data: table lookups, rows, windows and interpolation."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.ndimage import map_coordinates

from benchmarks.sweep.cases import Case, array, grad, indices, permutation, uniform


def take(table, at):
    return table[at]


def along_rows(table, at):
    return jnp.take_along_axis(table, at, -1)


def patches(image, corners):
    return jax.vmap(lambda corner: lax.dynamic_slice(image, corner, (7, 7)))(corners)


def resample(image, places):
    return map_coordinates(image, list(places), order=1)


def springs(points, ends):
    return jnp.sqrt(((points[ends[:, 0]] - points[ends[:, 1]]) ** 2).sum(-1) + 1)


def neighbour_forces(points, neighbours):
    apart = points[:, None] - points[neighbours]
    return (apart / (1 + (apart**2).sum(-1, keepdims=True)) ** 2).sum(1)


def padded_sparse_product(values, columns, vector):
    return (values * vector[columns]).sum(1)


def cases():
    for size, count in (10, 1), (1000, 1000), (1000, 10**6), (10**6, 10**5), (10**7, 10**6):
        yield Case("take", take, array("f32", size), indices(size, count))
    for type in "pred", "u8", "bf16", "f64", "c64", "c128":
        yield Case("take", take, array(type, 10**4), indices(10**4, 10**5))
    yield Case("permute", take, array("f64", 10**6), permutation(10**6))
    yield Case("take, filled", jnp.take, array("f32", 10**4), indices(11_000, 10**5, type="s64"))
    for type, width in ("f32", 2), ("f32", 3), ("f64", 3), ("f32", 8), ("f32", 17), ("f32", 128), ("c64", 4):
        yield Case("rows", take, array(type, 10**4, width), indices(10**4, 600_000 // width))
    for rows, columns in (3, 10**4), (1000, 1000), (10**5, 8):
        yield Case("columns", lambda x, at: x[:, at], array("f32", rows, columns), indices(columns, columns))
    for rows, columns, count in (10**5, 10, 1), (10**5, 4, 4), (1000, 1000, 100):
        yield Case("along rows", along_rows, array("f32", rows, columns), indices(columns, rows, count))
    yield Case("grad along rows", grad(along_rows), array("f32", 10**4, 100), indices(100, 10**4, 1))
    yield Case("points", lambda x, at: x[tuple(at.T)], array("f64", 64, 64, 64), indices(64, 10**5, 3))
    yield Case("diagonal", lambda x: jnp.diagonal(x, 0, 1, 2), array("f32", 10**4, 6, 6))
    yield Case(
        "repeat", lambda x, n: jnp.repeat(x, n, total_repeat_length=10**5), array("f32", 50_000), indices(5, 50_000)
    )
    for title, change in ("", lambda function: function), ("grad ", grad):
        yield Case(f"{title}patches", change(patches), array("f32", 256, 256), indices(249, 5000, 2))
        yield Case(f"{title}bilinear", change(resample), array("f32", 512, 512), uniform("f32", 0, 511, 2, 300, 300))
        yield Case(f"{title}trilinear", change(resample), array("f64", 48, 48, 48), uniform("f64", 0, 47, 3, 50_000))
        yield Case(f"{title}springs", change(springs), array("f64", 10**4, 3), indices(10**4, 10**5, 2))
        yield Case(f"{title}neighbours", change(neighbour_forces), array("f32", 5000, 3), indices(5000, 5000, 40))
    for width in 5, 27:
        inputs = array("f64", 30_000, width), indices(30_000, 30_000, width), array("f64", 30_000)
        yield Case("sparse product", padded_sparse_product, *inputs)
