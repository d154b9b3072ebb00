"""An ordinary JAX program that fits a pendulum's damping to its path. It does not mention hlokiln.

Run it with:  HLOKILN_ENABLE=1 HLOKILN_CHECK=1 python examples/unchanged.py
"""

import jax
import jax.numpy as jnp

STEP = 0.01


@jax.jit
def swing(damping: jax.Array, angles: jax.Array) -> jax.Array:
    """Return the paths of pendulums that start at rest, one for each angle."""

    def advance(state: tuple[jax.Array, jax.Array], _: None) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        angle, speed = state
        speed -= STEP * (jnp.sin(angle) + damping * speed)
        return (angle + STEP * speed, speed), angle

    return jax.lax.scan(advance, (angles, jnp.zeros_like(angles)), length=1000)[1]


@jax.jit
def improve(damping: jax.Array, angles: jax.Array, observed: jax.Array) -> jax.Array:
    slope: jax.Array = jax.grad(lambda guess: jnp.mean((swing(guess, angles) - observed) ** 2))(damping)
    return damping - 0.1 * slope


angles = jnp.linspace(0.1, 2.0, 256)
observed = swing(jnp.float32(0.3), angles)
damping = jnp.float32(0.1)
for _ in range(200):
    damping = improve(damping, angles, observed)
print(f"The damping is {damping:.3f}.")
