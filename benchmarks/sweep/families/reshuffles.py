"""Moves that need no index from data: transposes, joins, padding, rolls, reversals and slices."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.sweep.cases import Case, array, grad, indices


def shifted_by(x, steps):
    return jnp.roll(x, steps, -1)


def stream(cells):
    """Move each of a lattice's nine populations one step in its own direction."""
    return jnp.stack([jnp.roll(cells[..., n], (n // 3 - 1, n % 3 - 1), (0, 1)) for n in range(9)], -1)


def cases():
    for shape in (
        (1, 1),
        (30, 30),
        (1000, 1000),
        (1024, 1024),
        (3000, 3000),
        (300_000, 3),
        (3, 300_000),
        (10**5, 7),
        (7, 10**5),
    ):
        yield Case("transpose", jnp.transpose, array("f32", *shape))
    for type in "u8", "bf16", "f64", "c64", "c128":
        yield Case("transpose", jnp.transpose, array(type, 700, 700))
    for order in (0, 2, 1), (1, 0, 2), (2, 0, 1), (2, 1, 0):
        for shape in (100, 100, 100), (500, 500, 3):
            yield Case(f"transpose {order}", partial(jnp.transpose, axes=order), array("f32", *shape))
    yield Case("reverse axes", jnp.transpose, array("c64", *[2] * 16))
    yield Case("swap two axes", lambda x: jnp.swapaxes(x, 3, 14), array("c64", *[2] * 16))
    for type, side in ("f32", 2), ("f32", 3), ("f64", 3), ("f32", 4), ("f32", 6), ("f64", 12):
        yield Case("symmetrise", lambda a: (a + a.mT) / 2, array(type, 400_000 // side**2, side, side))
    for count in 2, 3, 6, 12:
        yield Case(
            f"stack {count}", lambda x, count=count: jnp.stack([x * n for n in range(count)], -1), array("f32", 10**5)
        )
        yield Case("unstack", lambda x: list(x.T), array("f64", 50_000, count))
    for axis in 0, 1:
        for shape in (10**5, 3), (700, 700):
            x = array("f32", *shape)
            yield Case(f"concatenate along {axis}", lambda *xs, axis=axis: jnp.concatenate(xs, axis), x, x)
            yield Case(f"roll along {axis}", partial(jnp.roll, shift=1, axis=axis), x)
            yield Case(f"flip along {axis}", partial(jnp.flip, axis=axis), x)
            yield Case(f"repeat along {axis}", partial(jnp.repeat, repeats=3, axis=axis), x)
            yield Case(f"tile along {axis}", partial(jnp.tile, reps=(3 - 2 * axis, 1 + 2 * axis)), x)
            yield Case(f"diff along {axis}", partial(jnp.diff, axis=axis), x)
    for mode in "constant", "edge", "reflect", "wrap":
        yield Case(f"pad, {mode}", partial(jnp.pad, pad_width=3, mode=mode), array("f32", 700, 700))
        yield Case(f"grad pad, {mode}", grad(partial(jnp.pad, pad_width=1, mode=mode)), array("f64", 50, 50, 50))
    yield Case("pad between", lambda x: lax.pad(x, 0.0, [(0, 1, 1)] * 2), array("f32", 500, 500))
    for step in 2, 5, 16:
        yield Case(f"step {step}", lambda x, step=step: x[::step], array("f32", 10**6))
    yield Case("grad step 2", grad(lambda x: x[::2, ::2]), array("f32", 700, 700))
    yield Case("roll by data", shifted_by, array("f32", 10**6), indices(10**6))
    yield Case("roll each row", jax.vmap(shifted_by), array("f32", 1000, 500), indices(500, 1000))
    yield Case("fftshift", jnp.fft.fftshift, array("c64", 512, 512))
    yield Case("tril", jnp.tril, array("f64", 10**4, 5, 5))
    yield Case("cross", jnp.cross, array("f32", 10**5, 3), array("f32", 10**5, 3))
    yield Case("outer", jax.vmap(jnp.outer), array("f64", 50_000, 3), array("f64", 50_000, 3))
    yield Case("kron", jnp.kron, array("f32", 200, 200), array("f32", 3, 3))
    yield Case("one hot", partial(jax.nn.one_hot, num_classes=10), indices(10, 10**5))
    yield Case("packbits", jnp.packbits, array("pred", 10**6))
    yield Case("grey", lambda x: (x * jnp.array([0.3, 0.6, 0.1])).sum(-1), array("u8", 512, 512, 3))
    yield Case("stream", stream, array("f32", 200, 200, 9))
