"""Expressions that name a large array and need little of it, where a missed rewrite changes the order of the cost."""

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.sweep.cases import Case, array, grad, indices

N, TURNS = 50_000, 300


def at_each(step):
    return lambda x, places: lax.scan(lambda x, i: (step(x, i), None), x, places)[0]


def reading_each(read):
    return lambda x, places: lax.scan(lambda total, i: (total / 2 + read(x, i), None), 0.0, places)[0]


UPDATES = {
    "select of add": lambda x, i: jnp.where(x[i] > 0, x.at[i].add(-1), x),
    "select of set": lambda x, i: jnp.where(x[i] > 0, x, x.at[i].set(1)),
    "select of slice": lambda x, i: jnp.where(x[i] > 0, lax.dynamic_update_slice(x, jnp.ones(4), (i,)), x),
    "select of two": lambda x, i: jnp.where(x[i] > 0, x.at[i].set(0), x.at[i].set(2)),
    "select of swap": lambda x, i: jnp.where(x[i] > x[0], x.at[i].set(x[0]).at[0].set(x[i]), x),
    "plus a scatter": lambda x, i: x + jnp.zeros_like(x).at[i].add(1),
    "switch": lambda x, i: lax.switch(i % 3, [lambda: x, lambda: x.at[i].set(0), lambda: x.at[i // 2].mul(2)]),
    "old value later": lambda x, i: x.at[i].set(0).at[i // 2].add(x[i]),
}
READS = {
    "element": lambda x, i: jnp.sin(x[i]),
    "window": lambda x, i: (lax.dynamic_slice(x, (i,), (8,)) ** 2).sum(),
    "several": lambda x, i: x[jnp.arange(5) * i // 5].sum() * x[i],
    "element of a function": lambda x, i: jnp.tanh(x)[i],
    "element of a join": lambda x, i: jnp.concatenate([x, x[::-1]])[i],
    "a fixed element": lambda x, i: x[7] * i,
}
WHOLE = {
    "sum of a broadcast": lambda x: jnp.broadcast_to(x[:2000], (2000, 2000)).sum(0),
    "product with a broadcast": lambda x: jnp.broadcast_to(x[:500], (500, 500)) @ x.reshape(500, -1),
    "diagonal of an outer product": lambda x: jnp.diag(jnp.outer(x[:2000], x[-2000:])),
    "corner of a shared function": lambda x: (y := jnp.exp(x[:1000, None] * x[:1000]))[0].sum() + y[:, 0].sum(),
    "row of a product": lambda x: (x.reshape(500, -1) @ x.reshape(-1, 500))[3],
    "product with a diagonal": lambda x: jnp.diag(x[:500]) @ x.reshape(500, -1),
    "trace of a product": lambda x: jnp.trace(x.reshape(500, -1) @ x.reshape(-1, 500)),
    "sum of padding": lambda x: jnp.pad(x[:100], 10**6).sum(),
    "one of many sums": lambda x: jnp.sin(x[:1000, None] + x[:1000]).sum(1)[5],
    "many gathers differentiated": jax.grad(lambda x: sum(x[jnp.arange(50) * n].prod() for n in range(1, 30))),
    "many elements differentiated": jax.grad(lambda x: sum(x[n] * x[n + 1] for n in range(60))),
}


def cases():
    for name, step in UPDATES.items():
        yield Case(name, at_each(step), array("f32", N), indices(N - 8, TURNS))
    yield Case("grad update", grad(at_each(lambda x, i: x.at[i].set(x[i] ** 2))), array("f32", N), indices(N, TURNS))
    for name, read in READS.items():
        yield Case(name, reading_each(read), array("f32", N), indices(N - 8, TURNS))
        yield Case(f"grad {name}", grad(reading_each(read)), array("f32", N), indices(N - 8, TURNS))
    for name, function in WHOLE.items():
        yield Case(name, function, array("f32", N))
