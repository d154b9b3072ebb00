"""Generates a random convolutional network from a seed: a few layers, with the gradients of some of them.

The modules of `generator.py` seldom have convolutions with enough features, or enough in a row, for a layout to be
chosen. Every value here is a small integer, so the sums are exact in any order.
"""

import math
import random

import numpy as np

from emitters.hlo import builder as b
from emitters.hlo.module import Computation, ConvolutionDimensions, Module, WindowDimension
from emitters.hlo.shapes import BF16, F32, F64, ArrayShape
from tests.differential.generator import Case

_FEATURES = (1, 3, 8, 16, 16, 19, 24, 32, 40, 96)
_SIDES = {1: (5, 64, 300), 2: (2, 5, 7, 12, 17), 3: (3, 6)}


def generate_network(seed):
    network = _Network(seed)
    choice, rank = network.random.choice, network.random.choice([1, 2, 2, 2, 3])
    x = network.parameter(choice([1, 2, 6, 9]), choice(_FEATURES), *(choice(_SIDES[rank]) for _ in range(rank)))
    for _ in range(network.random.randint(1, 3)):
        x = network.between(network.layer(x))
    entry = Computation(tuple(network.parameters), b.pack([x, *network.gradients]), "main")
    return Case(Module(entry, tuple(p.shape for p in entry.parameters), entry.root.shape), network.arguments)


def _convolve(x, kernel, window, roles, feature_groups=1, batch_groups=1):
    """Convolve channels-first arrays. `roles` has the axes of x's batch, the kernel's input and the result's batch."""
    spatial = tuple(range(2, x.rank))
    labels = ConvolutionDimensions(*(part for axis in roles for part in (axis, 1 - axis, spatial)))
    leading = x.dims[roles[0]] // batch_groups, kernel.dims[1 - roles[1]]
    dims = *(leading[::-1] if roles[2] else leading), *map(b.windows_along, x.dims[2:], window)
    groups = {"feature_group_count": feature_groups, "batch_group_count": batch_groups}
    return b.operation("convolution", x.element, dims, x, kernel, window=tuple(window), dim_labels=labels, **groups)


def _small_sum(x, *axes):
    """Return a sum's remainder by 3. The sum is taken in f32 at least, since bf16 would round it."""
    return (x.widen().sum(*axes) % 3).convert(x.element)


class _Network:
    def __init__(self, seed):
        self.random, self._numbers = random.Random(seed), np.random.default_rng(seed)
        self._element = self.random.choice([F32, F32, F32, F64, BF16])
        self.parameters, self.arguments, self.gradients = [], [], []

    def parameter(self, *dims):
        """Return a new parameter, which is sometimes stored with its second axis last."""
        order = list(range(len(dims)))
        if len(dims) > 2 and self.random.random() < 0.3:
            order.append(order.pop(1))
        stored = tuple(dims[axis] for axis in order)
        self.parameters.append(b.parameter(len(self.parameters), ArrayShape(self._element, stored)))
        self.arguments.append(self._numbers.integers(-3, 4, stored).astype(self._element.dtype))
        return b.HloArray(self.parameters[-1]).transpose(map(order.index, range(len(dims))))

    def _window(self, size):
        choice = self.random.choice
        taps, dilation = choice([1, 1, 2, 3, 3, 3, 7]), choice([1, 1, 1, 2])
        reach = (taps - 1) * dilation + 1
        low = choice([0, reach // 2, reach // 2])
        return WindowDimension(taps, choice([1, 1, 2]), low, max(choice([0, low]), reach - size - low), dilation)

    def layer(self, x):
        """Return a convolution of `x` with a bias and an activation, and perhaps add its gradients to the results."""
        features, choice = x.dims[1], self.random.choice
        groups = choice([1, 1, features, 2 - features % 2, features // math.gcd(features, 4)])
        outputs = groups * (choice([features // groups] * 3 + [2]) if groups > 2 else choice(_FEATURES))
        window = [self._window(size) for size in x.dims[2:]]
        kernel = self.parameter(outputs, features // groups, *(w.size for w in window))
        y = _convolve(x, kernel, window, (0, 1, 0), feature_groups=groups)
        y += self.parameter(outputs).broadcast(y.dims, [1])
        y = b.elementwise("maximum", y + x if y.dims == x.dims else y, -9) % 4
        if self.random.random() < 0.6:
            self._add_gradients(x, kernel, y, window, groups)
        return y

    def _add_gradients(self, x, kernel, error, window, groups):
        of_filter, of_input = [], []
        for size, count, w in zip(x.dims[2:], error.dims[2:], window):
            reach, covered = (w.size - 1) * w.window_dilation, (count - 1) * w.stride + 1
            of_filter.append(WindowDimension(count, w.window_dilation, w.low, reach + covered - size - w.low, w.stride))
            of_input.append(
                WindowDimension(w.size, 1, reach - w.low, size + w.low - covered, w.window_dilation, w.stride)
            )
        by_group = kernel.reshape((groups, kernel.dims[0] // groups, *kernel.dims[1:])).move_axis(0, 1)
        flipped = by_group.reshape((by_group.dims[0], x.dims[1], *kernel.dims[2:])).reverse(*range(2, x.rank))
        self.gradients.append(_convolve(x, error, of_filter, (1, 0, 1), batch_groups=groups) + kernel)
        self.gradients.append(_convolve(error, flipped, of_input, (0, 0, 0), feature_groups=groups) * x)

    def between(self, x):
        """Return `x` after one of the operations that stand between layers."""
        batch, features, *sides = x.dims
        spatial, halves = range(2, x.rank), 2 - features % 2
        pooled = [WindowDimension(1), WindowDimension(1), *(WindowDimension(3, 2, 1, 1) for _ in sides)]
        ordered = [WindowDimension(1), *(WindowDimension(2, high=1) for _ in range(1 + len(sides)))]
        grouped = x.reshape((batch, halves, features // halves, math.prod(sides)))
        channels_last = x.move_axis(1, -1)
        choices = [
            x,
            x - _small_sum(x, 0, *spatial),
            x - x.reduce("maximum", -np.inf, [1]) + b.iota(x.element, x.dims, 1) % 2,
            b.reduce_window([x], [-np.inf], pooled, lambda p, q: b.elementwise("maximum", p, q))[0],
            b.reduce_window([x], [0], ordered, lambda p, q: b.where(q > 0, q, p))[0],
            (grouped - _small_sum(grouped, 2, 3)).reshape(x.dims),
            x.broadcast((*x.dims, 2), range(x.rank)).reshape((*x.dims[:-1], 2 * sides[-1])),
            grouped.move_axis(1, 2).reshape(x.dims),
            x.reshape((batch, x.instruction.array.size // batch)).reverse(1).reshape(x.dims),
            b.concatenate([x[:, 1::2].reverse(2), x], 1).pad_to((batch, features * 2, *(side + 1 for side in sides))),
            (channels_last - _small_sum(channels_last, x.rank - 1)).move_axis(-1, 1),
        ]
        return self.random.choice(choices)
