"""What hlokiln cannot compile goes to XLA with one warning, or raises if the fallback is off."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import compiler

import hlokiln
from emitters import pipeline
from hlokiln.adapters import comparison
from hlokiln.errors import UnsupportedModule

X = np.arange(4, dtype=np.float32)


@pytest.fixture
def broken_compiler(monkeypatch):
    monkeypatch.setattr(pipeline, "split_complex", lambda *_: 1 / 0)


def test_a_fault_in_the_compiler_hands_the_module_back(broken_compiler, counted, caplog):
    hlokiln.enable()
    with counted() as rise:
        assert [float(jax.jit(lambda x, n=n: x.sum() + n)(X)) for n in (10, 20)] == [16, 26]
    reason = "hlokiln failed with ZeroDivisionError: division by zero"
    assert rise == {"compiled": 0, "hits": 0, "handed_back": {reason: 2}}
    (warning,) = [record.getMessage() for record in caplog.records if record.name == "hlokiln"]
    assert reason in warning and f"{__file__}:" in warning


@pytest.mark.parametrize("by_variable", [False, True])
def test_without_the_fallback_it_raises(broken_compiler, counted, monkeypatch, by_variable):
    monkeypatch.setenv("HLOKILN_FALLBACK", "0" if by_variable else "")
    hlokiln.enable(fallback=by_variable)
    with counted() as rise, pytest.raises(UnsupportedModule, match=r"test_fallback\.py:\d+.*division by zero"):
        jax.jit(lambda x: x * 17)(X)
    assert rise["handed_back"] == {}


def test_a_program_that_xla_refuses_too_gets_xlas_error(counted):
    hlokiln.enable()
    with counted() as rise, pytest.raises(jax.errors.JaxRuntimeError, match="no_such_target"):
        jax.ffi.ffi_call("no_such_target", X)(X)
    assert rise["handed_back"] == {}


def test_a_jax_that_has_moved_the_seam_is_left_alone(monkeypatch, caplog):
    def moved(backend, stablehlo):
        raise AssertionError

    monkeypatch.setattr(compiler, "compile_or_get_cached", moved)
    monkeypatch.setattr("hlokiln.adapters.jax.seam._original", None)  # An earlier `hlokiln.jit` may have found it.
    hlokiln.enable()
    assert compiler.compile_or_get_cached is moved
    assert "has moved or changed jax._src.compiler.compile_or_get_cached" in caplog.text
    with pytest.raises(hlokiln.Error, match="has moved"):
        hlokiln.enable(fallback=False)


def test_the_check_reports_a_difference_and_spares_effects_and_donations(counted, monkeypatch, caplog):
    monkeypatch.setenv("HLOKILN_CHECK", "1")
    monkeypatch.setattr("hlokiln.embedded.tally.print_summary_at_exit", lambda: None)
    hlokiln.enable(fallback=False)
    earlier, calls = len(hlokiln.report()["checks"]), []

    def agrees(x):
        return jnp.exp(x).sum(), x + 1

    def keeps_subnormals(x):
        return (x * 1e-38 * 0.01) * 1e38

    def has_effect(x):
        jax.debug.callback(calls.append, x)
        return x

    donated = jax.device_put(X)
    assert np.asarray(jax.jit(agrees, donate_argnums=0)(donated)[1]).tolist() == [1, 2, 3, 4]
    twice = jax.jit(keeps_subnormals)
    twice(X), twice(X), jax.jit(has_effect)(X)
    checks = {each["name"]: each for each in hlokiln.report()["checks"][earlier:]}
    assert len(calls) == 1 and "has_effect" not in checks
    assert checks["agrees"]["difference"] is None and checks["agrees"]["peer_seconds"] > 0
    assert "elements differ" in checks["keeps_subnormals"]["difference"]
    assert caplog.text.count("disagree on keeps_subnormals") == 1


@pytest.mark.parametrize(
    ("ours", "theirs", "differs"),
    [
        ([1000, 1e-3], [1000, 2e-3], False),
        ([1, 1], [1, 1.01], True),
        ([np.nan, np.inf], [np.nan, np.inf], False),
        ([np.nan, 1], [0, 1], True),
        ([np.inf], [-np.inf], True),
    ],
)
def test_what_counts_as_rounding(ours, theirs, differs):
    assert bool(comparison.difference(np.float32(ours), np.float32(theirs))) == differs
