"""Decides whether a trace is a softmax between two products, and if so builds the `attention` that computes it."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from emitters.hlo.builder import HloArray, constant, elementwise, instructions, unpack, where
from emitters.hlo.module import Computation, Instruction
from emitters.hlo.reducers import scalar_of
from emitters.hlo.shapes import BF16, F16, F32, ArrayShape, TupleShape
from emitters.passes.attention.digits import (
    Mismatch,
    Order,
    after_view,
    is_among,
    joined,
    rearranged,
    refined,
    require,
    size_of,
)
from emitters.passes.attention.expressions import function_of, parts_of
from emitters.passes.attention.tracing import REARRANGEMENTS, Product, Trace

_Statistic: TypeAlias = Callable[[HloArray, HloArray], HloArray]
"""Computes the result of a reduction from the peak and the total of its row, as scalars or as arrays."""


class Fusion(NamedTuple):
    """An `attention`, and what it makes of the instructions that it replaces."""

    operation: Instruction
    replacements: dict[Instruction, Instruction]


def fused_softmax(trace: Trace) -> Fusion:
    """Return the `attention` that computes all that `trace` has found, or raise `Mismatch`."""
    require(len(trace.products) == 1)
    product = trace.product(trace.products[0])
    batch, queries, keys = trace.factors(trace.source, trace.whole)
    if queries.own == trace.keys:
        queries, keys = keys, queries
    require(keys.own == trace.keys == product.summed and product.batch == batch)
    softmax = _Softmax(trace, product.weight)

    result, result_order, converts = _last_view(trace, product)
    digits = refined(result_order, batch, queries.own, product.other.own)
    rows = tuple(digit for digit in digits if not is_among(digit, product.other.own))
    shared = tuple(digit for digit in rows if is_among(digit, batch))
    depth = trace.depth(size_of(keys.order) // size_of(batch + keys.own))

    def operand(array: HloArray, order: Order, leading: Order, *axes: Order) -> HloArray:
        dims = [*(digit.size for digit in leading), *map(size_of, axes)]
        return rearranged(array, order, joined(leading, *axes), dims)

    operands = [
        operand(queries.array, queries.order, rows, depth),
        operand(keys.array, keys.order, shared, keys.own, depth),
        operand(product.other.array, product.other.order, shared, keys.own, product.other.own),
        *(operand(*trace.expressions.arrays[leaf], rows, keys.own) for leaf in softmax.leaves),
    ]
    dims = tuple(digit.size for digit in rows)
    shapes = (
        ArrayShape(F32, (*dims, size_of(product.other.own))),
        ArrayShape(softmax.element, dims),
        ArrayShape(F32, dims),
    )
    attributes = {"batch_dims": tuple(map(rows.index, shared))}
    operation = Instruction("attention", TupleShape(shapes), instructions(operands), attributes, softmax.calls)
    output, peak, total = unpack(operation)

    output = rearranged(output, joined(rows, product.other.own), result_order, result.array.dims)
    for convert in (product.dot, *converts):
        output = output.convert(convert.array.element)
    replacements = {result: output.instruction}
    for reduction in trace.reductions:
        element, order, _ = trace.traced[reduction]
        value = softmax.statistics[element](peak, total)
        replacements[reduction] = rearranged(value, joined(rows), order, reduction.array.dims).instruction
    return Fusion(operation, replacements)


def _last_view(trace: Trace, product: Product) -> tuple[Instruction, Order, list[Instruction]]:
    """Return the view of a product that the module goes on to use, its order, and the conversions on the way to it.

    The kernel stores its result in that order, so the heads need no transpose before the next layer.
    """
    value, order, converts = product.dot, product.order, list[Instruction]()
    best = value, order, converts
    while len(users := trace.graph.users[value]) == 1 and users[0].opcode in (*REARRANGEMENTS, "convert"):
        value = users[0]
        if value.array.size != product.dot.array.size:
            break
        if value.opcode == "convert":
            converts = [*converts, value]
        else:
            try:
                order = after_view(value, order)
            except Mismatch:
                break
        if order[-1:] == product.other.own:
            best = value, order, converts
    return best


class _Softmax:
    """The expressions of a softmax, as the three computations that `attention` calls."""

    def __init__(self, trace: Trace, weight: Instruction) -> None:
        make = trace.expressions.make
        exponentials = [part for part in parts_of([weight]) if _is_shifted_exponential(part)]
        require(len(exponentials) == 1)
        (exponential,) = exponentials
        score, shift = exponential.operands[0].operands
        self.element = score.array.element
        require(self.element in (F32, BF16, F16))
        self._score, self._exponential = score, exponential

        peak, total = make("parameter", self.element, number="peak"), make("parameter", F32, number="total")
        self.statistics: dict[Instruction, _Statistic] = {}
        for reduction in trace.reductions:
            element = trace.traced[reduction].element
            self.statistics[element] = self._statistic(element)
        derived = {
            element: statistic(HloArray(peak), HloArray(total)).instruction
            for element, statistic in self.statistics.items()
        }
        require(not any(part.opcode == "reduce" and part.attributes["operator"] == "add" for part in parts_of([shift])))
        self.leaves = [part for part in parts_of([score, weight]) if part in trace.expressions.arrays]
        self.calls: tuple[Computation, ...] = (
            function_of([score], [trace.dot, *self.leaves]),
            function_of([shift], [peak], derived),
            function_of([weight], [exponential, peak, total, *self.leaves], derived),
        )

    def _statistic(self, reduction: Instruction) -> _Statistic:
        """Return how a reduction follows from the peak and the total, or raise `Mismatch` if it does not."""
        operator, (term, initial), element = (
            reduction.attributes["operator"],
            reduction.operands,
            reduction.array.element,
        )
        start = scalar_of(initial)
        if start is None:
            raise Mismatch
        if operator == "maximum" and term is self._score:
            return lambda peak, _: peak if start == -math.inf else elementwise("maximum", peak, start)
        if operator == "add" and start == 0:
            term = term.operands[0] if term.opcode == "convert" and element is F32 else term
            if term is self._exponential:
                return lambda _, total: total.convert(element)
            require(self._is_log_sum_exp_term(term))
            # Where the peak is not finite, no shift is applied, and the peak decides the sum: 0, infinity or NaN.
            return lambda peak, total: where(
                abs(peak) < math.inf, total.convert(element), elementwise("exponential", peak).convert(element)
            )
        # A safe softmax asks whether every score is -inf, or whether any is not.
        is_masked = self._tests_for_mask(term)
        require((operator, start) in ((("and", 1), ("minimum", 1)) if is_masked else (("or", 0), ("maximum", 0))))
        lowest = constant(self.element, -math.inf)
        return lambda peak, _: peak.eq(lowest) if is_masked else peak.ne(lowest)

    def _tests_for_mask(self, term: Instruction) -> bool:
        """Return True for `score == -inf` and False for its opposite, or raise `Mismatch`."""
        if term.opcode == "not":
            return not self._tests_for_mask(term.operands[0])
        require(term.opcode == "compare" and term.attributes["direction"] in ("EQ", "NE"))
        require(term.operands[0] is self._score and scalar_of(term.operands[1]) == -math.inf)
        return bool(term.attributes["direction"] == "EQ")

    def _is_log_sum_exp_term(self, term: Instruction) -> bool:
        """Return whether `term` is the softmax's exponential, except that a peak which is not finite counts as zero."""
        if not _is_shifted_exponential(term) or term.operands[0].operands[0] is not self._score:
            return False
        shift, own_shift = term.operands[0].operands[1], self._exponential.operands[0].operands[1]
        if shift.opcode != "select" or shift.operands[0].opcode != "is-finite" or not self._is_peak(own_shift):
            return False
        is_finite, finite, otherwise = shift.operands
        return self._is_peak(is_finite.operands[0]) and self._is_peak(finite) and scalar_of(otherwise) == 0

    def _is_peak(self, value: Instruction) -> bool:
        if value.opcode == "maximum":
            return any(
                scalar_of(x) == -math.inf and self._is_peak(y) for x, y in (value.operands, value.operands[::-1])
            )
        is_maximum = value.opcode == "reduce" and value.attributes["operator"] == "maximum"
        return is_maximum and value.operands[0] is self._score and scalar_of(value.operands[1]) == -math.inf


def _is_shifted_exponential(value: Instruction) -> bool:
    """Return whether `value` is the exponential of a difference, of which the second operand needs a reduction."""
    if value.opcode != "exponential" or value.operands[0].opcode != "subtract":
        return False
    return any(part.opcode == "reduce" for part in parts_of(value.operands[0].operands[1:]))
