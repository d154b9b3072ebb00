"""Ordinary programs of the libraries built on JAX, each run unchanged under plain JAX and under hlokiln."""

import math
import re

import pytest

from benchmarks.libraries import PROGRAMS, run

SUMMARY = re.compile(r"hlokiln: (\d+) compiled, (\d+) hits, (\d+) handed back")


def under_hlokiln(program, cache, **variables):
    """Return the finished process, and its counts of modules that were compiled, found and handed back."""
    # NumPyro's Trace_ELBO adds its terms in the order of a set of names, so each hash seed may trace another module.
    finished = run(program, cache, HLOKILN_REPORT="1", HLOKILN_VERIFY="1", PYTHONHASHSEED="0", **variables)
    return finished, *map(int, SUMMARY.search(finished.stderr).groups())


def results_of(finished):
    """Return the words after the colon on each line that a program printed, under the line's label."""
    return {label: words.split() for label, words in (line.split(":") for line in finished.stdout.splitlines())}


def assert_agree(ours, theirs, tolerance):
    """Compare numbers within a relative tolerance, and a sampler's `mean +- error` within four standard errors.

    A chain amplifies a difference in rounding until its draws are unrelated, so only its summaries can agree.
    """
    assert theirs
    assert list(ours) == list(theirs)
    for label in theirs:
        if "+-" in theirs[label]:
            (mean, error), (expected, expected_error) = (map(float, each[label][::2]) for each in (ours, theirs))
            assert abs(mean - expected) < 4 * math.hypot(error, expected_error), label
            assert error < 2 * expected_error, label  # A chain that is stuck would otherwise excuse any mean.
        else:
            assert [*map(float, ours[label])] == pytest.approx([*map(float, theirs[label])], rel=tolerance), label


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.stem)
def test_a_program_gives_jaxs_results_and_its_second_run_compiles_nothing(program, tmp_path):
    source = program.read_text()
    assert "hlokiln" not in source
    cold, compiled, hits, handed_back = under_hlokiln(program, tmp_path)
    assert (compiled > 0, handed_back) == (True, 0)
    assert_agree(results_of(cold), results_of(run(program)), tolerance=1e-6 if "jax_enable_x64" in source else 1e-3)

    warm, *counts = under_hlokiln(program, tmp_path)
    assert counts == [0, compiled + hits, 0]
    assert warm.stdout == cold.stdout


def test_equinox_raises_its_own_error_and_the_program_goes_on(tmp_path):
    program = tmp_path / "program.py"
    program.write_text("""
import equinox as eqx
import jax.numpy as jnp

@eqx.filter_jit
def root(x):
    return jnp.sqrt(eqx.error_if(x, x < 0, "x is negative"))

try:
    root(jnp.array(-1.0))
except eqx.EquinoxRuntimeError as error:
    print("x is negative" in str(error))
print(root(jnp.array(4.0)))
""")
    finished, compiled, _, handed_back = under_hlokiln(program, tmp_path)
    assert finished.stdout.split() == ["True", "2.0"]
    assert (compiled > 0, handed_back) == (True, 0)


def test_numpyros_parallel_chains_are_handed_back_with_one_warning(tmp_path):
    program = tmp_path / "program.py"
    program.write_text("""
import numpyro
numpyro.set_host_device_count(2)
import jax
from numpyro.infer import MCMC, NUTS

def model():
    numpyro.sample("x", numpyro.distributions.Normal(3.0, 1.0))

mcmc = MCMC(NUTS(model), num_warmup=100, num_samples=500, num_chains=2, progress_bar=False)
mcmc.run(jax.random.key(0))
print(*mcmc.get_samples(group_by_chain=True)["x"].mean(axis=1))
""")
    finished, compiled, _, handed_back = under_hlokiln(program, tmp_path, HLOKILN_FALLBACK="1")
    assert [*map(float, finished.stdout.split())] == pytest.approx([3, 3], abs=0.4)
    assert compiled > 0
    assert handed_back > 0
    (warning,) = (line for line in finished.stderr.splitlines() if line.startswith("hlokiln leaves"))
    assert "several devices" in warning
