"""Decides whether a trace holds the gradient of attention, and if so builds the `attention-gradient` for it.

The gradient has a second product of the scores' shape, that of the result's gradient and the values. It is traced
together with the first. Three products then use the trace, and give the gradients of the queries, keys and values.
If the forward pass is in the same trace, it becomes an `attention`, and the gradient computes the weights again.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import TypeVar

from emitters.hlo.builder import HloArray, constant, instructions, unpack
from emitters.hlo.module import Computation, Instruction
from emitters.hlo.opcodes import ELEMENTWISE
from emitters.hlo.reducers import scalar_of
from emitters.hlo.rules.internal import gradient_shapes
from emitters.hlo.shapes import BF16, F16, F32, TupleShape
from emitters.passes.attention.axes import Axes, Destination, Fusion
from emitters.passes.attention.digits import Digit, Mismatch, Order, before_view, is_among, joined, require, size_of
from emitters.passes.attention.expressions import function_of, parts_of
from emitters.passes.attention.softmax import Forward
from emitters.passes.attention.tracing import FARTHEST_PRODUCT, Factor, Trace
from emitters.passes.reductions import reduce_by

_Item = TypeVar("_Item")

_ENOUGH_MATRICES = 16
_MOST_PARTS = 4
_FEWEST_QUERIES_IN_A_PART = 256


def fused_gradient(first: Trace) -> Fusion:
    """Return the operations that compute all that a trace with several products has found, or raise `Mismatch`."""
    require(len(first.products) in (3, 4))
    for second in _other_products(first):
        with suppress(Mismatch):
            return _Gradient(Trace(first.graph, first.source, second)).fusion()
    raise Mismatch


def _other_products(trace: Trace) -> Iterator[tuple[Instruction, Order]]:
    """Yield the dots of the scores' size that the trace's other arrays are computed from, each with its order."""
    found = [(array.instruction, order) for array, order in trace.expressions.arrays.values()]
    for value, order in found:
        if value.array.size != trace.source.array.size or len(found) > FARTHEST_PRODUCT:
            continue
        if value.opcode == "dot" and all(operand.array.size for operand in value.operands):
            yield value, order
        elif value.opcode in ELEMENTWISE:
            found += [(operand, order) for operand in value.operands]
        elif value.opcode in ("reshape", "transpose"):
            with suppress(Mismatch):
                found.append((value.operands[0], before_view(value, order)))


class _Gradient:
    def __init__(self, trace: Trace) -> None:
        self._trace, products = trace, [trace.product(dot) for dot in trace.products]
        self._batch, *factors = trace.factors(trace.source, trace.whole)

        # The values' gradient is the one product that neither needs the second product nor belongs to the forward pass.
        of_scores = [product for product in products if self._needs_second(product.weight)]
        of_weights = [product for product in products if not self._needs_second(product.weight)]
        self._forward = [product for product in of_weights if product.summed == trace.keys]
        self._of_values = _only([product for product in of_weights if product.summed != trace.keys])
        self._queries, self._keys = _sides(factors, self._of_values.summed)
        self._of_queries = _only([product for product in of_scores if product.summed == self._keys.own])
        self._of_keys = _only([product for product in of_scores if product.summed == self._queries.own])
        require(len(of_scores) == 2 and self._of_queries.weight is self._of_keys.weight)
        require(trace.keys in ((), self._keys.own) and all(product.batch == self._batch for product in products))

    def fusion(self) -> Fusion:
        trace, fusion, arrays = self._trace, Fusion([], {}), dict(self._trace.expressions.arrays)
        if self._forward:
            own = [each for each in trace.reductions if not self._needs_second(trace.traced[each].element)]
            forward = Forward(trace, _only(self._forward), own)
            fusion, arrays = forward.fusion, arrays | forward.statistics

        assert trace.second
        batch, *factors = trace.factors(*trace.second)
        slopes, values = _sides(factors, self._queries.own)
        require(batch == self._batch and values.own == self._keys.own)
        destination, parts = Destination(trace, self._of_queries), self._parts()
        axes = Axes(destination.order, (*batch, *parts), self._queries.own, self._keys.own)
        calls, leaves = self._computations(list(arrays))
        operands = instructions(
            [
                *(axes.by_query(self._queries), axes.by_key(self._keys), axes.by_query(slopes), axes.by_key(values)),
                axes.by_key(self._of_queries.other),
                *(axes.by_query(product.other) for product in (self._of_keys, self._of_values)),
                *(axes.by_score(*arrays[leaf]) for leaf in leaves),
            ]
        )
        key_axis = next((axis for axis, digit in enumerate(axes.rows) if digit not in axes.shared), 0)
        attributes = {**axes.attributes, "key_axis": key_axis}
        shape = TupleShape(gradient_shapes([operand.array for operand in operands], key_axis))
        operation = Instruction("attention-gradient", shape, operands, attributes, calls)

        of_queries, *results = unpack(operation)
        replacements = destination.filled_from(of_queries, joined(axes.rows, self._of_queries.other.own))
        by_axis: list[Order] = [(digit,) for digit in axes.shared]
        by_axis.insert(key_axis, axes.keys)
        summed = [axis for axis, digits in enumerate(by_axis) if is_among(digits[0], parts)]
        for product, result in zip((self._of_keys, self._of_values), results):
            order = joined(*(digits for axis, digits in enumerate(by_axis) if axis not in summed), product.other.own)
            total = reduce_by("add", result, constant(F32, 0), summed) if summed else result
            replacements |= Destination(trace, product).filled_from(total, order)
        return Fusion([*fusion.operations, operation], fusion.replacements | replacements)

    def _parts(self) -> Order:
        """Return a digit of the queries to count as batch, if there are too few matrices for the threads.

        Each part gets gradients of the keys and the values of its own, which are added up afterwards.
        """
        stride, size = self._queries.own[0]
        most = min(_ENOUGH_MATRICES // size_of(self._batch), size_of(self._queries.own) // _FEWEST_QUERIES_IN_A_PART)
        count = next((count for count in range(min(most, _MOST_PARTS), 1, -1) if size % count == 0), 1)
        return joined([Digit(stride * size // count, count)])

    def _computations(self, known: list[Instruction]) -> tuple[tuple[Computation, ...], list[Instruction]]:
        """Return the operation's three computations, and the expressions among the `known` that they need."""
        trace, results = self._trace, [self._of_queries.weight, self._of_values.weight]
        parts = parts_of(results, known)
        exponential = _only([part for part in parts_of(results[1:], known) if part.opcode == "exponential"])
        require(exponential.array.element in (F32, BF16, F16))
        leaves = [part for part in parts if part in known]
        total = trace.expressions.make("parameter", F32, number="sum")
        term, derived = constant(F32, 0), {}
        if sums := [part for part in parts if part.opcode == "reduce" and part not in known]:
            reduction = _only(sums)
            require(reduction.attributes["operator"] == "add" and scalar_of(reduction.operands[1]) == 0)
            require(reduction.array.element in (F32, BF16, F16))
            term = HloArray(reduction.operands[0]).convert(F32)
            derived = {reduction: HloArray(total).convert(reduction.array.element).instruction}
        given = [exponential, trace.dot, trace.second_dot]
        calls = (
            function_of(exponential.operands, [trace.dot, *leaves]),
            function_of([term.instruction], [*given, *leaves]),
            function_of(results, [*given, total, *leaves], derived),
        )
        return calls, leaves

    def _needs_second(self, expression: Instruction) -> bool:
        return self._trace.second_dot in parts_of([expression])


def _sides(factors: list[Factor], queries: Order) -> tuple[Factor, Factor]:
    """Return the factor that has the `queries`, and then the other."""
    left, right = factors if factors[0].own == queries else factors[::-1]
    require(queries and left.own == queries and right.own)
    return left, right


def _only(candidates: list[_Item]) -> _Item:
    require(len(candidates) == 1)
    return candidates[0]
