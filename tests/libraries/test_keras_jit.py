"""`hlokiln.jit` follows the variables of a Keras model on the JAX back end, however a function reaches them."""

import os

import jax
import numpy as np
import pytest

from tests.hlokiln.adapters.conftest import client, jit  # noqa: F401
from tests.hlokiln.adapters.support import assert_same, normal
from tests.service.conftest import server, shared_bytecode  # noqa: F401

# ruff: noqa: F811

os.environ["KERAS_BACKEND"] = "jax"
keras = pytest.importorskip("keras")

X, Y = normal(8, 3), normal(8, 2)


@pytest.fixture
def model():
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(2)])


def _change_weights(model):
    model.set_weights([weight + 0.5 for weight in model.get_weights()])


def test_predictions_follow_fit_without_a_new_module(jit, client, model):
    fast = jit(model)
    before = fast(X)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.fit(X, Y, verbose=0)
    assert_same(fast(X), model(X))
    assert not np.allclose(fast(X), before) and len(client.modules) == 1


def _in_own_scope(model):
    def function(x):
        with keras.StatelessScope():
            return model(x)

    return function


def _in_cached_loop(model):
    def step(_, row):
        return None, model(row[None])[0]

    return lambda x: jax.lax.scan(step, None, x)[1]


WAYS = {
    "method": lambda model: model.call,
    "closure": lambda model: lambda x: model(x) * 2,
    "variable": lambda model: lambda x: keras.ops.matmul(x, model.layers[0].kernel),
    "stateless_call": lambda model: lambda x: model.stateless_call(model.trainable_variables, [], x)[0],
    "own scope": _in_own_scope,
    "cached loop": _in_cached_loop,
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_any_function_that_reaches_a_model_follows_it(jit, model, way):
    fast = jit(way(model))
    fast(X)
    _change_weights(model)
    assert_same(fast(X), way(model)(X))


def test_a_trace_that_jax_has_cached_does_not_hide_the_variables(jit, model):
    function = _in_cached_loop(model)
    function(X)
    fast = jit(function)
    for x in (X, X[:4]):
        _change_weights(model)
        assert_same(fast(x), model(x))


def test_nested_transformed_and_ahead_of_time(jit, model):
    fast = jit(model)
    outer, compiled = jit(lambda x: fast(x) + 1), fast.lower(jax.ShapeDtypeStruct(X.shape, X.dtype)).compile()
    gradient = jax.grad(lambda x: fast(x).sum())
    for _ in range(2):
        _change_weights(model)
        assert_same((outer(X), compiled(X)), (model(X) + 1, model(X)))
        assert_same(gradient(X), jax.grad(lambda x: model(x).sum())(X))
    assert_same(compiled.artifact.load()(*compiled.parameters(X))[0], np.asarray(model(X)))


def test_the_fallback_follows_the_weights_too(jit, client, model):
    client.is_down = True
    fast = jit(model, fallback="jax")
    fast(X)
    _change_weights(model)
    assert_same(fast(X), model(X))


def test_statistics_and_seeds_are_written_back(jit):
    def train(wrap):
        layers = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.5, seed=1)]
        model = keras.Sequential([keras.Input((3,)), *layers])
        step = wrap(lambda x: model(x, training=True))
        return [step(X) for _ in range(3)], [variable.numpy() for variable in model.variables]

    assert_same(train(jit), train(lambda function: function))


def test_a_model_is_built_by_its_first_call(jit):
    model = keras.Sequential([keras.layers.Dense(4), keras.layers.LayerNormalization(), keras.layers.Dense(2)])
    fast = jit(model)
    assert_same(fast(X), model(X))
    _change_weights(model)
    assert_same(fast(X), model(X))


def test_a_function_without_variables_is_traced_once(jit):
    traces = []
    fast = jit(lambda x: traces.append(x.shape) or keras.ops.relu(x))
    for _ in range(2):
        assert_same(fast(X), np.maximum(X, 0))
    assert len(traces) == 1
