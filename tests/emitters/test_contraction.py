"""With `allow_contraction` false, every product is rounded before it is added."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import emitters
from emitters.machine import MACHINES
from emitters.pipeline import assembly
from hlokiln.format.targets import resolve
from tests.emitters.support import cpu_and_gpu, loaded, lower, normal


def _antisymmetric_product(v):
    """Each diagonal element is x * y + y * -x. The zeros make the sum long enough to need the matmul kernel."""
    x, y, zero = v[:, 0], v[:, 1], jnp.zeros(len(v))
    return jnp.diagonal(jnp.stack([x, y, zero], 1) @ jnp.stack([y, -x, zero]))


def _antisymmetric_convolution(v):
    x, y, zero = v[:, 0], v[:, 1], jnp.zeros(len(v))
    image, kernel = jnp.stack([x, y, zero])[None], jnp.stack([y, -x, zero], 1)[..., None]
    return jnp.diagonal(lax.conv(image, kernel, (1,), "VALID")[0])


def _in_a_reducer(v):
    """With two equal halves, the reducer gives x * y - y * x, whichever way round it takes them."""
    x, y = (jnp.stack([v[:, n]] * 2) for n in range(2))

    def combine(left, right):
        is_initial = (left[0] == 0) | (right[0] == 0)
        return jnp.where(is_initial, left[0] + right[0], left[0] * right[1] - left[1] * right[0]), left[1] + right[1]

    return lax.reduce((x, y), (0.0, 0.0), combine, (0,))[0]


def _in_an_epilogue(v):
    same = v @ jnp.eye(3, 9)
    return same[:, 0] * v[:, 1] - same[:, 1] * v[:, 0]


def _in_a_loop(v):
    return lax.fori_loop(0, 2, lambda _, s: (s[0], s[1], jnp.cross(s[0], s[1])), (v, v, v))[2]


def _times_its_conjugate(v):
    z = lax.complex(v[:, 0], v[:, 1])
    return (z * jnp.conj(z)).imag


# Each is exactly zero if its products are rounded, and is their rounding error if they are contracted.
CANCELLING = {
    "cross product": lambda v: jnp.cross(v, v),
    "complex product": _times_its_conjugate,
    "reducer": _in_a_reducer,
    "epilogue": _in_an_epilogue,
    "loop": _in_a_loop,
    "dot": _antisymmetric_product,
    "convolution": _antisymmetric_convolution,
}


@cpu_and_gpu
@pytest.mark.parametrize("name", CANCELLING)
def test_equal_products_cancel(name, target):
    v = normal(40, 3)
    module = lower(CANCELLING[name], v)
    assert not loaded(module, target, allow_contraction=False)(v)[0].any()
    assert loaded(module, target)(v)[0].any() == MACHINES[resolve(target)].has_fma


@pytest.mark.parametrize(
    ("target", "fused"),
    [
        ("x86-64-v4", r"\bvfn?m(add|sub)"),
        ("aarch64", r"\bfn?m(l[as]|add|sub)\b"),
        # Without `.rn`, ptxas may fuse a multiply and an add that LLVM left apart.
        ("sm_80", r"\b(fma|mad)\S*\.f\d|\b(mul|add|sub)\.f\d"),
    ],
    ids=["x86", "neon", "ptx"],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_back_end_fuses_nothing_by_itself(target, fused, dtype):
    def function(x):
        return x * x[::-1] + x, (x * x).sum(1), x @ x.T, lax.linalg.triangular_solve(x[:4, :4], x[:, :4])

    with jax.enable_x64():
        module = jax.jit(function).trace(normal(24, 24, dtype=dtype)).lower(lowering_platforms=("tpu",))
    module = module.compiler_ir("hlo").as_serialized_hlo_module_proto()
    assert re.search(fused, assembly(emitters.compile(module, target)))
    assert not re.search(fused, assembly(emitters.compile(module, target, {"allow_contraction": False})))


@cpu_and_gpu
def test_fma_and_the_elementary_functions_do_not_change(target):
    module = """ENTRY e {
      x = f32[64] parameter(0)  square = f32[64] multiply(x, x)  minus = f32[64] negate(square)
      error = f32[64] fma(x, x, minus)  sine = f32[64] sine(x)  tanh = f32[64] tanh(x)
      ROOT all = (f32[64], f32[64], f32[64]) tuple(error, sine, tanh)
    }"""
    x = normal(64)
    results = loaded(module, target, allow_contraction=False)(x)
    np.testing.assert_array_equal(results[0], x.astype(np.float64) ** 2 - x * x)
    np.testing.assert_array_equal(results, loaded(module, target)(x))
