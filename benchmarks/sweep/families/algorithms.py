"""Short textbook algorithms, whose speed depends on how their operations fuse and on whether their state is copied."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.sweep.cases import Case, array, grad, indices, uniform


def repeat(turns, step, state):
    return lax.fori_loop(0, turns, lambda _, state: step(state), state)


def shortest_paths(d):
    return lax.fori_loop(0, len(d), lambda k, d: jnp.minimum(d, d[:, k, None] + d[k]), d)


def elimination(a):
    def step(k, a):
        return a - jnp.where(jnp.arange(len(a)) > k, a[:, k] / a[k, k], 0)[:, None] * a[k]

    return lax.fori_loop(0, len(a), step, a + len(a) * jnp.eye(len(a)))


def gram_schmidt(a):
    def step(k, q):
        v = a[k] - (q @ a[k]) @ q
        return q.at[k].set(v / jnp.linalg.norm(v))

    return lax.fori_loop(0, len(a), step, jnp.zeros_like(a))


def guarded_updates(x, places):
    return lax.scan(lambda x, i: (lax.cond(x[i] > 0, lambda: x.at[i].add(-1), lambda: x), None), x, places)[0]


def selected_updates(x, places):
    return lax.scan(lambda x, i: (jnp.where(x[i] > 0, x.at[i].add(-1), x), None), x, places)[0]


def insertion_sort(x):
    def insert(i, x):
        def swap(state):
            j, x = state
            return j - 1, x.at[j].set(x[j - 1]).at[j - 1].set(x[j])

        return lax.while_loop(lambda s: (s[0] > 0) & (s[1][s[0] - 1] > s[1][s[0]]), swap, (i, x))[1]

    return lax.fori_loop(1, len(x), insert, x)


def union_find(pairs):
    def join(parents, pair):
        a, b = (lax.while_loop(lambda n: parents[n] != n, lambda n: parents[n], each) for each in pair)
        return parents.at[jnp.maximum(a, b)].set(jnp.minimum(a, b)), None

    return lax.scan(join, jnp.arange(2000), pairs)[0]


def knapsack(weights, values):
    def item(best, pair):
        taken = jnp.where(jnp.arange(len(best)) >= pair[0], jnp.roll(best, pair[0]) + pair[1], 0)
        return jnp.maximum(best, taken), None

    return lax.scan(item, jnp.zeros(3000), (weights, values))[0]


def binomial_tree(prices):
    return repeat(len(prices), lambda v: jnp.maximum(0.499 * (v + jnp.append(v[1:], 0)), prices), prices)


def k_means(x):
    def step(centres):
        nearest = ((x[:, None] - centres) ** 2).sum(-1).argmin(1)
        return jax.ops.segment_sum(x, nearest, 8) / jnp.bincount(nearest, length=8)[:, None]

    return repeat(5, step, x[:8])


def clenshaw(coefficients, x):
    (b, before), _ = lax.scan(lambda s, c: ((c + 2 * x * s[0] - s[1], s[0]), None), (x * 0, x * 0), coefficients)
    return b - x * before


def rolling_median(x):
    return jax.vmap(lambda i: jnp.median(lax.dynamic_slice(x, (i,), (9,))))(jnp.arange(len(x) - 8))


def ray_march(rays):
    def distance(p):
        return jnp.minimum(jnp.linalg.norm(p - jnp.array([0, 0, 3])) - 1, abs(p[1] + 1))

    return jax.vmap(lambda ray: repeat(40, lambda t: jnp.minimum(t + distance(t * ray) / 4, 9), 0.0))(rays)


def cart_poles(states):
    def step(s):
        x, v, angle, spin = s
        push = jnp.tanh(5 * angle + spin) * 9 + 0.05 * spin**2 * jnp.sin(angle)
        turn = (9.8 * jnp.sin(angle) - push * jnp.cos(angle)) / (0.67 - 0.05 * jnp.cos(angle) ** 2)
        return s + 0.02 * jnp.stack([v, push - 0.05 * turn - x, spin, turn])

    return jax.vmap(lambda s: repeat(50, step, s / 50))(states)


def multigrid(f):
    def smooth(u, f):
        padded = jnp.pad(u, 1)
        return (padded[2:, 1:-1] + padded[:-2, 1:-1] + padded[1:-1, 2:] + padded[1:-1, :-2] + f) / 4

    if len(f) <= 8:
        return smooth(f / 4, f)
    coarse = multigrid(f.reshape(len(f) // 2, 2, -1, 2).mean((1, 3)))
    return smooth(smooth(jnp.repeat(jnp.repeat(coarse, 2, 0), 2, 1), f), f)


def assemble_stiffness(points, triangles):
    corners = points[triangles]
    edges = jnp.roll(corners, 1, 1) - jnp.roll(corners, -1, 1)
    local = jnp.einsum("tik,tjk->tij", edges, edges)
    return jnp.zeros((len(points),) * 2).at[triangles[:, :, None], triangles[:, None]].add(local)


def quaternion_chain(q):
    def multiply(a, b):
        return jnp.append(a[0] * b[0] - a[1:] @ b[1:], a[0] * b[1:] + b[0] * a[1:] + jnp.cross(a[1:], b[1:]))

    return lax.associative_scan(jax.vmap(multiply), q / jnp.linalg.norm(q, axis=1, keepdims=True))


def neighbour_forces(x, neighbours):
    def energy(x):
        apart = x[:, None] - x[neighbours]
        return jnp.exp(-jnp.sqrt(((apart - jnp.round(apart)) ** 2).sum(-1) + 0.1)).sum()

    return jax.grad(energy)(x)


def finite_volume(u):
    def step(u):
        left, right = u - jnp.roll(u, 1, 1), jnp.roll(u, -1, 1) - u
        face = u + jnp.where(left * right > 0, jnp.sign(left) * jnp.minimum(abs(left), abs(right)), 0) / 2
        flux = jnp.stack([face[1], face[1] ** 2 / face[0] + face[0], face[1] * face[2] / face[0]])
        return u - 0.01 * (flux - jnp.roll(flux, 1, 1))

    return repeat(30, step, u)


def game_of_life(board):
    def step(board):
        around = sum(jnp.roll(board, (i, j), (0, 1)).astype(int) for i in (-1, 0, 1) for j in (-1, 0, 1))
        return (around == 3) | (board & (around == 4))

    return repeat(30, step, board)


def matrix_product_state(cores):
    return lax.scan(lambda e, a: (jnp.einsum("ab,asc,bsd->cd", e, a, a) / 12, None), jnp.eye(6), cores)[0]


def second_derivatives(w, x):
    def network(x):
        return jnp.tanh(jnp.tanh(x @ w[:2]) @ w / 6).sum()

    return jax.vmap(lambda x: jnp.trace(jax.hessian(network)(x)))(x)


def unrolled_recurrence(x):
    for n in range(1, len(x)):
        x = x.at[n].add(0.5 * x[n - 1])
    return x


def cases():
    yield Case("shortest paths", shortest_paths, uniform("f32", 1, 9, 200, 200))
    yield Case("elimination", elimination, array("f64", 100, 100))
    yield Case("batched elimination", jax.vmap(elimination), array("f64", 2000, 5, 5))
    yield Case("gram-schmidt", gram_schmidt, array("f64", 60, 200))
    yield Case("guarded updates", guarded_updates, array("f32", 10_000), indices(10_000, 2000))
    yield Case("selected updates", selected_updates, array("f32", 10_000), indices(10_000, 2000))
    yield Case("insertion sort", insertion_sort, array("f32", 300))
    yield Case("batched insertion sort", jax.vmap(insertion_sort), array("f32", 200, 20))
    yield Case("union-find", union_find, indices(2000, 1500, 2))
    yield Case("knapsack", knapsack, indices(200, 300), uniform("f32", 0, 1, 300))
    yield Case("binomial tree", binomial_tree, uniform("f64", 0, 1, 1000))
    yield Case("grad binomial tree", grad(binomial_tree), uniform("f64", 0, 1, 300))
    yield Case("k-means", k_means, array("f64", 20_000, 3))
    yield Case("clenshaw", clenshaw, array("f64", 60), uniform("f64", -1, 1, 50_000))
    yield Case("polyval", jnp.polyval, array("f64", 20), uniform("f64", -1, 1, 100_000))
    yield Case("rolling median", rolling_median, array("f32", 20_000))
    yield Case("ray march", ray_march, uniform("f32", -0.5, 0.5, 20_000, 3))
    yield Case("cart poles", cart_poles, array("f32", 2000, 4))
    yield Case("grad cart poles", grad(cart_poles), array("f32", 200, 4))
    yield Case("multigrid", multigrid, array("f64", 256, 256))
    yield Case("stiffness", assemble_stiffness, array("f64", 500, 2), indices(500, 5000, 3))
    yield Case("quaternions", quaternion_chain, array("f64", 1024, 4))
    yield Case("neighbour forces", neighbour_forces, uniform("f32", 0, 1, 2000, 3), indices(2000, 2000, 30))
    yield Case("finite volume", finite_volume, uniform("f64", 1, 2, 3, 2000))
    yield Case("game of life", game_of_life, array("pred", 200, 200))
    yield Case("matrix product state", matrix_product_state, array("f64", 300, 6, 2, 6))
    yield Case("second derivatives", second_derivatives, array("f32", 32, 32), array("f32", 1000, 2))
    yield Case("unrolled recurrence", unrolled_recurrence, array("f64", 100))
    yield Case("unrolled rows", unrolled_recurrence, array("f64", 40, 1000))
    yield Case("matrix exponential", jax.scipy.linalg.expm, array("f64", 12, 12))
    yield Case("kronecker", lambda a, b: jnp.kron(jnp.kron(a, b), np.eye(2)), array("f64", 16, 16), array("f64", 9, 9))
    yield Case("jacobian", jax.jacrev(lambda x: jnp.sin(x) * jnp.roll(x, 1) / x.sum()), uniform("f64", 1, 2, 400))
