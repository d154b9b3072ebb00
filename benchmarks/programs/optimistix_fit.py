"""Optimistix: fit many curves by least squares, minimise a function, and differentiate through a root."""

import jax
import jax.numpy as jnp
import jax.random as jr
import optimistix as optx

jax.config.update("jax_enable_x64", True)


def damped_wave(parameters, ts):
    amplitude, decay, frequency, phase = parameters
    return amplitude * jnp.exp(-decay * ts) * jnp.cos(frequency * ts + phase)


def residuals(parameters, data):
    ts, ys = data
    return damped_wave(parameters, ts) - ys


@jax.jit
@jax.vmap
def fit(ys):
    solver = optx.LevenbergMarquardt(rtol=1e-8, atol=1e-8)
    return optx.least_squares(residuals, solver, jnp.array([1.0, 0.3, 2.0, 0.0]), args=(ts, ys)).value


truth_key, noise_key = jr.split(jr.key(0))
ts = jnp.linspace(0, 6, 200)
truths = jnp.array([1.5, 0.4, 2.1, 0.2]) + 0.08 * jr.normal(truth_key, (1000, 4))
curves = jax.vmap(damped_wave, in_axes=(0, None))(truths, ts) + 0.05 * jr.normal(noise_key, (1000, 200))
fitted = fit(curves)
print("mean parameters:", *fitted.mean(axis=0))
print("errors of the fits:", *jnp.sqrt(jnp.mean((fitted - truths) ** 2, axis=0)))


def rosenbrock(y, scale):
    return jnp.sum(scale * (y[1:] - y[:-1] ** 2) ** 2 + (1 - y[:-1]) ** 2)


minimum = optx.minimise(rosenbrock, optx.BFGS(rtol=1e-10, atol=1e-10), jnp.zeros(100), args=100.0, max_steps=10_000)
print("minimum:", minimum.value.min(), minimum.value.max())


def bratu(u, heat):
    padded = jnp.pad(u, 1)
    return (padded[2:] - 2 * u + padded[:-2]) * (len(u) + 1) ** 2 + heat * jnp.exp(u)


def peak_temperature(heat):
    return optx.root_find(bratu, optx.Newton(rtol=1e-8, atol=1e-8), jnp.zeros(301), args=heat).value.max()


peak_and_slope = jax.jit(jax.value_and_grad(peak_temperature))
for heat in (0.5, 1.0, 2.0, 3.0):
    print(f"peak and its slope at {heat}:", *peak_and_slope(heat))
