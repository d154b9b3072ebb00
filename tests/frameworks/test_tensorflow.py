import keras
import numpy as np
import pytest
import tensorflow as tf

from hlokiln.errors import UnsupportedModule
from tests.hlokiln.adapters.support import assert_same, normal


def test_structures_python_values_and_captured_tensors(jit, client):
    table, axis = tf.constant(normal(3, 50)), tf.constant(1)

    @tf.function
    def function(inputs, unused, *, power):
        y = inputs["x"] @ table
        if tf.reduce_sum(inputs["x"]) > 0:
            y = -y
        return {"y": tf.reduce_max(y, axis) ** power, "none": None, "shape": (tf.shape(y), power)}

    fast = jit(function)
    for x, power in [(normal(2, 3), 2), (-normal(2, 3), 2), (tf.constant(normal(2, 3)), 2), (normal(2, 3), 3)]:
        ours = fast({"x": x}, tf.ones(5), power=power)
        assert isinstance(ours["y"], tf.Tensor)
        assert_same(ours, function({"x": x}, tf.ones(5), power=power))
    assert len(client.modules) == 2
    with pytest.raises(TypeError, match="RaggedTensor"):
        fast(tf.ragged.constant([[1], []]), 0, power=1)


def test_variables_of_one_shape_are_told_apart(jit):
    def run(compile):
        a, b, c, given = (tf.Variable(normal(4) * scale) for scale in (1, 2, 3, 4))

        @tf.function(jit_compile=True)
        def step(x, variable):
            c.assign_add(x * b)
            variable.assign(variable * 2 - c)
            a.assign(a / 2 + variable)

        step = compile(step)
        assert step(normal(4), given) is None
        b.assign(normal(4) * 5)
        step(normal(4), given)
        return [each.numpy() for each in (a, b, c, given)]

    assert_same(run(jit), run(lambda step: step))


def test_a_function_with_no_arguments_and_no_results(jit):
    counter = tf.Variable(0)

    @jit
    @tf.function
    def count():
        counter.assign_add(1)

    count()
    before = counter.read_value()
    count()
    assert (before, counter.numpy()) == (1, 2)


def _training(seed):
    keras.utils.set_random_seed(seed)
    layers = [keras.layers.Dense(8, "tanh"), keras.layers.BatchNormalization(), keras.layers.Dense(2)]
    model, optimizer = keras.Sequential([keras.Input((4,)), *layers]), keras.optimizers.SGD(0.1, momentum=0.9)

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    return model, step


def test_keras_training(jit, client):
    x, y = normal(16, 4), normal(16, 2)
    (our_model, step), (their_model, reference) = _training(0), _training(0)
    fast = jit(step)
    assert_same([fast(x, y) for _ in range(4)], [reference(x, y) for _ in range(4)])
    assert_same(our_model.get_weights(), their_model.get_weights())
    assert len(client.modules) == 1


def test_new_weights_give_the_same_module_ahead_of_time(jit):
    def lowered(weights):
        variable = tf.Variable(weights)
        function = tf.function(lambda x: tf.while_loop(lambda x: x[0, 0] < 0, lambda x: [x + 1], [x @ variable]))
        return jit(function).lower(tf.TensorSpec((2, 4)))

    first, second = lowered(normal(4, 4)), lowered(normal(4, 4) * 2)
    assert first.module == second.module
    assert first.compile("aarch64").artifact.target == "aarch64"


def test_arguments_are_not_copied(jit):
    variable, x = tf.Variable(tf.ones(100, tf.bfloat16)), tf.ones(100, tf.bfloat16)
    compiled = jit(tf.function(lambda x: x + variable)).lower(x).compile()
    assert all(map(np.shares_memory, compiled.parameters(x), compiled.parameters(x)))
    first = compiled(x)
    for _ in range(5):
        compiled(first)
    assert first.dtype == tf.bfloat16 and (first.numpy() == 2).all()


def test_inside_another_function(jit, client):
    inner = jit(tf.function(tf.sin))
    assert_same(jit(tf.function(lambda x: inner(x) * 2))(normal(3)), np.sin(normal(3)) * 2)
    assert len(client.modules) == 1


def test_refusals(jit):
    with pytest.raises(UnsupportedModule, match="PyFunc"):
        jit(tf.function(lambda x: tf.numpy_function(np.sin, [x], tf.float32)))(normal(3))
    with pytest.raises(UnsupportedModule, match="compile-time constant"):
        jit(tf.function(lambda x, shape: tf.reshape(x, shape)))(normal(4), tf.constant([2, 2]))
    shape = tf.Variable([2, 2])
    with pytest.raises(UnsupportedModule, match="constant"):
        jit(tf.function(lambda x: tf.reshape(x, shape)))(normal(4))
    with pytest.raises(TypeError, match="only to JAX"):
        jit(tf.function(tf.sin), donate_argnums=0)


def test_a_keras_model_that_builds_on_its_first_call(jit):
    model = keras.Sequential([keras.layers.Conv2D(4, 3), keras.layers.MaxPool2D(), keras.layers.Dropout(0.5)])
    fast, x = jit(tf.function(model)), normal(2, 8, 8, 3)
    assert_same(fast(x), model(x))
    assert (fast(x, training=True).numpy() != fast(x, training=True).numpy()).any()
