"""Turns a functional ATen graph into an HLO module for one set of arguments, and decides its calling convention.

The parameters are the tensor arguments, each in the layout that it has, and then a seed if the graph draws random
numbers. The results are the graph's tensors, and then one flag for each check if there are any.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from emitters.aten import ELEMENTS, draws_random_numbers, evaluate, strided
from emitters.hlo.builder import HloArray, constant, operation, pack, parameter, stack, unsigned_type
from emitters.hlo.module import Alias, Computation, Module
from emitters.hlo.shapes import ArrayShape, TupleShape, array_shape

Number: TypeAlias = int | float | bool
Order: TypeAlias = tuple[int, ...]
"""A tensor's axes, from the one with the largest stride to the one with the smallest."""


class Convention(NamedTuple):
    """The choices about a module's boundary that the graph leaves open."""

    orders: Sequence[Order | None]
    """The order in memory of each result, or None for row-major."""
    written: Sequence[int] = ()
    """The arguments whose new values are the graph's last results. Those that are dense are updated in place."""
    is_standalone: bool = False
    """Whether the module takes and returns tensors alone. It then draws its own seed, and makes no checks."""


class Lowered(NamedTuple):
    module: Module
    numbers: dict[int, Number | None]
    """The graph's results that are not tensors, by position. They follow from the arguments' shapes."""
    checks: list[tuple[str, str]]
    """For each flag, the name of the built-in exception to raise if it is set, and the message."""


def lower(graph: Any, arguments: Sequence[Any], convention: Convention, name: str) -> Lowered:
    """Lower a GraphModule. Of a tensor argument, only the type, the shape and the strides are read."""
    shapes: list[ArrayShape] = []
    parameters: list[HloArray] = []
    numbers_of: dict[int, int] = {}

    def new_parameter(shape: ArrayShape) -> HloArray:
        shapes.append(shape)
        parameters.append(HloArray(parameter(len(parameters), shape._replace(layout=None))))
        return parameters[-1]

    def value_of(position: int, argument: Any) -> Any:
        if not isinstance(argument, torch.Tensor):
            return argument
        element, dims, strides = ELEMENTS[argument.dtype], tuple(argument.shape), argument.stride()
        if (order := dense_order(dims, strides)) is not None:
            numbers_of[position] = len(parameters)
            return new_parameter(array_shape(element, dims, order[::-1]))
        span = 1 + sum((size - 1) * stride for size, stride in zip(dims, strides))
        return strided(new_parameter(ArrayShape(element, (span,))), dims, strides)

    values = [value_of(position, argument) for position, argument in enumerate(arguments)]
    seed = None
    if draws_random_numbers(graph.graph):
        seed = _fresh_seed() if convention.is_standalone else new_parameter(ArrayShape(unsigned_type(64)))
    outputs, checks = evaluate(graph, values, seed)

    tensors = {position: each for position, each in enumerate(outputs) if isinstance(each, HloArray)}
    results = {
        position: array_shape(each.element, each.dims, (order := convention.orders[position]) and order[::-1])
        for position, each in tensors.items()
    }
    aliases = []
    for position, written in enumerate(convention.written, len(outputs) - len(convention.written)):
        if written in numbers_of:
            results[position] = shapes[numbers_of[written]]
            aliases.append(Alias((list(results).index(position),), numbers_of[written], ()))
    checks = [] if convention.is_standalone else checks
    flags = [stack([check.failed for check in checks], 0)] if checks else []
    entry = Computation(tuple(each.instruction for each in parameters), pack([*tensors.values(), *flags]))
    result_shape = TupleShape((*results.values(), *(each.instruction.shape for each in flags)))
    return Lowered(
        Module(entry, tuple(shapes), result_shape, tuple(aliases), name=name),
        {position: each for position, each in enumerate(outputs) if not isinstance(each, HloArray)},
        [(check.error.__name__, check.message) for check in checks],
    )


def memory_order(sizes: Sequence[int], strides: Sequence[int]) -> Order:
    """Return the axes by falling stride. An axis of one element, whose stride means nothing, keeps its place."""
    movable = [axis for axis, size in enumerate(sizes) if size > 1 and strides[axis]]
    by_stride = iter(sorted(movable, key=lambda axis: -strides[axis]))
    return tuple(next(by_stride) if axis in movable else axis for axis in range(len(sizes)))


def dense_order(sizes: Sequence[int], strides: Sequence[int]) -> Order | None:
    """Return a tensor's order if its elements fill a stretch of memory with no gap or repeat, and otherwise None."""
    order, step = memory_order(sizes, strides), 1
    for axis in reversed(order):
        if sizes[axis] > 1 and strides[axis] != step and 0 not in sizes:
            return None
        step *= sizes[axis]
    return order


def _fresh_seed() -> HloArray:
    bits = unsigned_type(64)
    return operation("rng", bits, (), constant(bits, 0), constant(bits, 2**64 - 1), distribution="rng_uniform")
