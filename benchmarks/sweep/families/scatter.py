"""Updates at positions that come from data: segment sums, histograms, sparse products and particles on grids."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import sparse

from benchmarks.sweep.cases import Case, array, grad, indices, permutation, sorted_indices, uniform


def segments(count, reduce=jax.ops.segment_sum, **options):
    return lambda values, ids: reduce(values, ids, count, **options)


def segment_softmax(scores, ids):
    weights = jnp.exp(scores - lax.stop_gradient(jax.ops.segment_max(scores, ids, 5000))[ids])
    return weights / jax.ops.segment_sum(weights, ids, 5000)[ids]


def pass_messages(nodes, senders, receivers):
    return jax.ops.segment_sum(jnp.tanh(nodes[senders] - nodes[receivers]), receivers, len(nodes))


def sparse_product(values, places, dense):
    return sparse.BCOO((values, places), shape=(len(dense), len(dense))) @ dense


def deposit(points):
    """Share each particle among the corners of its cell."""
    grid, cell = jnp.zeros((64,) * points.shape[1]), jnp.floor(points).astype(int)
    for corner in itertools.product((0, 1), repeat=points.shape[1]):
        at = cell + np.array(corner)
        grid = grid.at[tuple(at.T % 64)].add(jnp.prod(1 - abs(points - at), 1))
    return grid


def assemble(blocks, nodes):
    return jnp.zeros((500, 500)).at[nodes[:, :, None], nodes[:, None]].add(blocks)


def triangles(side):
    rows, columns = np.tril_indices(side)
    return lambda packed: jnp.zeros((len(packed), side, side)).at[:, rows, columns].set(packed)


def boundary(field):
    return field.at[0].set(0).at[-1].set(1).at[:, 0].set(field[:, 1]).at[:, -1].set(field[:, -2])


def cases():
    for size, count in (10, 1), (100, 1000), (4, 10**6), (1000, 10**4), (1000, 10**6), (10**5, 10**5), (10**6, 10**6):
        yield Case(f"sum into {size}", segments(size), array("f32", count), indices(size, count))
    for type in "s32", "f64", "c64":
        yield Case("sum into 10000", segments(10**4), array(type, 10**5), indices(10**4, 10**5))
    for size in 100, 50_000:
        add_sorted = segments(size, indices_are_sorted=True)
        yield Case(f"sorted sum into {size}", add_sorted, array("f64", 300_000), sorted_indices(size, 300_000))
    for type, width in ("f32", 2), ("f32", 3), ("f64", 3), ("f32", 16), ("f32", 50), ("f32", 128):
        yield Case("sum rows", segments(5000), array(type, 10**6 // width, width), indices(5000, 10**6 // width))
    for type in "f32", "s32":
        yield Case("max", segments(5000, jax.ops.segment_max), array(type, 10**5), indices(5000, 10**5))
    for type in "pred", "f32", "c128":
        yield Case("set", lambda x, at: jnp.zeros_like(x).at[at].set(x), array(type, 10**5), permutation(10**5))
    yield Case("set rows", lambda x, at: jnp.zeros_like(x).at[at].set(x), array("f32", 10**5, 3), permutation(10**5))
    yield Case("set a few", lambda x, at: x.at[at].set(0), array("f32", 10**6), indices(10**6, 10))
    yield Case(
        "one in each row", lambda x, at: x.at[np.arange(len(x)), at].add(1), array("f32", 10**5, 10), indices(10, 10**5)
    )
    for rows, columns in (3, 10**5), (1000, 1000), (10**5, 6):
        add_columns = jax.vmap(segments(columns), (0, None))
        yield Case("sum columns", add_columns, array("f32", rows, columns), indices(columns, columns))
    for rows, columns in (100, 10**4), (10**5, 8):
        yield Case("sum in each row", jax.vmap(segments(16)), array("f32", rows, columns), indices(16, rows, columns))
    for count, side in (50_000, 3), (300, 40):
        yield Case("triangles", triangles(side), array("f64", count, side * (side + 1) // 2))
    yield Case("bincount", lambda x: jnp.bincount(x, length=256), indices(256, 10**6))
    yield Case("histogram", lambda x: jnp.histogram(x, np.arange(-50, 51) / 16)[0], array("f32", 10**6))
    yield Case("histogram2d", lambda x: jnp.histogram2d(*x, [np.arange(-32, 33) / 8] * 2)[0], array("f64", 2, 10**5))
    yield Case("assemble", assemble, array("f64", 10**4, 4, 4), indices(500, 10**4, 4))
    yield Case("boundary", boundary, array("f64", 300, 300))
    yield Case("interior", lambda x: x.at[1:-1, 1:-1].add(x[2:, 1:-1] - x[:-2, 1:-1]), array("f32", 500, 500))
    yield Case("every other", lambda x: x.at[::2].set(x[1::2]), array("f32", 10**6))
    yield Case("chessboard", lambda x: x.at[::2, 1::2].add(x[1::2, ::2]), array("f64", 500, 500))
    yield Case("one component", lambda x: x.at[:, 1].multiply(-1), array("f32", 10**5, 3))
    edges = indices(5000, 50_000)
    for title, change in ("", lambda function: function), ("grad ", grad):
        yield Case(f"{title}softmax", change(segment_softmax), array("f32", 50_000), edges)
        yield Case(f"{title}messages", change(pass_messages), array("f32", 5000, 32), edges, edges)
        for rank in 2, 3:
            yield Case(f"{title}deposit", change(deposit), uniform("f32", 0, 64, 50_000, rank))
    for dense in array("f64", 10**4), array("f64", 10**4, 8):
        yield Case("sparse product", sparse_product, array("f64", 10**5), indices(10**4, 10**5, 2), dense)
