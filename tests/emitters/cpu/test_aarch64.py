"""The code for aarch64 gives the right results when it runs under an emulator."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from emitters.hlo.printer import print_module
from tests.differential.compare import mismatch
from tests.differential.generator import generate
from tests.emitters.cpu.aarch64 import COMPILER, EMULATOR, IS_AVAILABLE, run_under_qemu
from tests.emitters.support import lower, normal
from tests.reference import evaluate

pytestmark = pytest.mark.skipif(not IS_AVAILABLE, reason=f"needs {COMPILER} and {EMULATOR}")


def test_a_model_large_enough_for_several_threads():
    def model(x, w):
        y = jax.nn.softmax(jnp.tanh(x @ w.T))
        return y, jnp.sort(x[0]), y.astype(jnp.float16).T

    x, w = normal(130, 301), normal(203, 301) / 10
    for got, want in zip(run_under_qemu(lower(model, x, w), x, w), model(x, w), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-3 if got.dtype == np.float16 else 2e-5)


@pytest.mark.parametrize("seed", range(2000, 2006))
def test_random_modules(seed):
    module, arguments = generate(seed)
    assert mismatch(module, run_under_qemu(print_module(module), *arguments), evaluate(module, *arguments)) is None
