"""The samplers of `jax.random`, with one key for a whole array and with a key for each element."""

import jax
import numpy as np
from jax import lax, random

from benchmarks.sweep.cases import KEY, Case, array, grad, uniform

REJECTIONS = 0.01
"""The share of draws that may differ from XLA's because a last bit decided whether they were accepted."""


def sampler(draw, *shape, **options):
    return lambda key, *parameters: draw(key, *parameters, shape=shape, **options)


def walk(key, start):
    def step(state, _):
        key, used = random.split(state[0])
        return (key, 0.9 * state[1] + random.normal(used, start.shape)), None

    return lax.scan(step, (key, start), length=1000)[0][1]


def cases():
    for size in 1, 1000, 10**6:
        yield Case(f"uniform {size}", sampler(random.uniform, size), KEY)
        yield Case(f"normal {size}", sampler(random.normal, size), KEY)
    yield Case("normal 100000x3", sampler(random.normal, 10**5, 3), KEY)
    for type in np.float64, np.complex64:
        yield Case(f"normal {type.__name__}", sampler(random.normal, 10**5, dtype=type), KEY, x64=True)
    yield Case("bytes", sampler(random.bits, 10**6, dtype=np.uint8), KEY)
    yield Case("split", lambda key: random.key_data(random.split(key, 10**5)), KEY)
    yield Case("a key each", lambda key: jax.vmap(sampler(random.normal, 3))(random.split(key, 50_000)), KEY)
    yield Case("rbg", lambda key: random.uniform(random.key(random.bits(key), impl="rbg"), (10**6,)), KEY)
    for draw in random.bernoulli, random.exponential, random.gumbel, random.laplace:
        yield Case(draw.__name__, sampler(draw, 10**5), KEY)
    for x64 in False, True:
        yield Case(f"randint, {32 << x64} bits", sampler(random.randint, 10**5, minval=0, maxval=1000), KEY, x64=x64)
    yield Case("truncated normal", sampler(random.truncated_normal, 10**5, lower=-1, upper=2), KEY)
    for size in 1, 5000:
        for draw in random.gamma, random.poisson, random.t:
            yield Case(draw.__name__, sampler(draw, size), KEY, uniform("f32", 0.5, 20, size), outliers=REJECTIONS)
    shapes = uniform("f64", 0.5, 5, 2000)
    yield Case("beta", random.beta, KEY, shapes, shapes, outliers=REJECTIONS)
    yield Case("grad gamma", grad(random.gamma, 1), KEY, shapes, outliers=REJECTIONS)
    yield Case("dirichlet", random.dirichlet, KEY, uniform("f32", 0.5, 5, 500, 8), outliers=REJECTIONS)
    yield Case(
        "binomial", lambda key, p: random.binomial(key, 50, p), KEY, uniform("f32", 0, 1, 5000), outliers=REJECTIONS
    )
    for shape in (10,), (10**5, 4), (300, 1000):
        yield Case("categorical", random.categorical, KEY, array("f32", *shape), outliers=REJECTIONS)
    for size in 100, 50_000:
        yield Case(f"permutation {size}", lambda key, size=size: random.permutation(key, size), KEY)
    weights = uniform("f64", 0, 1, 10**4)
    yield Case("choice", lambda key, p: random.choice(key, len(p), (len(p),), p=p), KEY, weights)
    yield Case("choice, distinct", lambda key, p: random.choice(key, len(p), (100,), False, p), KEY, weights)
    for size in 1, 100:
        yield Case("walk", walk, KEY, array("f32", size))
