"""Diffrax: solve a stiff chemical reaction, and train a neural ODE on trajectories of an oscillator."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import optax

jax.config.update("jax_enable_x64", True)


def robertson(t, y, rates):
    slow, fast, medium = rates[0] * y[0], rates[1] * y[1] ** 2, rates[2] * y[1] * y[2]
    return jnp.stack([medium - slow, slow - fast - medium, fast])


reaction = diffrax.diffeqsolve(
    diffrax.ODETerm(robertson),
    diffrax.Kvaerno5(),
    t0=0.0,
    t1=100.0,
    dt0=2e-4,
    y0=jnp.array([1.0, 0.0, 0.0]),
    args=jnp.array([0.04, 3e7, 1e4]),
    saveat=diffrax.SaveAt(ts=jnp.array([1.0, 10.0, 100.0])),
    stepsize_controller=diffrax.PIDController(rtol=1e-8, atol=1e-8),
)
print("concentrations:", *reaction.ys.ravel())


class NeuralODE(eqx.Module):
    mlp: eqx.nn.MLP

    def __call__(self, ts, y0):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, args: self.mlp(y)),
            diffrax.Tsit5(),
            t0=ts[0],
            t1=ts[-1],
            dt0=ts[1] - ts[0],
            y0=y0,
            stepsize_controller=diffrax.PIDController(rtol=1e-3, atol=1e-6),
            saveat=diffrax.SaveAt(ts=ts),
        )
        return solution.ys


def trajectory(ts, key):
    def oscillator(t, y, args):
        x = y / (1 + y)
        return jnp.stack([x[1], -x[0]])

    y0 = jr.uniform(key, (2,), minval=-0.6, maxval=1)
    term, saveat = diffrax.ODETerm(oscillator), diffrax.SaveAt(ts=ts)
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), ts[0], ts[-1], 0.1, y0, saveat=saveat).ys


@eqx.filter_value_and_grad
def loss_and_grad(model, ts, ys):
    return jnp.mean((ys - jax.vmap(model, in_axes=(None, 0))(ts, ys[:, 0])) ** 2)


@eqx.filter_jit
def step(model, opt_state, ts, ys):
    loss, grads = loss_and_grad(model, ts, ys)
    updates, opt_state = optimizer.update(grads, opt_state)
    return loss, eqx.apply_updates(model, updates), opt_state


data_key, model_key, batch_key = jr.split(jr.key(0), 3)
ts = jnp.linspace(0, 2, 20)
data = jax.vmap(trajectory, in_axes=(None, 0))(ts, jr.split(data_key, 256))
model = NeuralODE(eqx.nn.MLP(2, 2, width_size=64, depth=2, activation=jax.nn.softplus, key=model_key))
optimizer = optax.adabelief(3e-3)
opt_state = optimizer.init(eqx.filter(model, eqx.is_inexact_array))
for number in range(100):
    batch = jr.choice(jr.fold_in(batch_key, number), data, (32,), replace=False)
    loss, model, opt_state = step(model, opt_state, ts, batch)
    if number % 50 == 49:
        print(f"loss after {number + 1} steps:", loss)
