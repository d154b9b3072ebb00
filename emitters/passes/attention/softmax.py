"""Decides whether a trace is a softmax between two products, and if so builds the `attention` that computes it."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from emitters.hlo.builder import HloArray, constant, elementwise, instructions, unpack, where
from emitters.hlo.module import Computation, Instruction
from emitters.hlo.reducers import scalar_of
from emitters.hlo.shapes import BF16, F16, F32, ArrayShape, TupleShape
from emitters.passes.attention.axes import Axes, Destination, Fusion
from emitters.passes.attention.digits import (
    Mismatch,
    joined,
    rearranged,
    require,
    size_of,
)
from emitters.passes.attention.expressions import function_of, parts_of
from emitters.passes.attention.tracing import Product, Trace

_Statistic: TypeAlias = Callable[[HloArray, HloArray], HloArray]
"""Computes the result of a reduction from the peak and the total of its row, as scalars or as arrays."""


def fused_softmax(trace: Trace) -> Fusion:
    """Return the `attention` that computes all that a trace with one product has found, or raise `Mismatch`."""
    return Forward(trace, trace.product(trace.products[0]), trace.reductions).fusion


class Forward:
    """The `attention` that computes a `product` and the results of some `reductions`."""

    def __init__(self, trace: Trace, product: Product, reductions: Sequence[Instruction]) -> None:
        batch, queries, keys = trace.factors(trace.source, trace.whole)
        if queries.own == trace.keys:
            queries, keys = keys, queries
        require(keys.own == trace.keys == product.summed and product.batch == batch)
        softmax = _Softmax(trace, product.weight, [trace.traced[reduction].element for reduction in reductions])
        destination = Destination(trace, product)
        axes = Axes(destination.order, batch, queries.own, keys.own)

        operands = [axes.by_query(queries), axes.by_key(keys), axes.by_key(product.other)]
        operands += [axes.by_score(*trace.expressions.arrays[leaf]) for leaf in softmax.leaves]
        shapes = [ArrayShape(F32, (*axes.dims, size_of(product.other.own)))]
        shapes += [ArrayShape(element, axes.dims) for element in (softmax.element, F32)]
        shape = TupleShape(tuple(shapes))
        operation = Instruction("attention", shape, instructions(operands), axes.attributes, softmax.calls)

        result, peak, total = unpack(operation)
        self.statistics = {key: (make(peak, total), joined(axes.rows)) for key, make in softmax.statistics.items()}
        """The array that holds each reduction's results, and its order, by the reduction's expression."""
        replacements = destination.filled_from(result, joined(axes.rows, product.other.own))
        for reduction in reductions:
            element, order, _ = trace.traced[reduction]
            replacements[reduction] = rearranged(*self.statistics[element], order, reduction.array.dims).instruction
        self.fusion = Fusion([operation], replacements)


class _Softmax:
    """The expressions of a softmax, as the three computations that `attention` calls."""

    def __init__(self, trace: Trace, weight: Instruction, reductions: Sequence[Instruction]) -> None:
        make = trace.expressions.make
        exponentials = [part for part in parts_of([weight]) if _is_shifted_exponential(part)]
        require(len(exponentials) == 1)
        (exponential,) = exponentials
        score, shift = exponential.operands[0].operands
        self.element = score.array.element
        require(self.element in (F32, BF16, F16))
        self._score, self._exponential = score, exponential
        self._only_use = weight if len(trace.products) == 1 and not trace.has_other_users else None
        """The weight, if nothing else needs the results of the reductions."""

        peak, total = make("parameter", self.element, number="peak"), make("parameter", F32, number="total")
        self.statistics = {reduction: self._statistic(reduction) for reduction in reductions}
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
        operator, (term, initial) = reduction.attributes["operator"], reduction.operands
        element, start = reduction.array.element, scalar_of(initial)
        if start is None:
            raise Mismatch
        if operator == "maximum" and term is self._score:
            return lambda peak, _: peak if start == -math.inf else elementwise("maximum", peak, start)
        if operator == "add" and start == 0:
            term = term.operands[0] if term.opcode == "convert" and element is F32 else term
            if term is self._exponential or self._is_masked_term(term):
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

    def _is_masked_term(self, term: Instruction) -> bool:
        """Return whether one mask selects the scores, the terms of the sum and the weights, as `softmax(where=)` does.

        That sum then differs from the total only in a row that is masked entirely, where no weight uses it.
        """
        weight, score = self._only_use, self._score
        while weight and weight.opcode == "convert":
            weight = weight.operands[0]
        if not weight or not all(each.opcode == "select" for each in (score, term, weight)):
            return False
        fills = [scalar_of(each.operands[2]) for each in (score, term, weight)]
        is_plain = term.operands[1] is self._exponential and self._is_peak(self._exponential.operands[0].operands[1])
        return is_plain and score.operands[0] is term.operands[0] is weight.operands[0] and fills == [-math.inf, 0, 0]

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
