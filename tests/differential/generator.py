"""Generates a random module from a seed.

A module is a random sequence of operations from the weighted families below. This file adds the control flow and the
barriers around them, and gives the parameters and results random layouts and donations.
"""

import math
import random
from typing import NamedTuple

import numpy as np

from emitters.hlo import builder as b
from emitters.hlo.module import Alias, Computation, Donor, Instruction, Module
from emitters.hlo.shapes import PRED, S32, TupleShape, array_shape
from tests.differential import movement, pointwise, reductions
from tests.differential.scope import Scope, exact_range

_WEIGHTS = {
    pointwise.binary: 14,
    reductions.reduce: 7,
    **dict.fromkeys([pointwise.compare_and_select, pointwise.convert, pointwise.unary, reductions.dot], 4),
    **dict.fromkeys([movement.reshape, movement.slice_, movement.transpose], 4),
    **dict.fromkeys([movement.broadcast, movement.concatenate, movement.gather, movement.pad], 3),
    **dict.fromkeys([movement.dynamic_slice, movement.dynamic_update_slice], 3),
    **dict.fromkeys([pointwise.elementary, pointwise.unportable, movement.reverse, movement.stencil], 2),
    **dict.fromkeys([reductions.convolution, reductions.reduce_window, reductions.scatter, reductions.sort], 2),
    **dict.fromkeys([pointwise.bitcast_convert, pointwise.clamp, pointwise.map_, movement.bitcast], 1),
    **dict.fromkeys([reductions.argmax, reductions.select_and_scatter, reductions.top_k], 1),
}


class Case(NamedTuple):
    """A module and the arguments to call it with."""

    module: Module
    arguments: list


def generate(seed, portable=False):
    """Return the case for `seed`. A `portable` case uses only what XLA:CPU also computes exactly."""
    source = random.Random(seed)
    s = Scope(source, portable, large=source.random() < 0.15)
    _grow(s, source.choice([1, 2, 3, 5, 8, 12, 20]))
    if not s.values:
        pointwise.binary(s)
    used = {operand for x in s.values for operand in x.instruction.operands}
    ends = [x for x in s.values if x.instruction not in used]
    results = s.shuffled([*ends[-6:], *s.subset(s.values, 0.1), *s.approximate])
    entry = Computation(tuple(s.parameters), b.pack(results), "main")
    if portable:
        return Case(Module(entry, tuple(p.shape for p in s.parameters), entry.root.shape), s.arguments)
    return Case(_with_calling_convention(s, entry), s.arguments)


def _with_calling_convention(s, entry):
    """Return a module for `entry` with random layouts, aliases and donors."""

    def laid_out(shape):
        return array_shape(shape.element, shape.dims, s.shuffled(range(shape.rank))) if s.chance(0.15) else shape

    parameters = tuple(laid_out(parameter.shape) for parameter in entry.parameters)
    results = tuple(map(laid_out, entry.root.shape.elements))
    aliases, donors, free = [], [], dict(enumerate(results))
    for number in s.subset(range(len(parameters)), s.random.choice([0, 0.8])):
        matches = [index for index, shape in free.items() if shape == parameters[number]]
        if matches and s.chance(0.7):
            aliases.append(Alias((s.random.choice(matches),), number, ()))
            del free[aliases[-1].result_path[0]]
        else:
            donors.append(Donor(number, ()))
    return Module(entry, parameters, TupleShape(results), tuple(aliases), tuple(donors))


def _grow(s, steps):
    """Add `steps` random operations to the scope."""
    weights = _WEIGHTS | {_barrier: 5} | ({_loop: 5, _conditional: 2, _call: 1} if s.depth < 2 else {})
    for family in s.random.choices(list(weights), list(weights.values()), k=steps):
        with np.errstate(all="ignore"):
            family(s)


def _barrier(s):
    """Pass some values through a barrier. Later operations may use a value both before and after it."""
    operands = [s.pick() for _ in range(s.random.randint(1, 3))]
    for x, result in zip(operands, _through_barrier(s, operands)):
        if s.chance(0.8):
            s.add(result, s.bound(x))


def _through_barrier(s, operands):
    """Return the results of one barrier over `operands`."""
    results = b.unpack(Instruction("opt-barrier", b.tuple_shape(operands), (b.pack(operands),)))
    return [s.note(result, s.bound(x)) for x, result in zip(operands, results)]


def _inner_scope(s, values, bounds):
    """Return the scope of a nested computation that starts with `values` and has a few random operations."""
    inner = s.nested()
    for x, bound in zip(values, bounds):
        inner.add(x, bound)
    _grow(inner, s.random.randint(0, 5))
    return inner


def _successor(s, x):
    """Return a next value for the state `x`: `x` itself, an update of it, or another value of its shape."""
    if s.chance(0.15):
        (x,) = _through_barrier(s, [x])
    if x.rank and s.chance(0.3):
        return movement.updated(s, x)
    if x.element is not PRED and s.chance(0.3):
        other = s.like(x.element, x.dims)
        moved = x.reverse(0) if x.rank and s.chance(0.2) else x
        return s.note(moved + other, s.bound(x) + s.bound(other))
    return x if s.chance(0.2) else s.like(x.element, x.dims)


def _loop(s):
    """Add a loop of a few iterations. Its state may be updated in place, swapped or passed through unchanged."""
    state = [s.pick() for _ in range(s.random.randint(1, 3))]
    state += [s.like(x.element, x.dims) for x in s.subset(state)]
    limit = s.random.choice([100, math.inf])
    bounds = [limit if limit <= exact_range(x.element) and not x.element.is_integer else math.inf for x in state]

    def body(step, trips, *values):
        inner = _inner_scope(s, [step, *values], [9, *bounds])
        results = [inner.within(_successor(inner, x), bound) for x, bound in zip(values, bounds)]
        return [step + 1, trips, *results]

    trips = s.indices((), 3, S32) if s.chance(0.4) else b.constant(S32, s.random.randint(0, 9))
    initial = [b.constant(S32, 0), trips, *map(s.within, state, bounds)]
    for x, bound in zip(b.while_loop(lambda step, trips, *_: step < trips, body, initial)[2:], bounds):
        s.add(x, bound)


def _subcomputation(s, operands, results):
    """Return a computation that takes a tuple shaped like `operands` and returns one shaped like `results`, together
    with the bounds of its results.
    """
    parameter = b.parameter(0, b.tuple_shape(operands))
    values = b.unpack(parameter)
    inner = _inner_scope(s, values, map(s.bound, operands))
    outputs = [
        _successor(inner, values[operands.index(x)]) if x in operands else inner.like(x.element, x.dims)
        for x in results
    ]
    return Computation((parameter,), b.pack(outputs)), [inner.bound(x) for x in outputs]


def _conditional(s):
    results = [s.pick() for _ in range(s.random.randint(1, 2))]
    count = s.random.randint(1, 3)
    selector = s.like(PRED, ()) if count == 2 and s.chance(0.7) else s.indices((), count - 1, S32)
    operands = [[*s.subset(results, 0.8), s.pick()] for _ in range(count)]
    branches, bounds = zip(*(_subcomputation(s, arrays, results) for arrays in operands))
    inputs = (selector.instruction, *map(b.pack, operands))
    for x, *options in zip(
        b.unpack(Instruction("conditional", b.tuple_shape(results), inputs, calls=branches)), *bounds
    ):
        s.add(x, max(options))


def _call(s):
    operands = [s.pick() for _ in range(s.random.randint(1, 3))]
    callee, bounds = _subcomputation(s, operands, operands)
    argument = b.pack(operands)
    if s.chance(0.3):
        argument = Instruction("opt-barrier", argument.shape, (argument,))
    for x, bound in zip(b.unpack(Instruction("call", argument.shape, (argument,), calls=(callee,))), bounds):
        s.add(x, bound)
