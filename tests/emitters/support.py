"""JAX functions through the compiler, with JAX as the oracle."""

import jax
import numpy as np
import pytest

import emitters
from emitters.gpu import simulate
from hlokiln.format.targets import COMPUTE_CAPABILITIES

# The best CPU target, and a GPU in the simulator.
cpu_and_gpu = pytest.mark.parametrize("target", ["host", "sm_90"])


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def whole(*shape, seed=0, dtype=np.float32):
    """Small integers, whose sums and products are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape).astype(dtype)


def lower(function, *arguments, **jit_options):
    lowered = jax.jit(function, keep_unused=True, **jit_options).lower(*arguments)
    return lowered.compiler_ir("hlo").as_serialized_hlo_module_proto()


def compiled(function, *arguments, target="host", **jit_options):
    return emitters.compile(lower(function, *arguments, **jit_options), target)


def loaded(module, target, **options):
    """Return the module as a function. A GPU's code runs in the simulator."""
    if target in COMPUTE_CAPABILITIES:
        return simulate(module, target, options)
    return emitters.compile(module, target, options).load()


def check(function, *arguments, target="host", tolerance=0.0):
    """Compare with JAX, and return the artifact."""
    artifact = compiled(function, *arguments, target=target)
    results = artifact.load()(*jax.tree.leaves(arguments))
    for got, want in zip(results, jax.tree.leaves(jax.jit(function)(*arguments)), strict=True):
        np.testing.assert_allclose(got, np.asarray(want), tolerance, tolerance, strict=True)
    return artifact
