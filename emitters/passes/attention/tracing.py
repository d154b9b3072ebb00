"""Follows the result of a product, the *scores*, to everything that is computed from it.

Each array on the way gets an expression for its elements, and an order. The trace ends at the products that use such
arrays. It fails if anything else needs a whole array of that size, because that array would then have to be stored.
"""

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

from emitters.hlo.builder import HloArray
from emitters.hlo.module import Computation, Instruction
from emitters.hlo.opcodes import ELEMENTWISE
from emitters.hlo.reducers import operator_of
from emitters.hlo.shapes import F32
from emitters.passes.attention.digits import (
    Digit,
    Mismatch,
    Order,
    after_view,
    as_set,
    by_axis,
    joined,
    repeated_along,
    require,
)
from emitters.passes.attention.expressions import Expressions
from emitters.passes.dots import in_arithmetic_type

REARRANGEMENTS = frozenset({"broadcast", "reshape", "transpose"})
FARTHEST_PRODUCT = 64
"""How many instructions are searched for the dot that an array is computed from."""
_LONGEST_TRACE = 200


class Graph:
    """A computation's instructions, with the users of each and its position after its operands."""

    def __init__(self, computation: Computation) -> None:
        self.instructions = computation.instructions()
        self.position = {instruction: number for number, instruction in enumerate(self.instructions)}
        self.users: dict[Instruction, list[Instruction]] = {instruction: [] for instruction in self.instructions}
        for user in self.instructions:
            for operand in dict.fromkeys(user.operands):
                self.users[operand].append(user)


class Traced(NamedTuple):
    """What is known about an array that is computed from the scores."""

    element: Instruction
    order: Order
    is_per_row: bool = False
    """Whether it depends on the scores only through reductions of their rows."""


class Factor(NamedTuple):
    """An operand of a product, in the type that the product is summed in."""

    array: HloArray
    order: Order
    own: Order
    """Its digits that are neither summed nor shared with the other operand."""
    depth: Order
    """Its digits that the scores do not have."""


class Product(NamedTuple):
    """A dot of a traced array, the *weights*, and another."""

    dot: Instruction
    order: Order
    """The order of its result."""
    weight: Instruction
    """The expression for an element of the weights."""
    other: Factor
    batch: Order
    summed: Order


class Trace:
    """The arrays that are computed from the result of the dot `source`, and of a `second` dot with its order."""

    def __init__(self, graph: Graph, source: Instruction, second: tuple[Instruction, Order] | None = None) -> None:
        self.graph, self.source, self.second, self.expressions = graph, source, second, Expressions()
        self.whole = joined([Digit(1, source.array.size)])
        self.dot, self.second_dot = (self.expressions.make("parameter", F32, number=number) for number in range(2))
        """The expression for an element of each product, before it is rounded to the product's type."""
        self.keys: Order = ()
        """The digits that the reductions run along."""
        self.traced: dict[Instruction, Traced] = {}
        self.reductions: list[Instruction] = []
        """The result of each reduction. Its expression is a `reduce` with an `operator`."""
        self.products: list[Instruction] = []
        """The dots that use traced arrays."""
        self.has_other_users = False
        """Whether something outside the trace uses a value that is computed for each row."""
        self._pending: list[int] = []
        self._start(source, self.whole, self.dot)
        if second:
            self._start(*second, self.second_dot)
        self._follow()

    def factors(self, dot: Instruction, order: Order) -> tuple[Order, Factor, Factor]:
        """Return the batch digits and the two operands of a dot whose result has `order`."""
        result = iter(by_axis(order, dot.array.dims))
        batch = [next(result) for _ in dot.attributes["lhs_batch_dims"]]
        factors = []
        for side, array in zip(("lhs", "rhs"), in_arithmetic_type(dot)):
            require(array.element is F32)
            summed = dot.attributes[f"{side}_contracting_dims"]
            axes = dict(zip(dot.attributes[f"{side}_batch_dims"], batch))
            depth = self._depth_axes([array.dims[axis] for axis in summed])
            axes |= zip(summed, depth)
            own = {axis: next(result) for axis in range(array.rank) if axis not in axes}
            factors.append(Factor(array, _in_sequence(axes | own), as_set(*own.values()), joined(*depth)))
        return as_set(*batch), factors[0], factors[1]

    def product(self, dot: Instruction) -> Product:
        """Describe one of the `products`."""
        (is_right,) = [side for side, operand in enumerate(dot.operands) if operand in self.traced]
        side, other_side = ("rhs", "lhs") if is_right else ("lhs", "rhs")
        arrays, numbers = in_arithmetic_type(dot), dot.attributes
        weights, other = arrays[is_right], arrays[1 - is_right]
        require(other.element is F32 and dot.array.size)
        traced = self._converted(weights.instruction)
        axes = by_axis(traced.order, weights.dims)
        batch, summed = ([axes[axis] for axis in numbers[f"{side}_{kind}_dims"]] for kind in ("batch", "contracting"))
        paired = *numbers[f"{side}_batch_dims"], *numbers[f"{side}_contracting_dims"]
        kept = joined(*(digits for axis, digits in enumerate(axes) if axis not in paired))

        other_paired = *numbers[f"{other_side}_batch_dims"], *numbers[f"{other_side}_contracting_dims"]
        placed = dict(zip(other_paired, batch + summed))
        free = [axis for axis in range(other.rank) if axis not in placed]
        own = dict(zip(free, self._depth_axes([other.dims[axis] for axis in free])))
        factor = Factor(other, _in_sequence(placed | own), joined(*own.values()), joined(*own.values()))
        result = joined(*batch, *((factor.own, kept) if is_right else (kept, factor.own)))
        return Product(dot, result, traced.element, factor, as_set(*batch), as_set(*summed))

    def _depth_axes(self, dims: Sequence[int]) -> list[Order]:
        """Return digits for axes that the scores do not have. They lie above all those of the scores."""
        return by_axis(joined([Digit(2 * self.source.array.size, math.prod(dims))]), dims)

    def _start(self, dot: Instruction, order: Order, element: Instruction) -> None:
        if dot.array.element is not F32:
            element = self.expressions.make("convert", dot.array.element, element)
        self._add(dot, Traced(element, order))

    def _converted(self, value: Instruction) -> Traced:
        """Return the trace of `value`, which is a traced array or is converted from one."""
        if value in self.traced:
            return self.traced[value]
        source = self._converted(value.operands[0])
        return source._replace(element=self.expressions.like(value, [source.element]))

    def _add(self, value: Instruction, traced: Traced) -> None:
        self.traced[value] = traced
        for user in self.graph.users[value]:
            if self.graph.position[user] not in self._pending:
                heapq.heappush(self._pending, self.graph.position[user])

    def _follow(self) -> None:
        """Visit the users of the traced arrays, each after all of its operands."""
        while self._pending:
            require(len(self.traced) + len(self._pending) <= _LONGEST_TRACE)
            user = self.graph.instructions[heapq.heappop(self._pending)]
            if user.opcode == "reduce" and all(
                user.operands[0].array.dims[at] == 1 for at in user.attributes["dimensions"]
            ):
                self._reduce_nothing(user)
            elif all(self.traced[operand].is_per_row for operand in user.operands if operand in self.traced):
                try:
                    self._add(user, self._per_row(user))
                except Mismatch:
                    self.has_other_users = True
            elif user.opcode == "dot":
                require(sum(operand in self.traced for operand in user.operands) == 1)
                require(user not in self.traced)
                self.products.append(user)
            elif user.opcode == "reduce":
                self._reduce(user)
            else:
                self._add(user, self._per_score(user))

    def _per_row(self, user: Instruction) -> Traced:
        known = [self.traced[operand] for operand in user.operands if operand in self.traced]
        if user.opcode in REARRANGEMENTS:
            return known[0]._replace(order=after_view(user, known[0].order))
        require(user.opcode in ELEMENTWISE and all(each.order == known[0].order for each in known))
        require(all(operand.array.size == user.array.size for operand in user.operands if operand in self.traced))
        operands = []
        for operand in user.operands:
            element = self.traced[operand].element if operand in self.traced else self.expressions.uniform(operand)
            if element is None:
                raise Mismatch
            operands.append(element)
        return known[0]._replace(element=self.expressions.like(user, operands))

    def _per_score(self, user: Instruction) -> Traced:
        require(user.opcode in REARRANGEMENTS or user.opcode in ELEMENTWISE)
        require(user.array.size == self.source.array.size)
        first = next(each for each in map(self.traced.get, user.operands) if each and not each.is_per_row)
        if user.opcode in REARRANGEMENTS:
            return first._replace(order=after_view(user, first.order))
        operands = []
        for operand in user.operands:
            if each := self.traced.get(operand):
                require(each.order == (repeated_along(first.order, self.keys) if each.is_per_row else first.order))
                operands.append(each.element)
            else:
                spread = HloArray(operand).broadcast_to(user.array.dims)  # A `select` or a `clamp` may take scalars.
                operands.append(self.expressions.element_of(spread.instruction, first.order))
        return first._replace(element=self.expressions.like(user, operands))

    def _reduction(self, reduce: Instruction) -> tuple[str, Instruction, Instruction]:
        """Return a reduction's operator, its array, and the expression for its initial value."""
        operator, (array, *others) = operator_of(reduce.calls[0]), reduce.operands
        initial = self.expressions.uniform(others[0])
        if operator is None or initial is None:
            raise Mismatch
        return operator, array, initial

    def _reduce_nothing(self, reduce: Instruction) -> None:
        """Follow a reduction over axes of one element, which JAX makes as the gradient of a batch of one."""
        operator, array, initial = self._reduction(reduce)
        element = self.expressions.make(operator, array.array.element, self.traced[array].element, initial)
        for result in self.graph.users[reduce]:
            self._add(result, self.traced[array]._replace(element=element))

    def _reduce(self, reduce: Instruction) -> None:
        operator, array, initial = self._reduction(reduce)
        traced, numbers = self.traced[array], reduce.attributes["dimensions"]
        axes = by_axis(traced.order, array.array.dims)
        keys = as_set(*(axes[axis] for axis in numbers))
        require(keys and self.keys in ((), keys))
        self.keys = keys
        element = self.expressions.make("reduce", array.array.element, traced.element, initial, operator=operator)
        order = joined(*(digits for axis, digits in enumerate(axes) if axis not in numbers))
        for result in self.graph.users[reduce]:
            self.reductions.append(result)
            self._add(result, Traced(element, order, is_per_row=True))


def _in_sequence(axes: dict[int, Order]) -> Order:
    return joined(*(axes[axis] for axis in sorted(axes)))
