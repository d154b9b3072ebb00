"""Equinox: train a recurrent network to tell clockwise spirals from anticlockwise ones."""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import optax


def spirals(count, key):
    phase_key, noise_key = jr.split(key)
    ts = jnp.linspace(0, 2 * jnp.pi, 48)
    angles = ts + jr.uniform(phase_key, (count, 1), maxval=2 * jnp.pi)
    labels = jnp.arange(count) % 2
    points = jnp.stack([jnp.sin(angles) * (2 * labels[:, None] - 1), jnp.cos(angles)], axis=-1) / (1 + ts[:, None])
    return points + 0.02 * jr.normal(noise_key, points.shape), labels.astype(jnp.float32)


class Classifier(eqx.Module):
    cell: eqx.nn.GRUCell
    norm: eqx.nn.LayerNorm
    head: eqx.nn.Linear

    def __init__(self, hidden_size, key):
        cell_key, head_key = jr.split(key)
        self.cell = eqx.nn.GRUCell(2, hidden_size, key=cell_key)
        self.norm = eqx.nn.LayerNorm(hidden_size)
        self.head = eqx.nn.Linear(hidden_size, "scalar", key=head_key)

    def __call__(self, points):
        start = jnp.zeros(self.cell.hidden_size)
        hidden, _ = jax.lax.scan(lambda hidden, point: (self.cell(point, hidden), None), start, points)
        return self.head(self.norm(hidden))


def loss_of(model, points, labels):
    return optax.sigmoid_binary_cross_entropy(jax.vmap(model)(points), labels).mean()


@eqx.filter_jit
def step(model, opt_state, points, labels):
    loss, grads = eqx.filter_value_and_grad(loss_of)(model, points, labels)
    loss = eqx.error_if(loss, ~jnp.isfinite(loss), "the training diverged")
    updates, opt_state = optimizer.update(grads, opt_state, model)
    return loss, eqx.apply_updates(model, updates), opt_state


train_key, test_key, model_key = jr.split(jr.key(0), 3)
points, labels = spirals(6400, train_key)
model = Classifier(64, model_key)
optimizer = optax.adam(3e-3)
opt_state = optimizer.init(eqx.filter(model, eqx.is_array))
for epoch in range(2):
    losses = []
    for start in range(0, len(points), 64):
        loss, model, opt_state = step(model, opt_state, points[start : start + 64], labels[start : start + 64])
        losses.append(loss.item())
    print(f"loss in epoch {epoch}:", sum(losses) / len(losses))
print("test loss:", eqx.filter_jit(loss_of)(model, *spirals(1000, test_key)))
