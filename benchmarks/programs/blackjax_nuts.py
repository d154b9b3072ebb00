"""BlackJAX: adapt NUTS to a logistic regression, and run four chains. Each mean is printed with its standard error."""

import blackjax
import jax
import jax.numpy as jnp
import jax.random as jr
from jax.scipy import stats

feature_key, label_key, warmup_key, sample_key = jr.split(jr.key(0), 4)
features = jr.normal(feature_key, (1000, 20))
labels = jr.bernoulli(label_key, jax.nn.sigmoid(features @ jnp.linspace(-1, 1, 20) + 0.3))


def log_density(position):
    logits = features @ position["weights"] + position["bias"]
    prior = stats.norm.logpdf(position["weights"], 0, jnp.exp(position["log_scale"])).sum()
    prior += stats.norm.logpdf(position["log_scale"]) + stats.norm.logpdf(position["bias"], 0, 5)
    return prior + jnp.sum(labels * logits - jax.nn.softplus(logits))


warmup = blackjax.window_adaptation(blackjax.nuts, log_density)
start = {"weights": jnp.zeros(20), "bias": 0.0, "log_scale": 0.0}
(state, parameters), _ = warmup.run(warmup_key, start, num_steps=1000)
kernel = blackjax.nuts(log_density, **parameters).step


@jax.jit
@jax.vmap
def run_chain(key):
    def one_step(state, key):
        state, _ = kernel(key, state)
        return state, state.position

    return jax.lax.scan(one_step, state, jr.split(key, 1000))[1]


samples = run_chain(jr.split(sample_key, 4))
summaries = {"bias": samples["bias"], "log_scale": samples["log_scale"], "first weight": samples["weights"][..., 0]}
for name, draws in summaries.items():
    print(f"{name}: {draws.mean()} +- {draws.std() / jnp.sqrt(blackjax.ess(draws))}")
