"""Generates a random module on many short rows from a seed, such as a program on points or on class scores.

The modules of `generator.py` seldom have enough rows for the tiles, the blocks and the shared folds that such arrays
get. Every value here is a small integer, so the sums are exact in any order.
"""

import math
import random

import numpy as np

from emitters.hlo import builder as b
from emitters.hlo.module import Computation, Instruction, Module
from emitters.hlo.shapes import BF16, F32, F64, PRED, S32, U8, ArrayShape, TupleShape
from tests.differential.generator import Case

_LEADING = [(9,), (31,), (64,), (67,), (120,), (257,), (1031,), (5, 16), (23, 7)]
_LENGTHS = [2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 13, 16, 17, 20, 31, 33, 48, 70]


def generate_short_rows(seed):
    program = _Program(seed)
    x = program.parameter(*program.random.choice(_LEADING), program.random.choice(_LENGTHS))
    for _ in range(program.random.randint(1, 4)):
        x = program.random.choice(program.steps)(x)
    results = [*program.results, *[x] * (not program.results or program.random.random() < 0.5)]
    entry = Computation(tuple(program.parameters), b.pack(results), "main")
    return Case(Module(entry, tuple(p.shape for p in entry.parameters), entry.root.shape), program.arguments)


class _Program:
    def __init__(self, seed):
        self.random, self._numbers = random.Random(seed), np.random.default_rng(seed)
        self._element = self.random.choice([F32, F32, F32, F64, F64, S32, U8, BF16])
        self.parameters, self.arguments, self.results = [], [], []
        self.steps = [self._reduce, self._reduce, self._search, self._test, self._shift, self._transpose, self._columns]

    def parameter(self, *dims):
        self.parameters.append(b.parameter(len(self.parameters), ArrayShape(self._element, dims)))
        self.arguments.append(self._numbers.integers(0, 4, dims).astype(self._element.dtype))
        return b.HloArray(self.parameters[-1])

    def _use(self, x, reduced, axis):
        """Make `reduced` a result, or combine it with each element that it came from."""
        if self.random.random() < 0.5:
            self.results.append(reduced)
            return x
        small = (reduced.convert(S32) & 1).convert(x.element).reshape(x.dims[:axis] + x.dims[axis + 1 :])
        return b.elementwise("maximum", x, small.broadcast(x.dims, [at for at in range(x.rank) if at != axis]))

    def _axis(self, x):
        return self.random.choice([0, x.rank - 1, x.rank - 1, x.rank - 1])

    def _reduce(self, x):
        axis, (opcode, initial) = self._axis(x), self.random.choice([("add", 0), ("add", 1), ("maximum", 0)])
        axes = range(x.rank)[self.random.choice([0, -1]) :]
        terms = (x * self.parameter(*(x.dims[at] for at in axes)).broadcast(x.dims, axes)).widen()
        return self._use(x, terms.reduce(opcode, initial, [axis]), axis)

    def _search(self, x):
        if self.random.random() < 0.2:
            flat = x.move_axis(-1, 0).reshape([1, math.prod(x.dims)])
            self.results.append(self._positions_of_greatest(flat, 1))
        axis = self._axis(x)
        return self._use(x, self._positions_of_greatest(x, axis), axis)

    def _positions_of_greatest(self, x, axis):
        def earliest_greatest(left, left_at, right, right_at):
            keeps = (left > right) | (left.eq(right) & (left_at < right_at))
            return [b.where(keeps, left, right), b.where(keeps, left_at, right_at)]

        dims = tuple(size for at, size in enumerate(x.dims) if at != axis)
        operands = b.instructions([x, b.iota(S32, x.dims, axis), b.constant(x.element, 0), b.constant(S32, 1 << 20)])
        shape = TupleShape((ArrayShape(x.element, dims), ArrayShape(S32, dims)))
        reducer = b.computation(earliest_greatest, [x.element, S32] * 2)
        return b.unpack(Instruction("reduce", shape, operands, {"dimensions": (axis,)}, (reducer,)))[1]

    def _test(self, x):
        axis, (opcode, initial) = self._axis(x), self.random.choice([("and", True), ("or", False)])
        tested = (x > 0 if initial else x > 2).convert(PRED)
        return self._use(x, tested.reduce(opcode, initial, [axis]), axis)

    def _shift(self, x):
        axis = self._axis(x)
        cut, before = self.random.randint(1, x.dims[axis] - 1), (slice(None),) * axis
        head, tail = x[(*before, slice(cut))], x[(*before, slice(cut, None))]
        if self.random.random() < 0.5:
            return b.concatenate([tail, head], axis)
        return head.pad([((x.dims[axis] - cut) * (at == axis), 0, 0) for at in range(x.rank)], b.constant(x.element, 1))

    def _transpose(self, x):
        other = self.parameter(x.dims[-1], *x.dims[:-1])
        self.results.append(x.move_axis(-1, 0) + other)
        return b.elementwise("minimum", x, other.move_axis(0, -1))

    def _columns(self, x):
        self.results += [x[..., self.random.randrange(x.dims[-1])] + 1 for _ in range(3)]
        return x.reverse(x.rank - 1)
