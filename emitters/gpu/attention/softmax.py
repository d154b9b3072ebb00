"""The steps by which `attention` turns a product into a weight. Each is the module's own, with its own rounding."""

from collections.abc import Sequence
from typing import NamedTuple

from emitters.gpu.context import GpuContext
from emitters.hlo.builder import computation, elementwise
from emitters.hlo.module import Computation
from emitters.hlo.shapes import F32
from emitters.indexing.algebra import Index, Indices
from emitters.kernel.attention import call_with_extras
from emitters.kernel.elements import formats
from emitters.kernel.ir.builder import Value
from emitters.kernel.lanes import Lanes


class Place(NamedTuple):
    """Some neighbouring scores: their row, and the key in each of the `lanes`."""

    lanes: Lanes
    row: Indices
    key: Index


class Softmax:
    """Peaks and totals are given and returned in f32. The other values have the type of the scores."""

    def __init__(self, context: GpuContext) -> None:
        self._context = context
        self._score, self._shift, self._weight = context.kernel.hero.calls
        self._element = self._score.root.operands[0].array.element
        self._subtract = computation(lambda x, y: [x - y], [self._element] * 2)
        self._exponential = computation(lambda x: [elementwise("exponential", x)], [self._element])

    def score(self, place: Place, product: Value) -> Value:
        return self._call(self._score, [product], place)

    def shifted(self, score: Value, peak: Value) -> Value:
        (shift,) = self._context.nested.call(self._shift, [self._narrow(peak)])
        return self._context.nested.call(self._subtract, [score, shift])[0]

    def exponential(self, shifted: Value) -> Value:
        return self._context.nested.call(self._exponential, [shifted])[0]

    def zero(self) -> Value:
        return formats.constant(self._context.builder, 0, self._element)

    def weight(self, place: Place, exponential: Value, peak: Value, total: Value) -> Value:
        """Return the weight, in f32."""
        return self._call(self._weight, [exponential, self._narrow(peak), total], place)

    def widened(self, value: Value) -> Value:
        return formats.convert(value, self._element, F32)

    def store(self, row: Indices, peak: Value, total: Value) -> None:
        context = self._context
        for output, value in zip(context.kernel.outputs[1:], (self._narrow(peak), total)):
            context.memory[output].write(Lanes(context.builder), row, value)

    def _narrow(self, peak: Value) -> Value:
        return formats.convert(peak, F32, self._element)

    def _call(self, callee: Computation, given: Sequence[Value], place: Place) -> Value:
        return call_with_extras(self._context, callee, given, place.lanes, (*place.row, place.key))[0]
