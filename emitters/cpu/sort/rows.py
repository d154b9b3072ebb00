"""Reads and writes one row of a sort's operands and results."""

from collections.abc import Sequence
from typing import NamedTuple

from emitters.cpu.context import CpuContext
from emitters.indexing.algebra import ZERO, Index, Indices
from emitters.indexing.index_maps import replace_position
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import I32, I64, Type
from emitters.kernel.lanes import Lanes, index_below
from emitters.kernel.loops import VectorBody, lanes_for, vector_loop


class Span(NamedTuple):
    """The `length` places of a sorted row from `first` on, both of which are known only at run time."""

    first: Value
    length: Value


class Row:
    """The row at `index`. Where a method takes a `span`, None stands for the whole row."""

    def __init__(self, context: CpuContext, index: Indices, element_size: int = 4) -> None:
        self.context, self.index, sort = context, index, context.kernel.hero
        (self._axis,), (self.comparator,), self.operands = sort.attributes["dimensions"], sort.calls, sort.operands
        self.length = sort.operands[0].array.dims[self._axis]
        self.position_type = I32 if self.length < 1 << 31 else I64
        self.width = lanes_for(self.length, context.lanes_of(element_size))

    def read(self, lanes: Lanes, at: Index) -> list[Value]:
        """Return the element of each operand."""
        return self.context.emitter(lanes).values(self.operands, replace_position(self.index, self._axis, at))

    def write(self, lanes: Lanes, at: Index, values: Sequence[Value], span: Span | None) -> None:
        """Store an element of each result, at the place `at` of the `span`."""
        place = at + (index_below(self.length, span.first) if span else ZERO)
        for output, value in zip(self.context.kernel.outputs, values):
            self.context.memory[output].write(lanes, replace_position(self.index, self._axis, place), value)

    def loop(self, body: VectorBody, span: Span | None = None) -> None:
        """Emit `body` over the places of a `span`, which are numbered from zero, a vector at a time."""
        b = self.context.builder
        if span is None:
            vector_loop(b, self.length, self.width, body)
            return
        lanes = Lanes.of(b, self.width)
        with b.loop(0, span.length, self.width) as start:
            is_inside = lanes.value(lanes.index) < b.minimum(span.length - start, self.width).to(I32)
            body(lanes.where(is_inside), index_below(self.length, start) + lanes.index)

    def write_in_order(self, order: Value, span: Span | None = None) -> None:
        """Fill a `span` of the results with the operands' elements at the positions in `order`."""

        def gather(lanes: Lanes, at: Index) -> None:
            source = load_positions(lanes, order, self.position_type, at, self.length)
            self.write(lanes, at, self.read(lanes, source), span)

        self.loop(gather, span)


def load_positions(lanes: Lanes, array: Value, type: Type, at: Index, length: int) -> Index:
    """Load a vector of positions from `array` at `at`, and return it as an index that lies in [0, length)."""
    b = lanes.builder
    loaded = b.load(b.offset(array, lanes.start(at), type), type, lanes.count, lanes.mask)
    return lanes.as_index(loaded, length - 1)
