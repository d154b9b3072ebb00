"""NumPyro: sample a hierarchical regression with NUTS. Each mean is printed with its Monte Carlo standard error."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.diagnostics import summary
from numpyro.infer import MCMC, NUTS, Predictive

GROUPS = 40
rng = np.random.default_rng(0)
group = rng.integers(GROUPS, size=1500)
x = rng.normal(size=1500)
y = rng.normal(1.0, 0.7, GROUPS)[group] + rng.normal(-0.5, 0.3, GROUPS)[group] * x + rng.normal(0, 0.8, 1500)


def model(group, x, y=None):
    mean_intercept = numpyro.sample("mean_intercept", dist.Normal(0, 5))
    mean_slope = numpyro.sample("mean_slope", dist.Normal(0, 5))
    intercept_scale = numpyro.sample("intercept_scale", dist.HalfNormal(2))
    slope_scale = numpyro.sample("slope_scale", dist.HalfNormal(2))
    noise = numpyro.sample("noise", dist.Exponential(1))
    with numpyro.plate("groups", GROUPS):
        intercept = numpyro.sample("intercept", dist.Normal(mean_intercept, intercept_scale))
        slope = numpyro.sample("slope", dist.Normal(mean_slope, slope_scale))
    with numpyro.plate("observations", len(x)):
        numpyro.sample("y", dist.Normal(intercept[group] + slope[group] * x, noise), obs=y)


mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=1000)
mcmc.run(jax.random.key(0), group, x, y)
statistics = summary(mcmc.get_samples(group_by_chain=True))
for name in ("mean_intercept", "mean_slope", "intercept_scale", "slope_scale", "noise"):
    site = statistics[name]
    print(f"{name}: {site['mean']} +- {site['std'] / np.sqrt(site['n_eff'])}")

predicted = Predictive(model, mcmc.get_samples())(jax.random.key(1), group, x)["y"].mean(axis=1)
site = summary({"y": predicted}, group_by_chain=False)["y"]
print(f"predicted mean: {site['mean']} +- {site['std'] / np.sqrt(site['n_eff'])}")
