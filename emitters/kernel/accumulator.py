"""The running state of a reduction, and the folding of elements into it.

The state is one vector for each result of the reducer. If the lanes run along a kept axis, each lane ends with a result
of its own (`per_lane`). If they run along a reduced axis, they hold partial results, which `total` combines.
"""

from collections.abc import Sequence

from emitters.hlo.module import Instruction
from emitters.hlo.reducers import operator_of, outcomes_in_order
from emitters.hlo.shapes import F32, PRED
from emitters.kernel.elements import formats
from emitters.kernel.ir import types
from emitters.kernel.ir.builder import Builder, Value
from emitters.kernel.ir.operations import Region
from emitters.kernel.ir.types import BOOL
from emitters.kernel.nested import NestedEmitter, is_inlined

_LONGEST_F32_SUM = 1024
"""The most f32 additions into one f32 accumulator. A longer sum is accumulated in f64, to limit its rounding error."""
_SYMBOLS: dict[str | None, str] = {"add": "+", "and": "&", "or": "|"}


class Accumulator:
    """Folds elements with the reducer of `reduction`. Each lane folds its own elements, `steps` of them.

    With a `seed`, every lane starts from it. With an empty seed, every lane starts from its first element, so the first
    `add` must have every lane on whose result matters. A schedule that cannot give each lane its elements in the order
    of their positions turns off `in_order`.
    """

    results_mask: Value | None = None
    """The lanes whose own results are used. The others may end with any value, so `add` need not apply this mask."""

    def __init__(
        self,
        b: Builder,
        nested: NestedEmitter,
        reduction: Instruction,
        lanes: int,
        steps: int,
        seed: Sequence[Value],
        in_order: bool = True,
    ) -> None:
        self._builder, self._nested, self._reducer = b, nested, reduction.calls[0]
        self._in_order = in_order
        self._region: Region | None = b.region
        """The region that the accumulator was made in, until an `add` has been emitted in another."""
        self._order_by: int | None = reduction.attributes.get("order_by")
        # A seed has no position of its own, so it may compare with the others in any way.
        outcomes = {} if seed or self._order_by is None else outcomes_in_order(self._reducer, self._order_by)
        self._known = {comparison: b.constant(BOOL, outcome) for comparison, outcome in outcomes.items()}
        elements = [result.array.element for result in self._reducer.root.operands]
        self._operator, self._wide_type = operator_of(self._reducer), None
        self._type = formats.register_type(elements[0])
        if steps > _LONGEST_F32_SUM and elements == [F32] and self._operator == "add":
            self._wide_type = types.F64
        elif elements == [PRED] and self._operator in ("and", "or") and lanes > 1 and not b.machine.is_gpu:
            # A mask would be converted to integers and back at every step, to be carried around the loop.
            self._wide_type = types.UNSIGNED[min(max(8 * b.machine.vector_bytes // lanes, 8), 32)]
        self._is_empty = None if seed else b.variable(b.constant(BOOL, 1))
        start = seed or [b.constant(formats.register_type(element), 0) for element in elements]
        self._state = [b.variable(b.splat(value, lanes)) for value in self._widened(start)]

    def add(self, values: Sequence[Value], mask: Value | None = None) -> None:
        """Fold in one element of each reduced array, in the lanes that `mask` leaves on."""
        b, values = self._builder, self._widened(values)
        before, combine = [variable.get() for variable in self._state], self._combine if self._in_order else self.join
        if self._is_empty is None:
            after = combine(before, values, mask)
        elif b.region is self._region:  # This runs exactly once, so it is known to bring the first element.
            after, self._is_empty = list(values), None
        else:
            is_empty = self._is_empty.get()
            combined = combine(before, values, ~is_empty if mask is None else mask & ~is_empty)
            after = [b.select(is_empty, value, other) for value, other in zip(values, combined)]
            self._is_empty.set(0)
            self._region = None
        for variable, old, new in zip(self._state, before, after):
            variable.set(new if mask is None or mask is self.results_mask else b.select(mask, new, old))

    def per_lane(self) -> list[Value]:
        """Return each lane's own result."""
        return self._narrowed(self._partial_results())

    def total(self) -> list[Value]:
        """Return the result of all lanes together, by combining the two halves of the vector until one lane is left."""
        b, values = self._builder, self._partial_results()
        if self._type is BOOL and self._operator in ("and", "or"):
            return [b.any(values[0].to(BOOL)) if self._operator == "or" else ~b.any(~values[0].to(BOOL))]
        while (half := values[0].lanes // 2) > 0:
            low = [b.shuffle(value, range(half)) for value in values]
            high = [b.shuffle(value, range(half, 2 * half)) for value in values]
            values = [b.splat(value, half) for value in self.join(low, high)]
        return self._narrowed(values)

    def join(self, low: Sequence[Value], high: Sequence[Value], mask: Value | None = None) -> list[Value]:
        """Combine two partial results into one."""
        b = self._builder
        if self._order_by is not None:
            # The value numbered `order_by` is a position along the reduced axis. The partial result with the earlier
            # position becomes the reducer's left operand, so that an argmax picks the first of several NaNs.
            ordered = low[self._order_by] < high[self._order_by]
            earlier = [b.select(ordered, x, y) for x, y in zip(low, high)]
            later = [b.select(ordered, y, x) for x, y in zip(low, high)]
            return self._combine(earlier, later, mask)
        return self._combine(low, high, mask)

    def _partial_results(self) -> list[Value]:
        return [variable.get() for variable in self._state]

    def _combine(self, left: Sequence[Value], right: Sequence[Value], mask: Value | None) -> list[Value]:
        if self._wide_type and left[0].type is self._wide_type:
            return [self._builder.arithmetic(_SYMBOLS[self._operator], left[0], right[0])]
        return self._nested.call(self._reducer, [*left, *right], mask, self._known)

    def _widened(self, values: Sequence[Value]) -> Sequence[Value]:
        return [values[0].to(self._wide_type)] if self._wide_type else values

    def _narrowed(self, values: list[Value]) -> list[Value]:
        return [values[0].to(self._type)] if self._wide_type else values


class UnrolledTree(Accumulator):
    """Folds the elements of straight code in pairs, so that few steps wait for each other. The order stays the same."""

    def __init__(self, b: Builder, nested: NestedEmitter, reduction: Instruction, seed: Sequence[Value]) -> None:
        super().__init__(b, nested, reduction, 1, 1, seed)
        self._terms = [seed] if seed else []

    @staticmethod
    def suits(reduction: Instruction) -> bool:
        """Return whether a reduction only picks one of its elements, so that its brackets do not matter."""
        (reducer,), order_by = reduction.calls, reduction.attributes.get("order_by")
        is_search = order_by is not None and bool(outcomes_in_order(reducer, order_by)) and is_inlined(reducer)
        return is_search or operator_of(reducer) in ("maximum", "minimum")

    def add(self, values: Sequence[Value], mask: Value | None = None) -> None:
        """Fold in an element in every lane. A lane that `mask` turns off has no result that is used."""
        self._terms.append(values)

    def per_lane(self) -> list[Value]:
        terms = self._terms
        while len(terms) > 1:
            pairs = [self._combine(left, right, None) for left, right in zip(terms[::2], terms[1::2])]
            terms = [*pairs, *terms[2 * len(pairs) :]]
        return list(terms[0])
