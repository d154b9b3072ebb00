"""Lower a JAX function to HLO, compile it through a running service, and compare the result with JAX's."""

import jax
import numpy as np

import hlokiln


def layer(x: jax.Array, weights: jax.Array) -> jax.Array:
    return jax.nn.gelu(x @ weights)


generator = np.random.default_rng(0)
x = generator.normal(size=(32, 128)).astype(np.float32)
weights = generator.normal(size=(128, 64)).astype(np.float32)

# Without keep_unused, JAX would drop unused arguments from the module.
lowered = jax.jit(layer, keep_unused=True).lower(x, weights)
# Send the binary proto, because the text form leaves out large constants.
module = lowered.compiler_ir("hlo").as_serialized_hlo_module_proto()

(result,) = hlokiln.Client().compile(module).load()(x, weights)
print(f"largest difference from JAX: {np.abs(result - lowered.compile()(x, weights)).max():.1e}")
