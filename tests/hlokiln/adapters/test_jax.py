import gc
import inspect
import logging
import random
import re
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hlokiln
from hlokiln.adapters import jitted
from hlokiln.adapters.repeatable import repeatable
from hlokiln.errors import ArtifactError, ServiceUnavailable, UnsupportedModule
from hlokiln.format import schema, targets
from hlokiln.runtime.memory import AlignedBuffer
from hlokiln.runtime.program import LoadedProgram
from tests.hlokiln.adapters.support import assert_same, normal


def test_pytrees_keywords_scalars_and_unused_arguments(jit):
    def function(tree, unused, *, scale, flag):
        return {"y": (tree["a"] @ tree["b"][0]) * scale, "none": None, "same": [tree["a"], scale + 1, ~flag]}

    tree = {"a": jnp.asarray(normal(3, 4)), "b": (normal(4, 2).astype(np.float64), None)}
    ours, theirs = (each(function)(tree, normal(7), scale=2, flag=True) for each in (jit, jax.jit))
    assert_same(ours, theirs)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(ours))
    assert ours["same"][1].weak_type


def test_each_signature_is_traced_and_requested_once(server, client):
    traces = []

    @hlokiln.jit(client=client, static_argnames="power")
    def raised(x, power=2):
        """Its documentation."""
        traces.append(power)
        return x**power

    x = np.int32([1, 2, 3])
    for _ in range(2):
        for args, kwargs in [((x, 3), {}), ((x,), {"power": 3}), ((x, 3.0), {}), ((x[:2], 3), {}), ((x + 1, 3), {})]:
            assert_same(raised(*args, **kwargs), jnp.asarray(args[0]) ** (*args[1:], *kwargs.values())[0])
    assert len(traces) == len(client.modules) == 4
    assert (raised.__name__, raised.__doc__) == ("raised", "Its documentation.")
    with pytest.raises(ValueError, match="must be hashable"):
        raised(x, [3])


def test_a_full_cache_of_signatures_frees_programs_and_still_gives_hits(jit, client, monkeypatch):
    programs, load = weakref.WeakSet(), LoadedProgram.__init__
    monkeypatch.setattr(LoadedProgram, "__init__", lambda self, *rest: (programs.add(self), load(self, *rest))[1])
    monkeypatch.setattr(jitted, "_MOST_SIGNATURES", 4)
    monkeypatch.setattr(jitted.secrets, "choice", random.Random(0).choice)
    function = jit(lambda x, step: x + step, static_argnums=1)

    def requests_for(signatures):
        before = len(client.modules)
        assert [function(1, step) for step in signatures] == [1 + step for step in signatures]
        return len(client.modules) - before

    assert requests_for([*range(100, 104)] * 2) == 4
    # Under least-recently-used eviction, each of these calls would miss.
    assert requests_for([*range(104, 99, -1)] * 6) < 20
    assert requests_for(range(105, 111)) == 6
    gc.collect()
    requests_for([111])  # Programs that nothing uses are unloaded when the next one is loaded.
    assert 4 <= len(programs) <= 5


def test_jax_keeps_no_trace_of_a_signature_that_was_lowered(jit):
    function = jit(lambda x: x + 1)
    traced = weakref.ref(function.lower(1.0)._specialization._jaxpr)
    gc.collect()
    assert traced() is None


def test_static_arguments_are_chosen_as_jax_chooses_them(jit):
    def repeated(x, count):
        return jnp.tile(x, count)

    for chosen in (np.int64(1), -1, iter([1])):
        assert jit(repeated, static_argnums=chosen)(7, 2).tolist() == [7, 7]
    assert jit(max, static_argnums=(0, 1))(1, 2) == 2  # `inspect` finds no signature for `max`.


def test_the_service_comes_from_the_url_or_the_environment(server, monkeypatch):
    assert hlokiln.jit(jnp.negative, url=server.url)(1.5) == -1.5
    monkeypatch.setenv("HLOKILN_URL", server.url)

    class Scaled:
        factor = 3

        @hlokiln.jit(static_argnums=0)
        def apply(self, x):
            return self.factor * x

    assert Scaled().apply(2) == 6


def test_threads_share_one_compilation(jit, client):
    function = jit(lambda x: x * 2 + 1)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda x: int(function(x)), range(40))) == list(range(1, 80, 2))
    assert len(client.modules) == 1


def test_64_bit_mode_is_part_of_the_signature(jit):
    function = jit(lambda x: x + jnp.ones(()))
    assert function(np.float32(1)).dtype == np.float32
    with jax.enable_x64():
        assert function(np.float32(1)).dtype == np.float64


def test_numpy_and_jax_arrays_share_a_signature(jit, client):
    function = jit(jnp.negative)
    for x in (jnp.ones(2), np.ones(2, np.float32), np.ones(2, np.float64)):
        assert function(x).tolist() == [-1, -1]
    assert len(client.modules) == 1
    with pytest.raises(TypeError, match="abstract array"):
        function(np.array(["text"]))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.complex64, jnp.int4, jnp.float8_e4m3fn])
def test_element_types(jit, dtype):
    function, x = jit(lambda x: (x[::-1], x[:0])), jnp.arange(5).astype(dtype)
    assert function(function(x)[0])[0].tolist() == x.tolist()


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_typed_keys(jit, impl):
    def function(key):
        key, *others = jax.random.split(key, 3)
        return key, jnp.stack(others), jax.random.bits(key, (5,))

    key = jax.random.key(7, impl=impl)
    ours, theirs = jit(function, donate_argnums=0)(jax.random.key(7, impl=impl)), function(key)
    assert ours[0].dtype == key.dtype
    assert ours[0] == theirs[0] and (ours[1] == theirs[1]).all() and (ours[2] == theirs[2]).all()


def test_grad_vmap_and_scan(jit):
    def loss(weights, xs, count):
        state, _ = jax.lax.scan(lambda h, x: (jnp.tanh(weights @ h + x), None), jnp.zeros(4), xs)
        return jnp.sum(state**2) * count

    function = jax.vmap(jax.value_and_grad(loss, (0, 2), allow_int=True), (None, 0, None))
    arguments = normal(4, 4), normal(3, 6, 4), 2
    (value, (gradient, nothing)), expected = jit(function)(*arguments), jax.jit(function)(*arguments)
    assert_same((value, gradient), (expected[0], expected[1][0]))
    assert nothing.dtype == jax.dtypes.float0


def test_closed_over_weights_are_parameters(jit, client):
    def model(weights, bias):
        return jit(lambda x: jax.lax.scan(lambda h, _: (h @ weights + bias, None), x, length=2)[0])

    x = normal(16)
    for scale in (1, 2):
        weights, bias = jnp.asarray(normal(16, 16) * scale), normal(16) * scale
        expected, function = (x @ weights + bias) @ weights + bias, model(weights, bias)
        assert_same(function(x), expected)
        bias[:] = 0
        assert_same(function(x), expected)
    assert client.modules[0] == client.modules[1]


def test_arrays_that_an_inner_function_closes_over(jit):
    inside, outside, key = jnp.asarray(normal(40)), jnp.asarray(normal(40) + 1), jax.random.split(jax.random.key(0), 9)
    inner = jax.jit(lambda x: x * inside)

    def function(x):
        return inner(x) + outside + jax.random.uniform(key[3])

    assert_same(jit(function, donate_argnums=0)(jnp.ones(40)), function(jnp.ones(40)))


def test_inputs_and_results_are_not_copied(jit):
    x, y = jnp.asarray(normal(1000)), normal(1000)
    compiled = jit(jnp.add).lower(x, y).compile()
    assert [each.ctypes.data for each in compiled.parameters(x, y)] == [x.unsafe_buffer_pointer(), y.ctypes.data]
    first, second = compiled(x, y), compiled(y, y)
    assert first._hlokiln_memory().ctypes.data == first.unsafe_buffer_pointer()
    for _ in range(5):
        compiled(x, x)
    assert_same((first, second), (x + y, jnp.asarray(y + y)))


def test_donation_updates_in_place(jit):
    write = jit(lambda position, cache: cache.at[position].set(1.0), donate_argnames="cache")
    first = jnp.zeros(1000)
    cache = write(0, first)
    address = cache.unsafe_buffer_pointer()
    for position in range(1, 5):
        cache = write(position, cache)
        assert cache.unsafe_buffer_pointer() == address
    assert first.is_deleted()
    assert cache.sum() == 5


def test_donation_never_changes_what_the_caller_can_still_see(jit):
    add = jit(lambda x, y: x + y[::-1], donate_argnums=0)
    ramp = np.arange(1000, dtype=np.float32)
    plain = ramp.copy()
    result = add(plain, ramp)
    view = np.asarray(result)
    result = add(result, ramp)
    assert (plain == ramp).all() and (view == 999).all()
    expected = np.array(result) + np.array(result)[::-1]
    assert (add(result, result) == expected).all()
    with pytest.raises(RuntimeError, match="deleted"):
        add(result, ramp)


def test_donation_spares_the_numpy_array_behind_a_jax_array(jit):
    buffer = AlignedBuffer(4000)
    behind = buffer.bytes.view(np.float32)
    behind[:] = 1
    shared = jax.device_put(behind, may_alias=True)
    assert shared.unsafe_buffer_pointer() == buffer.address
    for argument in (shared, behind, behind):
        assert (jit(lambda x: x + 1, donate_argnums=0)(argument) == 2).all() and (behind == 1).all()


def test_ahead_of_time_for_another_machine(jit, server):
    lowered = jit(lambda x, n: x * n, static_argnums=1).lower(jax.ShapeDtypeStruct((4,), jnp.float32), 3)
    compiled = lowered.compile()
    assert compiled(jnp.ones(4), 3).tolist() == [3] * 4
    assert server.client.compile(lowered.module).key == compiled.artifact.key
    with pytest.raises(TypeError, match="differ"):
        compiled(jnp.ones(4), 2)
    for target in targets.TARGETS:
        assert lowered.compile(target).artifact.target == target
    foreign = next(target for target in targets.CPU_FEATURES if targets.why_not_runnable(target))
    with pytest.raises(ArtifactError, match=foreign):
        lowered.compile(foreign)(jnp.ones(4), 3)


def test_a_module_is_the_same_in_another_process(tmp_path):
    source = """if True:
        import jax, hlokiln
        def step(x, key):
            return jax.lax.fori_loop(0, 3, lambda _, x: jax.numpy.sort(x) + jax.random.normal(key), x)
        module = hlokiln.jit(step, donate_argnums=0).lower(jax.numpy.ones(9), jax.random.key(0)).module
    """
    exec(source, here := {})
    (tmp_path / "job.py").write_text(f"\n\n{source}\nopen('module.pb', 'wb').write(module)")
    subprocess.run([sys.executable, "job.py"], cwd=tmp_path, check=True)
    assert (tmp_path / "module.pb").read_bytes() == here["module"]


def test_the_order_of_frontend_attributes_does_not_change_a_module():
    classes = schema.message_classes()

    def module(keys):
        entries = [{"key": key, "value": b"1"} for key in keys]
        attributes = {"frontend_attributes": classes["FrontendAttributes"](map=entries).SerializeToString()}
        computation = {"name": "main", "instructions": [{"opcode": "add", **attributes}]}
        message = classes["Module"](entry_computation_name="main", computations=[computation], **attributes)
        return repeatable(message.SerializeToString(), "f")

    assert module("abc") == module("cab") != module("abd")
    assert classes["Module"].FromString(module("a")).computations[0].instructions[0].opcode == "add"


def test_the_package_imports_without_a_framework():
    check = "import sys, hlokiln; hlokiln.jit; assert not {'jax', 'jaxlib', 'llvmlite'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_an_inner_function_becomes_part_of_the_outer(jit, client, caplog):
    inner = jit(jnp.sin)
    outer = jit(jax.grad(lambda x: inner(x) * 2))
    assert_same(outer(0.5), jax.grad(lambda x: jnp.sin(x) * 2)(0.5))
    assert client.modules == [outer.lower(0.5).module] and not caplog.records
    assert b"hlokiln_jit" not in client.modules[0]


def _eig(x):
    return jnp.linalg.eig(x)[0].real


def _callback(x):
    return jax.pure_callback(np.sin, x, x)


def _print(x):
    return jax.lax.cond(x[0, 0] > 0, lambda: jax.debug.print("{}", x), lambda: None)


def _foreign(x):
    return jax.ffi.ffi_call("my_kernel", x)(x)


def _refused(function, operation):
    line = inspect.getsourcelines(function)[1] + 1
    return pytest.raises(UnsupportedModule, match=rf"{re.escape(__file__)}:{line}\b.*cannot compile {operation} ")


@pytest.mark.parametrize(
    ("function", "operation"), [(_eig, "eig"), (_callback, "pure_callback"), (_print, "debug_print")]
)
def test_a_refusal_to_lower_portably_names_the_operation_and_the_line(jit, function, operation):
    jax.eval_shape(jnp.linalg.eig, jnp.eye(3))  # JAX's cached trace of `eig` remembers this line, the wrong one.
    with _refused(function, operation):
        jit(lambda x: function(x * 2)).lower(jnp.eye(3))


def test_a_refused_call_names_the_operation_and_the_line(jit):
    for function in (lambda x: _foreign(x * 2), lambda x: _foreign(_callback(x))):
        with _refused(_foreign, "my_kernel"):
            jit(function)(jnp.eye(3))
    with pytest.raises(UnsupportedModule, match=rf"{re.escape(__file__)}:\d+.*my_kernel"):
        jax.jit(jit(_foreign)).lower(jnp.eye(3)).compile()


def test_the_fallback_is_logged_once(jit, client, caplog):
    client.refuses = lambda module: True
    function = jit(_eig, fallback="jax")
    for _ in range(2):
        assert sorted(function(jnp.diag(jnp.float32([2, 1]))).tolist()) == [1, 2]
    assert len(caplog.records) == 1 and "falls back to jax.jit" in caplog.text and "eig" in caplog.text


def test_the_fallback_lasts_while_the_service_is_unreachable(jit, client, caplog, monkeypatch):
    client.is_down = True
    with pytest.raises(ServiceUnavailable):
        jit(jnp.abs)(-1)
    patient, eager = jit(jnp.abs, fallback="jax"), jit(jnp.abs, fallback="jax")
    assert patient(-1) == 1
    monkeypatch.setattr(jitted, "_SECONDS_BEFORE_ASKING_AGAIN", 0)
    assert eager(-1) == 1
    client.is_down = False
    assert patient(-2) == 2 and not client.modules
    with caplog.at_level(logging.INFO, "hlokiln"):
        assert eager(-2) == 2 and len(client.modules) == 1
    assert "no answer from the service" in caplog.text and "cache miss" in caplog.text


@pytest.mark.parametrize(
    ("function", "settings", "message"),
    [
        (abs, {"in_shardings": None}, "no setting 'in_shardings'"),
        (abs, {"fallback": "xla"}, "not 'xla'"),
        (abs, {"url": "http://127.0.0.1:1"}, "not both"),
        (lambda x: x, {"static_argnames": "y"}, "static_argnames"),
        ("text", {}, "not str"),
    ],
)
def test_bad_settings(jit, function, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jit(function, **settings)
