"""`hlokiln.jit` on top of a real `jax.jit`: which modules reach its service, and what a call goes through."""

import collections
import dataclasses
import gc
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import compiler

import hlokiln
from hlokiln.adapters import jitted
from hlokiln.adapters.jax import routing, seam
from hlokiln.errors import InvalidRequest, ServiceUnavailable, UnsupportedModule
from tests.hlokiln.adapters.support import CountingClient, assert_same, normal
from tests.hlokiln.support import in_new_process


def python_calls(function, *arguments):
    """Return the names of the Python functions that run during a call."""
    names = []
    sys.setprofile(lambda frame, event, _: names.append(frame.f_code.co_name) if event == "call" else None)
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return names


def test_a_call_runs_no_python_code(jit):
    function, arrays = jit(lambda arrays: [x + 1 for x in arrays]), [jnp.ones(2)] * 20
    function(arrays)
    assert python_calls(function, arrays) == []


def test_a_jax_whose_dispatcher_has_changed_is_called_from_python(jit, client, monkeypatch):
    monkeypatch.setattr(seam, "with_miss_handler", lambda *_: None)
    function = jit(lambda arrays: [x + 1 for x in arrays])
    assert function([1, 2]) == [2, 3] and len(client.modules) == 1
    assert python_calls(function, [1, 2]) == ["_call_from_python", "_attempt"]


def test_a_call_returns_when_its_results_are_ready(jit):
    function, x = jit(lambda x: jax.lax.fori_loop(0, 100, lambda _, x: jnp.sin(x), x)), jnp.ones(50_000)
    assert function(x).is_ready() and function(x).is_ready()


def test_callbacks_and_lapack(jit, client):
    seen = []

    def function(x):
        jax.debug.callback(seen.append, x[0, 0], ordered=True)
        return jnp.sort(jnp.linalg.eigvals(jax.pure_callback(np.square, x, x)).real)

    ours, x = jit(function), np.diag(np.float32([3, 2]))
    assert ours(x).tolist() == ours(x).tolist() == [4, 9]
    jax.effects_barrier()
    assert seen == [3, 3] and len(client.modules) == 1


def test_a_service_that_makes_no_library_calls_gets_the_portable_lowering(jit, client):
    client.refuses = lambda module: b"lapack_" in module
    assert jit(jnp.linalg.cholesky)(np.diag(np.float32([4, 9]))).tolist() == [[2, 0], [0, 3]]
    assert len(client.modules) == 2


def test_any_pytree_that_jax_takes(jit):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Layer:
        weight: jax.Array
        activation: object = dataclasses.field(metadata={"static": True})

        def __call__(self, x):
            return self.activation(self.weight * x)

    function = jit(lambda layer, x: layer(x))
    assert [function(Layer(jnp.float32(2), each), -1.0) for each in (jnp.abs, jnp.square)] == [2, 4]
    assert jit(Layer(jnp.float32(2), jnp.abs))(-2.0) == 4  # Such an object cannot be hashed.


def test_a_ref_from_outside(jit):
    total = jax.new_ref(jnp.zeros(20))

    @jit
    def add(amount):
        total[...] += amount

    add(1), add(2)
    assert total[...].tolist() == [3] * 20


TRANSFORMATIONS = {
    "grad": jax.grad,
    "vmap": jax.vmap,
    "jit": lambda f: jax.jit(lambda x: f(x) + f(x * 2)),
    "jit of grad": lambda f: jax.jit(jax.grad(f)),
    "scan": lambda f: lambda x: jax.lax.scan(lambda _, row: (None, f(row)), None, x)[1],
}


@pytest.mark.parametrize("transform", TRANSFORMATIONS.values(), ids=TRANSFORMATIONS)
def test_a_transformed_function_stays_ours_and_its_weights_stay_parameters(jit, client, caplog, transform):
    def model(weights):
        return lambda x: jnp.sum(jnp.tanh(x @ weights))

    x, sent = normal(3, 4), []
    for weights in (normal(4, 4), jnp.zeros((4, 4))):
        assert_same(transform(jit(model(weights)))(x), transform(jax.jit(model(weights)))(x))
        sent.append(client.modules)
        client.modules = []
    assert sent[0] == sent[1] != [] and not caplog.records
    client.is_down = True
    with pytest.raises(ServiceUnavailable):
        transform(jit(model(weights)))(x)


def test_a_function_may_go_before_the_trace_that_holds_it_is_compiled(jit, client, monkeypatch):
    monkeypatch.setattr(routing, "_recent_routes", collections.deque(maxlen=0))
    outer = jax.jit(lambda x: (jit(jnp.sin)(x), gc.collect())[0])
    assert outer(0.0) == 0 and len(client.modules) == 1


def test_a_function_that_has_gone_is_not_kept(server, monkeypatch):
    monkeypatch.setattr(routing, "_recent_routes", collections.deque(maxlen=0))
    client = CountingClient(server.url)
    assert hlokiln.jit(jnp.sin, client=client)(0.0) == 0
    client = weakref.ref(client)
    for _ in range(2):  # The first collection frees the function, and JAX then drops its traces.
        gc.collect()
    assert client() is None


def test_each_function_has_its_own_service_and_other_functions_are_left_alone(server, jit, client):
    other = CountingClient(server.url)
    first, second = jit(jnp.sin), hlokiln.jit(jnp.sin, client=other, options={"allow_contraction": False})
    before = hlokiln.report()
    assert first(0.0) == second(0.0) == jax.jit(lambda x: x * 7)(0.0) == 0
    assert len(client.modules) == len(other.modules) == 1 and hlokiln.report() == before
    with pytest.raises(InvalidRequest, match="no_such_option"):
        jit(jnp.sin, options={"no_such_option": 1})(0.0)


def test_enable_and_disable_do_not_disturb_it(jit, client, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    function, before = jit(jnp.negative), hlokiln.report()
    hlokiln.enable(fallback=False)
    try:
        function(np.ones(1))
    finally:
        hlokiln.disable()
    function(np.ones(2))
    assert len(client.modules) == 2 and hlokiln.report() == before


def test_a_call_sends_the_module_that_lower_gives(jit, client):
    # Newer releases of JAX pass the two large arrays as arguments, and embed the others.
    weights, small, table, rows = normal(9), np.arange(70).astype(jnp.int4), normal(90, 9), jnp.asarray(normal(80, 9))

    def step(state, unused, key, *, dead):
        _, state = jax.lax.fori_loop(0, 2, lambda _, pair: (pair[0] + 1, pair[1][::-1]), (dead, state))
        return state[1] + small[-9:].astype(np.float32), jnp.cumsum(state[0] * weights) + (table @ state[0])[
            :9
        ] + rows.sum(0) + jax.random.normal(key, (9,))

    def arguments():
        return (jnp.ones(9), jnp.full(9, 2.0, np.float32)), jnp.zeros(9), jax.random.key(1)

    function, dead = jit(step, donate_argnums=(0, 1)), normal(1000)
    assert_same(function(*arguments(), dead=dead), jax.jit(step)(*arguments(), dead=dead))
    assert client.modules == [function.lower(*arguments(), dead=dead).module]


def test_closed_over_arrays_of_every_kind_under_an_outer_jit(jit):
    ramp, keys = np.arange(40), jax.random.split(jax.random.key(0), 8)
    arrays = [ramp % 3 == 0, *(ramp.astype(dtype) for dtype in (np.complex64, jnp.bfloat16, jnp.int4))]

    def function(index):
        return [jnp.asarray(array)[index].astype(np.complex64) for array in arrays], jax.random.bits(keys[index])

    assert_same(jax.jit(jit(function))(3), jax.jit(function)(3))


def test_weights_are_parameters_beside_a_library_call(jit, client):
    for weights in (normal(5, 5), normal(5, 5) * 2):
        function = jit(lambda x, weights=weights: jax.pure_callback(np.negative, x, x) @ weights, donate_argnums=0)
        assert_same(function(jnp.ones(5)), -jnp.ones(5) @ weights)
    assert client.modules[0] == client.modules[1]


def test_an_outage_that_goes_on_costs_no_new_trace(jit, client, monkeypatch):
    monkeypatch.setattr(jitted, "_SECONDS_BEFORE_ASKING_AGAIN", 0)
    traces = []
    function = jit(lambda x: traces.append(x.shape) or -x, fallback="jax")
    function(np.ones(1))
    client.is_down = True
    for size in (2, 2, 1):
        assert function(np.ones(size)).tolist() == [-1] * size
    assert traces == [(1,), (2,)]


def _move_the_seam(monkeypatch):
    compile_and_load = compiler.backend_compile_and_load
    monkeypatch.setattr(compiler, "backend_compile_and_load", lambda *args, **kwargs: compile_and_load(*args, **kwargs))


def _move_a_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "hlokiln.adapters.jax.dispatch", None)  # This makes the import fail.


def _have_a_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


@pytest.mark.parametrize("change", [_move_the_seam, _move_a_module, _have_a_gpu])
def test_without_the_seam_python_runs_the_portable_module(jit, client, caplog, monkeypatch, change):
    change(monkeypatch)
    function = jit(lambda x: x * 3, donate_argnums=0)
    first = function(jnp.ones(100))
    address = first.unsafe_buffer_pointer()
    second = function(first)
    assert second[0] == 9 and second._hlokiln_memory().ctypes.data == address and len(client.modules) == 1
    assert jax.grad(function)(1.0) == 3 and "apply hlokiln.jit last" in caplog.text
    with pytest.raises(UnsupportedModule, match="cannot compile eig"):
        jit(jnp.linalg.eigvals)(jnp.eye(2))
    assert jit(jnp.linalg.eigvals, fallback="jax")(jnp.eye(2)).tolist() == [1, 1]


def test_a_fresh_process_with_several_devices_that_forks(server):
    program = """
import logging, os, signal, sys, warnings, jax, numpy as np, hlokiln
logging.basicConfig(stream=sys.stdout, format="%(message)s")
warnings.simplefilter("ignore")
double = hlokiln.jit(lambda x: x * 2, url=sys.argv[1])
jax.config.update("jax_num_cpu_devices", 2)  # This fails if `hlokiln.jit` has started JAX.
sharding = jax.NamedSharding(jax.make_mesh((2,), "x"), jax.P("x"))
print(double(jax.device_put(np.ones(2), sharding)), double(1), flush=True)
if not os.fork():
    signal.alarm(30)
    print(double(2), double(np.ones(3)), flush=True)
    os._exit(0)
os.wait()
"""
    expected = ["<lambda> runs on several devices, so XLA compiles it", "[2. 2.] 2", "4 [2. 2. 2.]"]
    assert in_new_process(program, server.url).splitlines() == expected
