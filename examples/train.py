"""Train a small classifier with Flax and Optax, through a running service and through XLA, from the same start.

pip install -e '.[jax]' flax optax
"""

import sys
import time

import jax
import numpy as np
import optax
from flax import linen

import hlokiln

STEPS, CLASSES = 300, 3
model = linen.Sequential([linen.Dense(64), linen.tanh, linen.Dense(64), linen.tanh, linen.Dense(CLASSES)])
optimizer = optax.adam(3e-3)


def spirals(count):
    """Return points on interleaved spirals, and for each point the number of its spiral."""
    generator = np.random.default_rng(0)
    labels, radius = generator.integers(CLASSES, size=count), generator.uniform(0.1, 2, count)
    angle = 2 * np.pi * labels / CLASSES + 2 * radius + generator.normal(0, 0.2, count)
    return np.float32([radius * np.cos(angle), radius * np.sin(angle)]).T.copy(), np.int32(labels)


def step(weights, moments, points, labels):
    def loss(weights):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(weights, points), labels).mean()

    value, gradients = jax.value_and_grad(loss)(weights)
    updates, moments = optimizer.update(gradients, moments)
    return optax.apply_updates(weights, updates), moments, value


@jax.jit
def initial(points):
    weights = model.init(jax.random.key(0), points)
    return weights, optimizer.init(weights)


def train(jit, points, labels):
    """Return the loss at each step, and the number of steps per second."""
    fast = jit(step, donate_argnums=(0, 1))
    fast(*initial(points), points, labels)  # The first call compiles, so it is not timed.
    (weights, moments), losses, start = initial(points), [], time.perf_counter()
    for _ in range(STEPS):
        weights, moments, loss = fast(weights, moments, points, labels)
        losses.append(float(loss))
    return losses, STEPS / (time.perf_counter() - start)


def main():
    data = spirals(1024)
    (ours, our_rate), (theirs, their_rate) = train(hlokiln.jit, *data), train(jax.jit, *data)
    print(f"{'step':8}{'hlokiln':>10}{'XLA':>10}")
    for number in (*range(0, STEPS, 50), STEPS - 1):
        print(f"{number:<8}{ours[number]:10.5f}{theirs[number]:10.5f}")
    print(f"{'steps/s':8}{our_rate:10.0f}{their_rate:10.0f}")
    if not np.allclose(ours, theirs, rtol=1e-3):
        sys.exit("The losses differ.")


if __name__ == "__main__":
    main()
