"""Only the kernels that a cache lacks are generated, and neither the cache nor the threads change an artifact."""

import gc
import threading

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from emitters import pipeline
from emitters.cpu import backend, units
from emitters.kernel import codegen
from emitters.machine import MACHINES
from emitters.options import Options
from hlokiln.format import compiled_unit, targets
from hlokiln.runtime.artifact import Artifact
from tests.emitters.support import lower, normal
from tests.hlokiln.support import in_new_process

HOST = targets.resolve("host")
X, WEIGHTS = normal(24, 16), [normal(16, 32), normal(32, 48), normal(48, 8)]


def model(*activations):
    def function(x, weights):
        for activation, w in zip(activations, weights):
            x = activation(x @ w)
        return x, lax.fori_loop(0, 5, lambda _, y: y * y - 1, x[0, 0])

    return lower(function, X, WEIGHTS)


class Cache(dict):
    """A kernel cache. `generated` has the names of the functions that its last build gave to LLVM."""

    def build(self, module, target=HOST, threads=2, **options):
        encoded = pipeline.identify(module, target, Options(**options)).canonical
        built, code = pipeline.build_with_code(encoded, target, Options(**options), self.look_up, threads)
        self.update(built.units)
        self.generated = [unit.functions[0].name for unit in code.units()]
        return built.artifact

    def look_up(self, keys):
        return {key: self[key] for key in keys if key in self}


@pytest.fixture(scope="module")
def original():
    """A module, its artifact, and what a cache holds after compiling it."""
    module, cache = model(jnp.tanh, jnp.sin, jnp.negative), Cache()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(units, "_remembered", {})
        return module, cache.build(module), cache


def test_a_new_process_generates_nothing(original, monkeypatch):
    module, artifact, stored = original
    monkeypatch.setattr(units, "_remembered", {})
    monkeypatch.setattr(backend, "emit_kernel_function", None)
    cache = Cache(stored)
    assert cache.build(module) == artifact
    assert cache.generated == []


def test_an_edit_generates_one_kernel_and_gives_the_bytes_of_a_cold_compile(original):
    edited, cache = model(jnp.tanh, jnp.abs, jnp.negative), Cache(original[2])
    artifact = cache.build(edited)
    assert [name.partition(".")[0] for name in cache.generated] == ["matmul"]
    assert artifact == Cache().build(edited, threads=1) == Cache().build(edited, threads=5)
    wanted = -(np.abs(np.tanh(X @ WEIGHTS[0]) @ WEIGHTS[1]) @ WEIGHTS[2])
    np.testing.assert_allclose(Artifact(artifact).load()(X, *WEIGHTS)[0], wanted, atol=1e-3)


def test_a_unit_that_is_lost_or_damaged_is_made_again(original, monkeypatch):
    module, artifact, stored = original
    routines = {key for key, data in stored.items() for key in compiled_unit.decode(key, data).routines.values()}
    kernel = next(key for key, data in stored.items() if compiled_unit.decode(key, data).facts)
    cache = Cache(stored)
    cache[kernel] = cache[kernel][:-1] + b"!"
    del cache[min(routines)]
    monkeypatch.setattr(units, "_remembered", {})
    assert cache.build(module) == artifact
    assert cache == stored


def test_a_routine_in_memory_is_stored_with_the_kernel_that_calls_it(original):
    Cache().build(original[0])
    cache = Cache()
    cache.build(original[0])
    called = {key for key, data in cache.items() for key in compiled_unit.decode(key, data).routines.values()}
    assert called and called <= cache.keys()


REDUCE = """
f {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] {combine}(a, b) }}
ENTRY {name} {{
  x = f32[{rows},8] parameter(0)  c = f32[] constant({start})  y = f32[8,8] slice(x), slice={{[{first}], [0:8]}}
  ROOT r = f32[8] reduce(y, c), dimensions={{{axis}}}, to_apply=f
}}"""
PLAIN = {"name": "e", "combine": "add", "rows": 9, "start": "0", "first": "0:8", "axis": 0}


@pytest.mark.parametrize(
    "change", [{"combine": "maximum"}, {"rows": 10}, {"start": "-0"}, {"first": "1:9"}, {"axis": 1}], ids=str
)
def test_kernels_that_differ_in_one_detail_share_no_code(change):
    cache = Cache()
    cache.build(REDUCE.format(**PLAIN))
    cache.build(REDUCE.format(**PLAIN | change))
    assert cache.generated[0].startswith("reduce.")


def test_modules_without_control_flow_share_an_entry_function():
    Cache().build(REDUCE.format(**PLAIN))
    cache = Cache()
    cache.build("ENTRY e { x = s32[5] parameter(0)  y = s32[5] parameter(1)  ROOT z = s32[5] add(x, y) }")
    assert [name.partition(".")[0] for name in cache.generated] == ["add"]


def test_the_target_and_the_options_are_in_the_key():
    cache, module = Cache(), REDUCE.format(**PLAIN)
    for settings in ({"target": "x86-64-v3"}, {"target": "aarch64"}, {"target": "aarch64", "allow_contraction": False}):
        cache.build(module, **settings)
        assert cache.generated[0].startswith("reduce.")


def test_another_process_gives_the_same_bytes(original, tmp_path):
    """Nothing in a kernel's name or key may come from an address or from the order of a set."""
    (tmp_path / "module").write_bytes(original[0])
    program = "import emitters, pathlib, sys; emitters.compile(pathlib.Path(sys.argv[1])).save(sys.argv[2])"
    in_new_process(program, tmp_path / "module", tmp_path / "artifact", PYTHONHASHSEED="7")
    assert (tmp_path / "artifact").read_bytes() == original[1]


FUNCTION = "define i64 @f(i64 %x) {{ %y = mul i64 %x, {}  ret i64 %y }}"


@pytest.mark.parametrize("can_start_threads", [True, False])
def test_a_batch_compiles_each_module_as_it_would_be_alone(can_start_threads, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    if not can_start_threads:
        monkeypatch.setattr(threading.Thread, "start", refuse)
    machine, texts = MACHINES["x86-64-v3"], [FUNCTION.format(number) for number in range(3, 73)]
    with codegen.batch(3) as batch:
        jobs, broken = [batch.submit(text, machine) for text in texts], batch.submit("define", machine)
        batch.finish()
    assert [job.result() for job in jobs[::9]] == [codegen.object_code(text, machine) for text in texts[::9]]
    with pytest.raises(RuntimeError, match="parsing error"):
        broken.result()


def test_an_interrupted_batch_leaves_no_thread_and_restores_the_collector():
    before = threading.active_count(), gc.get_threshold()
    with pytest.raises(KeyboardInterrupt), codegen.batch(3) as batch:
        for number in range(10):
            batch.submit(FUNCTION.format(number), MACHINES["x86-64-v3"])
        raise KeyboardInterrupt
    assert (threading.active_count(), gc.get_threshold()) == before
