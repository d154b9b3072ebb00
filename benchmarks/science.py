"""Scientific programs with long loops and small arrays, for the shared field benchmark:

PYTHONPATH=. .venv/bin/python ../shared/bench/field.py --programs benchmarks.science
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import ode, sparse
from jax.scipy.ndimage import map_coordinates

PROGRAMS = {}


def program(x64=False):
    def add(builder):
        PROGRAMS[builder.__name__] = {"build": lambda: builder(np.random.default_rng(1)), "x64": x64}
        return builder

    return add


def normal(rng, *shape, scale=1.0, dtype=np.float32):
    return (scale * rng.standard_normal(shape)).astype(dtype)


def runge_kutta(slope, y, dt):
    k1 = slope(y)
    k2 = slope(y + dt / 2 * k1)
    k3 = slope(y + dt / 2 * k2)
    return y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + slope(y + dt * k3))


@program(x64=True)
def epidemic_grad(rng):
    def loss(rates, seen):
        def slope(y):
            infections, onsets, recoveries = rates[0] * y[0] * y[2], rates[1] * y[1], rates[2] * y[2]
            return jnp.array([-infections, infections - onsets, onsets - recoveries, recoveries])

        def day(y, cases):
            y = runge_kutta(slope, y, 0.05)
            return y, (y[2] - cases) ** 2

        return lax.scan(day, jnp.array([0.99, 0.01, 0, 0]), seen)[1].sum()

    return jax.grad(loss), (np.array([0.5, 0.2, 0.1]), rng.random(3000) / 10)


@program(x64=True)
def adaptive_orbit(rng):
    def slope(y, _):
        return jnp.concatenate([y[3:], -y[:3] / jnp.linalg.norm(y[:3]) ** 3])

    return lambda y, t: ode.odeint(slope, y, t), (np.array([1, 0, 0, 0, 1.1, 0.1]), np.linspace(0, 100, 200))


@program(x64=True)
def three_body(rng):
    def f(x, v):
        def step(_, state):
            apart = state[0][:, None] - state[0]
            v = state[1] - 1e-3 * (apart / ((apart**2).sum(-1, keepdims=True) + 1) ** 1.5).sum(1)
            return state[0] + 1e-3 * v, v

        return lax.fori_loop(0, 5000, step, (x, v))

    return f, (normal(rng, 3, 3, dtype=float), normal(rng, 3, 3, scale=0.1, dtype=float))


@program()
def ising_single_flips(rng):
    def f(spins, seed):
        def flip(_, state):
            spins, key = state
            key, place, coin = jax.random.split(key, 3)
            i, j = jax.random.randint(place, (2,), 0, 32)
            around = spins[i - 1, j] + spins[(i + 1) % 32, j] + spins[i, j - 1] + spins[i, (j + 1) % 32]
            accepts = jax.random.uniform(coin) < jnp.exp(-0.8 * spins[i, j] * around)
            return spins.at[i, j].multiply(jnp.where(accepts, -1, 1)), key

        return lax.fori_loop(0, 2000, flip, (spins, jax.random.key(seed)))[0]

    return f, (rng.choice([-1, 1], (32, 32)).astype(np.int32), np.int32(3))


@program(x64=True)
def hidden_markov_grad(rng):
    def loss(transitions, means, seen):
        def step(belief, y):
            moved = jax.nn.logsumexp(belief[:, None] + jax.nn.log_softmax(transitions), 0)
            return moved - (y - means) ** 2 / 2, None

        return jax.nn.logsumexp(lax.scan(step, jnp.zeros(len(means)), seen)[0])

    return jax.grad(loss, (0, 1)), tuple(normal(rng, *shape, dtype=float) for shape in [(8, 8), (8,), (2000,)])


@program()
def time_warping(rng):
    def f(a, b):
        def row(above, x):
            def cell(left, inputs):
                here = abs(x - inputs[0]) + jnp.minimum(left, jnp.minimum(inputs[1], inputs[2]))
                return here, here

            return jnp.append(jnp.inf, lax.scan(cell, jnp.inf, (b, above[1:], above[:-1]))[1]), None

        return lax.scan(row, jnp.full(len(b) + 1, jnp.inf).at[0].set(0), a)[0][-1]

    return f, (normal(rng, 400), normal(rng, 400))


@program(x64=True)
def gauss_seidel(rng):
    def f(u):
        def cell(n, u):
            i, j = 1 + n % 3844 // 62, 1 + n % 62
            return u.at[i, j].set((u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]) / 4)

        return lax.fori_loop(0, 10 * 3844, cell, u)

    return f, (normal(rng, 64, 64, dtype=float),)


@program(x64=True)
def kepler_newton(rng):
    def anomaly(mean, e):
        def error(x):
            return x - e * jnp.sin(x) - mean

        return lax.while_loop(lambda x: abs(error(x)) > 1e-12, lambda x: x - error(x) / jax.grad(error)(x), mean)

    return jax.vmap(anomaly), (rng.random(50_000) * 3, rng.random(50_000) * 0.8)


@program()
def walls_and_waves(rng):
    def f(u):
        def step(_, state):
            u, before = state
            bend = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
            after = u.at[1:-1, 1:-1].set(2 * u[1:-1, 1:-1] - before[1:-1, 1:-1] + 0.2 * bend)
            after = after.at[0].set(after[1]).at[-1].set(after[-2])
            return after.at[:, 0].set(0).at[:, -1].set(0), u

        return lax.fori_loop(0, 200, step, (u, u))[0]

    return f, (normal(rng, 200, 200),)


@program()
def lattice_boltzmann(rng):
    speeds = np.array([(x, y) for x in (-1, 0, 1) for y in (-1, 0, 1)])
    weights = (4 / 9 / 4.0 ** (speeds**2).sum(1)).astype(np.float32)

    def step(_, f):
        density = f.sum(-1, keepdims=True)
        u = f @ speeds.astype(np.float32) / density
        along = 3 * u @ speeds.T.astype(np.float32)
        f += 1.2 * (density * weights * (1 + along + along**2 / 2 - 1.5 * (u**2).sum(-1, keepdims=True)) - f)
        for n, speed in enumerate(speeds):
            f = f.at[..., n].set(jnp.roll(f[..., n], speed, (0, 1)))
        return f

    return lambda f: lax.fori_loop(0, 30, step, f), (weights * (1 + normal(rng, 128, 64, 9, scale=0.01)),)


@program(x64=True)
def legendre_table(rng):
    """Associated Legendre functions, from their recurrences in Python loops."""

    def f(x):
        table = {(0, 0): jnp.ones_like(x)}
        for m in range(12):
            if m:
                table[m, m] = -(2 * m - 1) * jnp.sqrt(1 - x * x) * table[m - 1, m - 1]
            for n in range(m + 1, 12):
                earlier = (n + m - 1) * table.get((n - 2, m), 0)
                table[n, m] = ((2 * n - 1) * x * table[n - 1, m] - earlier) / (n - m)
        return jnp.stack(list(table.values()), -1)

    return f, (rng.random(5000),)


@program()
def quantum_circuit_grad(rng):
    def energy(angles):
        state = jnp.zeros(1 << 10, jnp.complex64).at[0].set(1).reshape((2,) * 10)
        flip = np.eye(4, dtype=np.complex64)[[0, 1, 3, 2]].reshape(2, 2, 2, 2)
        for layer in angles:
            for q, angle in enumerate(layer):
                c, s = jnp.cos(angle), -1j * jnp.sin(angle)
                state = jnp.moveaxis(jnp.tensordot(jnp.array([[c, s], [s, c]]), state, (1, q)), 0, q)
            for q in range(9):
                state = jnp.moveaxis(jnp.tensordot(flip, state, ((2, 3), (q, q + 1))), (0, 1), (q, q + 1))
        return (abs(state[0]) ** 2).sum()

    return jax.grad(energy), (normal(rng, 2, 10),)


@program(x64=True)
def cluster_hessian(rng):
    first, second = np.triu_indices(38, 1)

    def energy(x):
        inverse = ((x[first] - x[second]) ** 2).sum(-1) ** -3
        return (inverse * (inverse - 1)).sum()

    return jax.hessian(energy), (normal(rng, 38, 3, scale=3, dtype=float),)


@program(x64=True)
def hamiltonian_sampler(rng):
    def f(features, labels, momenta):
        def force(w):
            return jax.grad(lambda w: jax.nn.log_sigmoid(labels * (features @ w)).sum() - w @ w / 2)(w)

        def leap(_, state):
            w = state[0] + 0.01 * state[1]
            return w, state[1] + 0.01 * force(w)

        return lax.scan(lambda w, p: (lax.fori_loop(0, 10, leap, (w, p))[0],) * 2, jnp.zeros(8), momenta)[1]

    return f, (normal(rng, 200, 8, dtype=float), rng.choice([-1.0, 1.0], 200), normal(rng, 100, 8, dtype=float))


@program()
def sinkhorn(rng):
    def f(x, y):
        def step(_, g):
            cost = ((x[:, None] - y) ** 2).sum(-1)
            return -jax.nn.logsumexp(-jax.nn.logsumexp(g - cost, 1)[:, None] - cost, 0)

        return lax.fori_loop(0, 30, step, jnp.zeros(len(y)))

    return f, (normal(rng, 300, 2), normal(rng, 300, 2))


@program(x64=True)
def particle_in_cell(rng):
    def f(x, v):
        def step(state, _):
            cell, share = jnp.floor(state[0]).astype(int), state[0] % 1
            charge = jnp.zeros(128).at[cell].add(1 - share).at[(cell + 1) % 128].add(share)
            field = jnp.cumsum(charge - charge.mean()) / len(x)
            v = state[1] + 0.1 * (field[cell] * (1 - share) + field[(cell + 1) % 128] * share)
            return ((state[0] + 0.1 * v) % 128, v), (v**2).sum()

        return lax.scan(step, (x, v), length=20)[1]

    return f, (rng.random(20_000) * 128, normal(rng, 20_000, dtype=float))


@program()
def warp_grad(rng):
    def loss(shift, image):
        return ((map_coordinates(image, list(jnp.mgrid[:400, :400] + shift), 1) - image) ** 2).sum()

    return jax.grad(loss, (0, 1)), (normal(rng, 2, 400, 400), normal(rng, 400, 400))


@program()
def sparse_power_iteration(rng):
    def f(values, places):
        matrix = sparse.BCOO((values, places), shape=(5000, 5000))
        return lax.fori_loop(0, 20, lambda _, x: (y := matrix @ x) / jnp.linalg.norm(y), jnp.ones(5000))

    return f, (rng.random(50_000, np.float32), rng.integers(0, 5000, (50_000, 2), np.int32))


@program(x64=True)
def parallel_recurrence(rng):
    def combine(earlier, later):
        return later[0] @ earlier[0], (later[0] @ earlier[1][..., None])[..., 0] + later[1]

    arguments = normal(rng, 4096, 2, 2, scale=0.4, dtype=float), normal(rng, 4096, 2, dtype=float)
    return lambda a, b: lax.associative_scan(combine, (a, b))[1], arguments


@program(x64=True)
def reactions(rng):
    """Gillespie's algorithm, with a branch for each reaction."""

    def f(draws):
        def event(state, u):
            counts, time = state
            rates = jnp.array([5.0, 0.1 * counts[0], 0.5 * counts[0], 0.05 * counts[1]])
            chosen = jnp.searchsorted(jnp.cumsum(rates), u[0] * rates.sum())
            changes = [lambda c, n=n: c.at[n // 2].add(1 - 2 * (n % 2)) for n in range(4)]
            state = lax.switch(chosen, changes, counts), time - jnp.log(u[1]) / rates.sum()
            return state, state

        return lax.scan(event, (jnp.zeros(2), 0.0), draws)[1]

    return f, (rng.random((10_000, 2)),)


@program()
def small_network_fit(rng):
    def f(weights, x, y):
        def loss(weights):
            h = x
            for w in weights[:-1]:
                h = jnp.tanh(h @ w)
            return ((h @ weights[-1] - y) ** 2).mean()

        def step(_, weights):
            return jax.tree.map(lambda w, g: w - 0.01 * g, weights, jax.grad(loss)(weights))

        return lax.fori_loop(0, 200, step, weights)

    weights = [normal(rng, *shape, scale=0.3) for shape in [(2, 16), (16, 16), (16, 1)]]
    return f, (weights, normal(rng, 32, 2), normal(rng, 32, 1))


@program(x64=True)
def value_iteration(rng):
    def f(grid):
        def update(_, value):
            eaten = jnp.linspace(0.01, 0.99, 100) * grid[:, None]
            return (jnp.log(eaten) + 0.95 * jnp.interp((grid[:, None] - eaten) ** 0.4, grid, value)).max(1)

        return lax.fori_loop(0, 20, update, jnp.zeros_like(grid))

    return f, (np.linspace(0.1, 4, 200),)
