"""Chooses the dimensions of a fused operation, and views a trace's arrays in them."""

from typing import NamedTuple

from emitters.hlo.builder import HloArray
from emitters.hlo.module import Instruction
from emitters.passes.attention.digits import (
    Mismatch,
    Order,
    after_view,
    is_among,
    joined,
    rearranged,
    refined,
    size_of,
)
from emitters.passes.attention.tracing import REARRANGEMENTS, Factor, Product, Trace


class Fusion(NamedTuple):
    """Fused operations, and what they make of the instructions that they replace."""

    operations: list[Instruction]
    replacements: dict[Instruction, Instruction]


class Destination:
    """The view of a product that the module goes on to use.

    A kernel stores its result in that order, so the heads need no transpose before the next layer.
    """

    def __init__(self, trace: Trace, product: Product) -> None:
        self._product = product
        value, order, steps = product.dot, product.order, [product.dot]
        self.value, self.order, self._steps = value, order, steps
        while len(users := trace.graph.users[value]) == 1 and users[0].opcode in (*REARRANGEMENTS, "convert"):
            value, steps = users[0], [*steps, users[0]]
            try:
                order = order if value.opcode == "convert" else after_view(value, order)
            except Mismatch:
                return
            if value.array.size != product.dot.array.size:
                return
            if order[-1:] == product.other.own:
                self.value, self.order, self._steps = value, order, steps

    def filled_from(self, result: HloArray, order: Order) -> dict[Instruction, Instruction]:
        """Return the replacements of the product and of the view, given the product's elements in some `order`."""
        view, dot = rearranged(result, order, self.order, self.value.array.dims), self._product.dot
        for step in self._steps:
            view = view.convert(step.array.element)
        # Another fused operation may read the product through views of its own.
        product = rearranged(result, order, self._product.order, dot.array.dims).convert(dot.array.element)
        return {dot: product.instruction, self.value: view.instruction}


class Axes:
    """An operation's leading dimensions, one for each digit of `rows`. Those of `shared` are its batch dimensions."""

    def __init__(self, order: Order, batch: Order, queries: Order, keys: Order) -> None:
        """Take the rows in the sequence that they have in `order`."""
        self.rows = tuple(digit for digit in refined(order, batch, queries) if is_among(digit, batch + queries))
        self.shared = tuple(digit for digit in self.rows if is_among(digit, batch))
        self.keys, self.dims = keys, tuple(digit.size for digit in self.rows)
        self.attributes = {"batch_dims": tuple(map(self.rows.index, self.shared))}

    def by_query(self, factor: Factor) -> HloArray:
        return _viewed(factor.array, factor.order, self.rows, factor.depth)

    def by_key(self, factor: Factor) -> HloArray:
        return _viewed(factor.array, factor.order, self.shared, self.keys, factor.depth)

    def by_score(self, array: HloArray, order: Order) -> HloArray:
        return _viewed(array, order, self.rows, self.keys)


def _viewed(array: HloArray, order: Order, leading: Order, *axes: Order) -> HloArray:
    return rearranged(array, order, joined(leading, *axes), [*(digit.size for digit in leading), *map(size_of, axes)])
