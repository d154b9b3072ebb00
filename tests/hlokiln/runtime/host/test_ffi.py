"""A user's own FFI targets get from hlokiln what they get from XLA, under JAX and from a loaded artifact."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

import hlokiln
from emitters.export.object_file import export
from hlokiln.errors import ArtifactError, CallFailed, UnsupportedModule
from hlokiln.runtime.host import stateful_calls
from tests.emitters.support import compiled
from tests.hlokiln.adapters.jax.conftest import cache_home, enabled  # noqa: F401

X = np.arange(6, dtype=np.float32).reshape(2, 3)
FORMAT_2 = Path(__file__).parents[2] / "format" / "released" / "format-2.bin"


@pytest.fixture(scope="module")
def handlers(tmp_path_factory):
    if not shutil.which("c++"):
        pytest.skip("there is no C++ compiler")
    source, path = Path(__file__).with_name("handlers.cc"), tmp_path_factory.mktemp("ffi") / "handlers.so"
    subprocess.run(
        ["c++", "-std=c++17", "-shared", "-fPIC", "-I", jax.ffi.include_dir(), source, "-o", path], check=True
    )
    library, capsule = ctypes.CDLL(str(path)), jax.ffi.pycapsule
    jax.devices()  # JAX registers types and targets in the order given only once it has started.
    counter = ctypes.c_void_p.in_dll(library, "CounterId").value
    jax.ffi.register_ffi_type("counter", {"type_id": capsule(counter), "type_info": capsule(library.CounterInfo)})
    jax.ffi.register_ffi_target("describe", capsule(library.Describe))
    jax.ffi.register_ffi_target("double_later", capsule(library.DoubleLater))
    jax.ffi.register_ffi_target(
        "count", {"instantiate": capsule(library.StartCounting), "execute": capsule(library.Count)}
    )


def describe(x):
    call = jax.ffi.ffi_call("describe", jax.ShapeDtypeStruct((17,), np.float32), input_layouts=[(1, 0)])
    attributes = {"scale": np.float32(0.1), "flag": True, "small": np.uint8(200), "text": 'é"}\n'}
    return call(x, list=np.array([4, -5, 6], np.int32), nested={"inner": np.float64(2.5)}, **attributes)


def double(x):
    return jax.ffi.ffi_call("double_later", x, input_output_aliases={0: 0})(x)


def test_attributes_and_layouts(handlers):
    theirs = np.asarray(jax.jit(describe)(X))
    assert theirs[5:].tolist() == [4, -5, 6, 2.5, 2, 3, 0, 3, 1, 4, 2, 5]
    assert np.array_equal(compiled(describe, X).load()(X)[0], theirs)


def test_an_aliased_operand_that_is_still_needed_is_copied_first(handlers, enabled):  # noqa: F811
    def program(x):
        y = x + 1
        return double(double(y)) - y + double(x)

    assert np.array_equal(jax.jit(program)(X), 3 * (X + 1) + 2 * X)
    assert np.array_equal(compiled(program, X).load()(X)[0], 3 * (X + 1) + 2 * X)
    assert X[1, 2] == 5


def test_a_librarys_error_reaches_the_caller(handlers, enabled):  # noqa: F811
    with pytest.raises(jax.errors.JaxRuntimeError, match="INVALID_ARGUMENT: an element is negative"):
        jax.jit(double)(-X).block_until_ready()
    run = compiled(double, X).load()
    with pytest.raises(CallFailed, match="an element is negative"):
        run(-X)
    assert np.array_equal(run(X)[0], 2 * X)


def test_a_handler_keeps_its_state(handlers, enabled):  # noqa: F811
    call = jax.ffi.ffi_call("count", jax.ShapeDtypeStruct((), np.float32), has_side_effect=True)
    count = jax.jit(lambda: call(start=np.float32(10)))
    assert [float(count()) for _ in range(3)] == [11, 12, 13]


def test_a_call_that_xla_makes_keeps_its_attributes_layouts_and_aliases(handlers, enabled, monkeypatch):  # noqa: F811
    theirs = compiled(describe, X).load()(X)[0]
    monkeypatch.setattr(stateful_calls, "has_hidden_handler", lambda *_: True)
    described, doubled = jax.jit(lambda x: (describe(x), double(x + 3)))(X)
    assert np.array_equal(described, theirs)
    assert np.array_equal(doubled, 2 * X + 6)


def test_where_a_call_cannot_be_made_the_error_names_it():
    def calls(x):
        return jax.ffi.ffi_call("not_registered", x)(x)

    artifact = compiled(calls, X)
    with pytest.raises(ArtifactError, match="calls 'not_registered', which is not registered"):
        artifact.load()
    with pytest.raises(ArtifactError, match=r"calls 'not_registered'.*cannot be exported"):
        export(artifact, "model")
    with pytest.raises(UnsupportedModule, match="'not_registered' is not supported on a GPU"):
        compiled(calls, X, target="sm_90")
    with pytest.raises(ArtifactError, match="xla_ffi_python_cpu_callback"):
        compiled(lambda x: jax.pure_callback(np.sin, x, x), X).load()


def test_only_an_artifact_with_imports_has_format_2():
    versions = [bytes(compiled(f, X))[8] for f in (double, lambda x: jax.lax.fori_loop(0, 3, lambda _, y: y * x, x))]
    assert versions == [2, 1]


@pytest.mark.skipif(bool(hlokiln.format.targets.why_not_runnable("x86-64-v2")), reason="the file holds x86 code")
def test_format_2():
    """The file takes the eigenvalues of a matrix twice in a loop, through LAPACK. It is never made again."""
    (result,) = hlokiln.load(FORMAT_2)(np.diag(np.float32([3, 1, 2])))
    np.testing.assert_allclose(result, np.diag([4, 8, 12]))
