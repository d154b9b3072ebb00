"""Scans with small state, which XLA compiles into one function, and loops under `vmap`."""

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.sweep.cases import Case, array, grad, uniform

TURNS = 2000

# Each step takes the state and one input of the same shape. None is chaotic, so the two compilers' results agree.
SCALAR_STEPS = {
    "linear": lambda x, u: 0.9 * x + u,
    "sine": lambda x, u: 0.5 * jnp.sin(x) + u,
    "exp": lambda x, u: jnp.exp(-x * x) / 2 + u,
    "log": lambda x, u: jnp.log(1 + x * x) / 2 + u,
    "tanh": lambda x, u: jnp.tanh(x / 2 + u),
    "power": lambda x, u: (abs(x) + 1) ** 0.3 + u,
    "root and quotient": lambda x, u: x / jnp.sqrt(2 + x * x) + u,
    "atan2": lambda x, u: jnp.arctan2(x, 2 + u * u) + u,
    "clip": lambda x, u: jnp.clip(x + u, -1, 1),
    "logaddexp": lambda x, u: jnp.logaddexp(x - 1, u),
    "modulo": lambda x, u: (x / 8 + u) % 7,
    "branch": lambda x, u: lax.cond(u > 0, lambda: x / 2 + u, lambda: -x / 3),
}
VECTOR_STEPS = {
    "linear": SCALAR_STEPS["linear"],
    "tanh": SCALAR_STEPS["tanh"],
    "normalise": lambda x, u: (x + u) / (1 + jnp.linalg.norm(x + u)),
    "softmax": lambda x, u: jax.nn.softmax(x + u),
    "roll": lambda x, u: 0.4 * (jnp.roll(x, 1) + jnp.roll(x, -1)) + u,
    "shift register": lambda x, u: jnp.append(x[1:], x @ u / len(x) + u[0]),
    "matrix": lambda x, u: jnp.cos(jnp.arange(len(x) ** 2.0)).reshape(len(x), -1) @ x / len(x) + u,
    "outer": lambda x, u: jnp.sin(x[:, None] - x).mean(1) / 4 + u,
    "viterbi": lambda x, u: (x[:, None] - abs(u[:, None] - u)).max(0) + u,
    "argmax": lambda x, u: (x / 2 + u).at[jnp.argmax(u)].set(x[jnp.argmin(u)]),
    "cumsum": lambda x, u: jnp.cumsum(x) / (2 * len(x)) + u,
    "sort": lambda x, u: jnp.sort(x / 2 + u),
    "interp": lambda x, u: jnp.interp(x / 4, jnp.linspace(-1, 1, len(u)), u / len(u)) + u,
    "elements": lambda x, u: u.at[0].add(x[1] * x[-1] / 9).at[2].multiply(jnp.cos(x[0]) / 2),
}


def scanned(step):
    return lambda inputs: lax.scan(lambda x, u: (step(x, u),) * 2, inputs[0], inputs)[1]


def escape_time(c):
    def step(state):
        return state[0] ** 2 + c, state[1] + 1

    return lax.while_loop(lambda state: (abs(state[0]) < 2) & (state[1] < 50), step, (c, 0))[1]


def collatz(n):
    def step(state):
        return jnp.where(state[0] % 2, 3 * state[0] + 1, state[0] // 2), state[1] + 1

    return lax.while_loop(lambda state: state[0] > 1, step, (n, 0))[1]


def random_walk(x):
    def step(state, _):
        key, subkey = jax.random.split(state[1])
        return (0.9 * state[0] + jax.random.normal(subkey, x.shape, x.dtype), key), None

    return lax.scan(step, (x, jax.random.key(0)), length=500)[0][0]


def cases():
    for type in ("f32", "f64"):
        for name, step in SCALAR_STEPS.items():
            yield Case(name, scanned(step), array(type, 4 * TURNS))
        for shape in [(), (3,), (40,)]:
            yield Case("random walk", random_walk, array(type, *shape))
    for name, step in VECTOR_STEPS.items():
        for type, size in [("f64", 3), ("f32", 6), ("f64", 12), ("f32", 50)]:
            yield Case(name, scanned(step), array(type, TURNS, size))
        yield Case(f"grad {name}", grad(scanned(step)), array("f64", TURNS, 5))
    for name in ("linear", "sine", "branch"):
        yield Case(f"grad {name}", grad(scanned(SCALAR_STEPS[name])), array("f64", TURNS))
        yield Case(f"vmap {name}", jax.vmap(scanned(SCALAR_STEPS[name])), array("f32", 300, 500))
    for name in ("normalise", "matrix", "elements"):
        yield Case(f"vmap {name}", jax.vmap(scanned(VECTOR_STEPS[name])), array("f32", 1000, 100, 4))
    yield Case("escape time", jax.vmap(escape_time), array("c64", 100_000), outliers=0.001)
    yield Case("collatz", jax.vmap(collatz), uniform("s64", 1, 10**6, 20_000))
    yield Case("map of collatz", lambda n: lax.map(collatz, n), uniform("s64", 1, 10**6, 500))
