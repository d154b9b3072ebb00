"""NumPyro: fit a Bayesian logistic regression by stochastic variational inference, on minibatches."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

rng = np.random.default_rng(0)
features = jnp.asarray(rng.normal(size=(10_000, 50)))
true_weights = rng.normal(size=50) * (rng.random(50) < 0.3)
labels = jnp.asarray(rng.random(10_000) < jax.nn.sigmoid(features @ true_weights + 0.5))


def model(features, labels):
    scale = numpyro.sample("scale", dist.HalfCauchy(1.0))
    weights = numpyro.sample("weights", dist.Normal(0, scale).expand([features.shape[1]]).to_event(1))
    bias = numpyro.sample("bias", dist.Normal(0, 2))
    with numpyro.plate("rows", len(features), subsample_size=256) as rows:
        numpyro.sample("label", dist.Bernoulli(logits=features[rows] @ weights + bias), obs=labels[rows])


guide = AutoNormal(model)
svi = SVI(model, guide, numpyro.optim.Adam(0.005), Trace_ELBO(num_particles=4))
result = svi.run(jax.random.key(0), 2000, features, labels)
print("losses:", *result.losses.reshape(5, -1).mean(axis=1))

posterior = Predictive(guide, params=result.params, num_samples=1000)(jax.random.key(1), features, labels)
print("scale and bias:", posterior["scale"].mean(), posterior["bias"].mean())
print("error of the weights:", jnp.linalg.norm(posterior["weights"].mean(axis=0) - true_weights))
