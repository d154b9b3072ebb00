"""Random networks, differentiated by JAX.

Reverse mode makes graphs that nobody writes by hand: transposed, dilated and batch-grouped convolutions, interior
padding, scatters, select-and-scatter, and the barriers of `jax.checkpoint`. Every layer here is linear, or picks among
its inputs, so small whole numbers give whole gradients that are exact in any order of summation.
"""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from emitters.hlo import builder as b
from emitters.hlo.module import Computation, Module
from emitters.hlo.readers import read
from emitters.hlo.shapes import TupleShape, without_layout
from tests.differential.generator import Case
from tests.differential.movement import regrouped
from tests.differential.scope import Scope

_LARGEST_ARRAY = 60_000
_LARGEST_VALUE = 2  # The bound on inputs and cotangents. Weights are -1, 0 or 1.


class _Layer(NamedTuple):
    """One step of a network."""

    apply: Callable
    """A function of the input and, if the layer has one, of its weight."""
    gain: int = 1
    """The most terms that the layer sums for one element, forwards or backwards."""
    weight_dims: tuple | None = None


def generate_gradient(seed):
    """Return the case for `seed`: some gradients of a random network, and perhaps its output."""
    s = Scope(random.Random(seed), portable=True, large=False)
    dims = [[s.random.choice([1, 1, 2, 3, 4]), s.random.randint(1, 8) * s.random.randint(1, 6)]]
    dims[0] += [s.random.randint(1, 9) for _ in range(s.random.choice([0, 1, 2, 2, 2, 3]))]
    while math.prod(dims[0]) > _LARGEST_ARRAY:  # No layer would fit.
        dims[0].pop()
    layers = []
    while len(layers) < s.random.choice([1, 2, 4, 8]):
        layer = s.random.choices(list(_FAMILIES), list(_FAMILIES.values()))[0](s, dims[-1])
        operands = [jax.ShapeDtypeStruct(each, np.float32) for each in (dims[-1], layer.weight_dims) if each]
        result = jax.eval_shape(layer.apply, *operands)
        if result.ndim >= 2 and all(0 < each.size <= _LARGEST_ARRAY for each in (*operands, result)):
            layers.append(layer._replace(apply=jax.checkpoint(layer.apply)) if s.chance(0.15) else layer)
            dims.append(list(result.shape))
        if _largest_sum(layers, dims) > 2**53:
            del layers[-1], dims[-1]
            break

    dtype = np.float32 if _largest_sum(layers, dims) <= 2**24 else np.float64
    numbers = s.numpy_random()
    x, cotangent = (numbers.integers(-_LARGEST_VALUE, _LARGEST_VALUE + 1, dims[n]).astype(dtype) for n in (0, -1))
    weights = [numbers.integers(-1, 2, layer.weight_dims).astype(dtype) for layer in layers if layer.weight_dims]
    # The results are numbered from the input's gradient to the network's output. Which are kept decides what fuses.
    wanted = s.subset(range(len(weights) + 2), 0.7) or [0]

    def network(x, *weights):
        unused = iter(weights)
        for layer in layers:
            x = layer.apply(x, next(unused)) if layer.weight_dims else layer.apply(x)
        return x

    def gradients(cotangent, *inputs):
        output, pull_back = jax.vjp(network, *inputs)
        results = [*pull_back(cotangent), output]
        return [results[n] for n in wanted]

    return _case(gradients, [cotangent, x, *weights])


def _largest_sum(layers, dims):
    """Return a bound on every partial sum. A weight's gradient sums over its layer's output instead of its gain."""
    gain = math.prod(layer.gain for layer in layers)
    uses = [math.prod(out) / layer.gain for layer, out in zip(layers, dims[1:]) if layer.weight_dims]
    return _LARGEST_VALUE**2 * gain * max([1, *uses])


def _case(function, arguments):
    """Lower `function` to a module whose root is a tuple, with row-major parameters and results."""
    with jax.enable_x64():
        lowered = jax.jit(function, keep_unused=True).lower(*arguments)
    entry = read(lowered.compiler_ir("hlo").as_serialized_hlo_module_proto()).entry
    root = entry.root if isinstance(entry.root.shape, TupleShape) else b.tuple_of([entry.root])
    shapes = tuple(parameter.shape for parameter in entry.parameters)
    return Case(Module(Computation(entry.parameters, root, "main"), shapes, without_layout(root.shape)), arguments)


# Each family is given its input's dimensions, of which there are at least two, and returns a layer.


def _convolution(s, dims):
    rank = len(dims)
    # An order lists the axes of the batch (or the kernel's outputs), of the features, and then of the space.
    orders = [s.random.choice([list(range(rank)), [0, rank - 1, *range(1, rank - 1)], s.shuffled(range(rank))])] * 3
    if s.chance(0.5):
        orders[1:] = s.shuffled(range(rank)), s.random.choice([orders[0], s.shuffled(range(rank))])
    batch, features, *space = (dims[axis] for axis in orders[0])
    feature_groups = s.divisor(features) if s.chance(0.6) else 1
    batch_groups = s.divisor(batch) if feature_groups == 1 and s.chance(0.2) else 1
    outputs = feature_groups * batch_groups * s.random.choice([1, 2, 3, 5, 8, 15, 16, 20])
    is_pointwise = s.chance(0.3)

    def each_axis(*options):
        return [options[0] if is_pointwise else s.random.choice(options) for _ in space]

    sizes, strides = each_axis(1, 2, 3, 3), each_axis(1, 1, 2, 3)
    padding = list(zip(each_axis(0, 0, 1, 2), each_axis(0, 0, 1, 2)))
    dilations = each_axis(1, 1, 1, 2), each_axis(1, 1, 1, 2)
    kernel = [outputs, features // feature_groups, *sizes]
    labels = lax.ConvDimensionNumbers(*map(tuple, orders))
    groups = {"feature_group_count": feature_groups, "batch_group_count": batch_groups}
    return _with_weight(
        s,
        lambda x, w: lax.conv_general_dilated(x, w, strides, padding, *dilations, labels, **groups),
        max(features, outputs) // feature_groups * math.prod(sizes),
        [size for _, size in sorted(zip(orders[1], kernel))],
    )


def _dot(s, dims):
    axes = s.shuffled(range(len(dims)))
    summed = axes[: s.random.choice([1, 1, 2])]
    batch = s.subset(axes[len(summed) :], 0.3)
    free = [s.size() for _ in range(s.random.choice([1, 1, 2]))]
    # Each dimension of the weight, with the axis of the input that it is paired with.
    paired = s.shuffled([*((dims[axis], axis) for axis in summed + batch), *((size, None) for size in free)])
    partners = [axis for _, axis in paired]
    numbers = [(group, [partners.index(axis) for axis in group]) for group in (summed, batch)]
    gain = max(math.prod(dims[axis] for axis in summed), math.prod(free))
    return _with_weight(s, lambda x, w: lax.dot_general(x, w, numbers), gain, [size for size, _ in paired])


def _with_weight(s, apply, gain, dims):
    """Return a layer whose weight has `dims` when it is used, and may be stored flat or transposed."""
    if s.chance(0.2):
        return _Layer(lambda x, w: apply(x, w.reshape(dims)), gain, tuple(regrouped(s, dims)))
    if s.chance(0.2):
        return _Layer(lambda x, w: apply(x, w.T), gain, tuple(dims[::-1]))
    return _Layer(apply, gain, tuple(dims))


def _scale(s, dims):
    return _Layer(lambda x, w: x * w, 1, tuple(size if s.chance(0.5) else 1 for size in dims))


def _pool(s, dims):
    axes = s.shuffled(range(len(dims)))[:2]
    sizes, strides = ([s.random.randint(1, 3) if axis in axes else 1 for axis in range(len(dims))] for _ in range(2))
    initial, combine = s.random.choice([(-np.inf, lax.max), (0.0, lax.add)])
    padding = s.random.choice(["SAME", "VALID"])
    return _Layer(lambda x: lax.reduce_window(x, initial, combine, sizes, strides, padding), math.prod(sizes))


def _relu(s, dims):
    return _Layer(jax.nn.relu)


def _reshape(s, dims):
    new_dims = regrouped(s, dims)
    return _Layer(lambda x: x.reshape(new_dims))


def _transpose(s, dims):
    order = s.shuffled(range(len(dims)))
    return _Layer(lambda x: x.transpose(order))


def _reverse(s, dims):
    axes = s.subset(range(len(dims)))
    return _Layer(lambda x: lax.rev(x, axes))


def _slice(s, dims):
    starts, steps = [s.random.randint(0, n // 3) for n in dims], [s.random.choice([1, 1, 2]) for _ in dims]
    return _Layer(lambda x: lax.slice(x, starts, dims, steps))


def _pad(s, dims):
    padding = [tuple(s.random.choice(options) for options in ([0, 0, 1, -1], [0, 0, 2], [0, 0, 0, 1])) for _ in dims]
    return _Layer(lambda x: lax.pad(x, jnp.zeros((), x.dtype), padding))


def _repeat(s, dims):
    axis, count = s.random.randrange(len(dims)), s.random.randint(2, 3)
    return _Layer(lambda x: jnp.repeat(x, count, axis), count)


def _gather(s, dims):
    axis = s.random.randrange(len(dims))
    indices = s.numpy_random().integers(0, dims[axis], s.size(), np.int32)
    return _Layer(lambda x: jnp.take(x, indices, axis, mode="clip"), int(np.bincount(indices).max()))


def _concatenate(s, dims):
    axis = s.random.randrange(len(dims))
    return _Layer(lambda x: jnp.concatenate([x, -jnp.roll(x, 1, axis)], axis), 2)


def _sum(s, dims):
    axis = s.random.randrange(len(dims))
    apply = s.random.choice([lambda x: x - x.sum(axis, keepdims=True), lambda x: jnp.cumsum(x, axis)])
    return _Layer(apply, dims[axis] + 1)


def _recurrence(s, dims):
    """Return a scan over the first axis. Its gradient is a loop that reads and writes slices of stacked arrays."""

    def apply(x, w):
        return lax.scan(lambda state, row: (jax.nn.relu(state * w + row), state), jnp.zeros_like(x[0]), x)[1]

    return _Layer(apply, dims[0] ** 2, (dims[-1],))


_FAMILIES = {
    _convolution: 10,
    _dot: 5,
    **dict.fromkeys([_pool, _reshape, _transpose], 2),
    **dict.fromkeys([_concatenate, _gather, _pad, _recurrence, _relu, _repeat, _reverse, _scale, _slice, _sum], 1),
}
