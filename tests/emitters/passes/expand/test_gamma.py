"""JAX's library calls for `lgamma` and `digamma` are compiled in line."""

import mpmath
import numpy as np
import pytest
from scipy import special

import emitters
from tests.differential.compare import RUNNABLE_TARGETS

EXACT = {"lgamma": lambda x: mpmath.loggamma(x).real, "digamma": mpmath.digamma}
MOST_ULPS = {"f32": 1, "f64": 3}


def computed(name, x, target="host"):
    shape = f"f{8 * x.itemsize}[{len(x)}]"
    artifact = emitters.compile(
        f"""ENTRY e {{ x = {shape} parameter(0)
        ROOT y = {shape} custom-call(x), custom_call_target="cpu_{name}_ffi", api_version=API_VERSION_TYPED_FFI }}""",
        target,
    )
    assert "imports" not in artifact.manifest
    return artifact.load()(x)[0]


@pytest.mark.parametrize("target", [RUNNABLE_TARGETS[0], "host"])
@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("type", MOST_ULPS)
def test_positive_arguments_keep_their_relative_accuracy(target, name, type):
    rng = np.random.default_rng(0)
    near_zeros = np.add.outer([1, 2, 1.4616321449683623], [1e-3, -1e-6, 3e-12, 0]).ravel()
    x = np.concatenate([rng.uniform(0, 3, 150), rng.uniform(3, 12, 80), 10 ** rng.uniform(-30, 30, 30), near_zeros])
    x = x.astype(f"float{type[1:]}")
    with mpmath.workprec(120):
        exact = [EXACT[name](float(each)) for each in x]
        errors = [float(abs(float(got) - want)) for got, want in zip(computed(name, x, target), exact)]
    assert max(errors / np.spacing(abs(np.array(exact, x.dtype)))) <= MOST_ULPS[type]


@pytest.mark.parametrize("name", EXACT)
def test_negative_arguments(name):
    x = np.append(np.random.default_rng(0).uniform(-30, 0, 100), [-1e-200, -1e-9, -1e9 - 0.25])
    np.testing.assert_allclose(computed(name, x), [float(EXACT[name](each)) for each in x], 1e-14, 1e-14)


def test_poles_and_extremes():
    x = np.array([0, -0.0, -1, -2, -1e30, np.inf, np.nan, 2.5e305, 1e306])
    np.testing.assert_allclose(computed("lgamma", x), special.gammaln(x), 1e-15)
    np.testing.assert_allclose(computed("digamma", x), special.digamma(x), 1e-15)
    np.testing.assert_allclose(computed("lgamma", np.array([-np.inf, -1e-310])), [np.inf, -np.log(1e-310)], 1e-15)
