"""The elemental emitter. An instruction is a generator from an index to a value, and fusion is their composition.

To emit one element of an instruction, the emitter maps its index to the indices of its operands, emits those elements
in turn, and combines them. The recursion ends with a load at each array that is in memory, so no array in between is
ever stored. A view such as `transpose` emits nothing and only changes the index. An index may depend on the lane
number, so the same generators emit both scalar and vector code.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from emitters.hlo.module import Instruction
from emitters.hlo.shapes import S32, S64
from emitters.indexing import index_maps
from emitters.indexing.algebra import ZERO, Index, Indices
from emitters.indexing.index_maps import DYNAMIC_VIEWS, VIEWS
from emitters.kernel.accumulator import Accumulator
from emitters.kernel.elements import formats
from emitters.kernel.elements.elementwise import emit_elementwise
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import I32, I64, UNSIGNED
from emitters.kernel.lanes import Lanes, all_of
from emitters.kernel.loops import loop_nest, points
from emitters.kernel.memory import Memory
from emitters.kernel.nested import NestedEmitter

_MOST_UNROLLED_STEPS = 4
"""The most elements of an inlined reduction that are combined in straight-line code. A longer one becomes a loop."""
_LONG_PART = 128


class ElementalEmitter:
    """Emits elements for one set of `lanes`. An instruction in `memory` is loaded, and any other is computed."""

    def __init__(
        self,
        lanes: Lanes,
        memory: Mapping[Instruction, Memory],
        nested: NestedEmitter,
        held: dict[Instruction, Value] | None = None,
    ) -> None:
        self.lanes, self.builder, self.memory, self.nested = lanes, lanes.builder, memory, nested
        self.held = {} if held is None else held
        """The stage's members at the current point. They are read only at that point, so they need no index."""
        self._values: dict[tuple[Instruction, Indices], Value] = {}
        self._tuples: dict[tuple[Instruction, Indices], list[Value]] = {}

    def within(self, lanes: Lanes) -> ElementalEmitter:
        """Return an emitter for the inside of a loop or a condition. The values that it caches do not leak out."""
        return ElementalEmitter(lanes, self.memory, self.nested, self.held)

    def value(self, instruction: Instruction, index: Indices) -> Value:
        """Return the element of `instruction` at `index`, loading or computing it the first time that it is needed."""
        if instruction in self.held:
            return self.held[instruction]
        value = self._values.get((instruction, index))
        if value is None:
            memory = self.memory.get(instruction)
            value = memory.read(self.lanes, index) if memory else self.compute(instruction, index)
            self._values[instruction, index] = value
        return value

    def compute(self, instruction: Instruction, index: Indices) -> Value:
        """Compute an element from its operands, even if the instruction has memory of its own."""
        opcode, operands = instruction.opcode, instruction.operands
        if opcode in VIEWS:
            return self.value(operands[0], VIEWS[opcode](instruction, index))
        if opcode in DYNAMIC_VIEWS:
            return self.value(operands[0], DYNAMIC_VIEWS[opcode](instruction, index, self.clamped))
        if opcode in _GENERATORS:
            return _GENERATORS[opcode](self, instruction, index)
        return emit_elementwise(instruction, self.values(operands, index))

    def values(self, instructions: Sequence[Instruction], index: Indices) -> list[Value]:
        """Return the element of each instruction at `index`. A scalar gives its only element."""
        return [self.value(instruction, index if instruction.array.dims else ()) for instruction in instructions]

    def clamped(self, instruction: Instruction, index: Indices, limit: int) -> Index:
        """Return an integer element as an index, clamped to [0, limit]."""
        b, value = self.builder, self.value(instruction, index)
        if value.op == "constant":
            return ZERO + min(max(value.data, 0), limit)
        if value.type.is_signed:
            value = b.maximum(value, 0)
        bits = max(value.type.bits, 32 if limit < 1 << 31 else 64)
        value = b.minimum(value.to(UNSIGNED[bits]), limit).to(I32 if bits == 32 else I64)
        return self.lanes.as_index(value, limit)

    def _constant(self, instruction: Instruction, index: Indices) -> Value:
        return formats.constant(self.builder, instruction.attributes["literal"], instruction.array.element)

    def _copy(self, instruction: Instruction, index: Indices) -> Value:
        return self.value(instruction.operands[0], index)

    def _iota(self, instruction: Instruction, index: Indices) -> Value:
        position = self.lanes.value(index[instruction.attributes["iota_dimension"]])
        return formats.convert(position, S32 if position.type is I32 else S64, instruction.array.element)

    def _pad(self, instruction: Instruction, index: Indices) -> Value:
        """Emit the operand's element where `index` lands on one, and the padding value elsewhere."""
        operand, filler = instruction.operands
        position, dilation = index_maps.pad_position(instruction, index)
        return self._choose(
            all_of(*map(self.lanes.is_within, position, operand.array.dims, dilation)),
            lambda emitter: emitter.value(operand, index_maps.undilate(position, dilation)),
            lambda emitter: emitter.value(filler, ()),
            instruction,
        )

    def _concatenate(self, instruction: Instruction, index: Indices) -> Value:
        """Find the operand that holds `index` by a binary search on the operands' offsets."""
        (axis,) = instruction.attributes["dimensions"]

        def search(pieces: list[tuple[Instruction, int]], emitter: ElementalEmitter) -> Value:
            half = len(pieces) // 2
            operand, start = pieces[half]
            if half == 0:
                return emitter.value(operand, index_maps.replace_position(index, axis, index[axis] - start))
            return emitter._choose(
                self.lanes.is_below(index[axis], start),
                lambda inner: search(pieces[:half], inner),
                lambda inner: search(pieces[half:], inner),
                instruction,
            )

        return search(index_maps.concatenated_operands(instruction), self)

    def _choose(
        self,
        condition: Value | bool,
        if_true: Callable[[ElementalEmitter], Value],
        if_false: Callable[[ElementalEmitter], Value],
        instruction: Instruction,
    ) -> Value:
        """Emit one of two generators, each of which may read out of bounds where the other is chosen.

        A condition that differs between lanes runs both generators under masks. A uniform condition becomes a branch.
        Where long runs of lanes agree, a generator that no lane chooses is skipped. This saves more than arithmetic,
        because a masked load takes hundreds of cycles if it points at an unmapped page, even with every lane off.
        """
        b, lanes = self.builder, self.lanes
        if isinstance(condition, bool):
            return if_true(self) if condition else if_false(self)
        if condition.lanes > 1 and (b.machine.is_gpu or not _has_long_parts(instruction)):
            chosen = if_true(self.within(lanes.where(condition)))
            return b.select(condition, chosen, if_false(self.within(lanes.where(~condition))))
        result = b.variable(b.constant(formats.register_type(instruction.array.element), 0, lanes.count))
        if condition.lanes > 1:
            for is_chosen, generator in ((condition, if_true), (~condition, if_false)):
                with b.when(b.any(is_chosen)):
                    result.set(b.select(is_chosen, generator(self.within(lanes.where(is_chosen))), result.get()))
            return result.get()
        with b.when(condition):
            result.set(if_true(self.within(lanes)))
        with b.otherwise():
            result.set(if_false(self.within(lanes)))
        return result.get()

    def _tuple_element(self, instruction: Instruction, index: Indices) -> Value:
        """Return one result of a `map` or an inlined reduction, whose results are all emitted together."""
        (source,) = instruction.operands
        if (source, index) not in self._tuples:
            emit = self._map if source.opcode == "map" else self._reduce_in_order
            self._tuples[source, index] = emit(source, index)
        return self._tuples[source, index][int(instruction.attributes["index"])]

    def _map(self, instruction: Instruction, index: Indices) -> list[Value]:
        return self.nested.call(instruction.calls[0], self.values(instruction.operands, index), self.lanes.mask)

    def _reduce_in_order(self, instruction: Instruction, index: Indices) -> list[Value]:
        """Emit a `reduce-window`, or a `reduce` that has no stage of its own, combining its elements in order.

        Each lane computes a result of its own. Elements that fall in the padding are skipped.
        """
        b, lanes = self.builder, self.lanes
        count = len(instruction.calls[0].root.operands)
        operands, initial = instruction.operands[:count], self.values(instruction.operands[count:], ())
        extents = index_maps.window_extents(instruction)
        accumulator = Accumulator(b, self.nested, instruction, lanes.count, math.prod(extents), initial)
        accumulator.results_mask = lanes.mask
        window = instruction.attributes.get("window", ())
        is_padded = any(w.low > 0 or w.high > 0 or w.base_dilation > 1 for w in window)

        def step(within: Indices, emitter: ElementalEmitter) -> None:
            position, dilation = index_maps.window_position(instruction, index, within)
            source = index_maps.undilate(position, dilation)
            inside = not is_padded or all_of(*map(lanes.is_within, position, operands[0].array.dims, dilation))
            if isinstance(inside, bool):
                if inside:
                    accumulator.add(emitter.values(operands, source), lanes.mask)
            elif inside.lanes > 1:
                masked_lanes = lanes.where(inside)
                accumulator.add(self.within(masked_lanes).values(operands, source), masked_lanes.mask)
            else:
                with b.when(inside):
                    accumulator.add(self.within(lanes).values(operands, source), lanes.mask)

        if math.prod(extents) <= _MOST_UNROLLED_STEPS:
            for within in points(extents):
                step(within, self)
        else:
            with loop_nest(b, extents) as within:
                step(within, self.within(lanes))
        return accumulator.per_lane()


def _has_long_parts(instruction: Instruction) -> bool:
    """Return whether a `pad` or a `concatenate` has at least two long runs along some axis."""
    if instruction.opcode == "pad":
        return any(max(low, high) >= _LONG_PART for low, high, _ in instruction.attributes["padding"])
    (axis,) = instruction.attributes["dimensions"]
    return sum(piece.array.dims[axis] >= _LONG_PART for piece in instruction.operands) > 1


_GENERATORS: dict[str, Callable[[ElementalEmitter, Instruction, Indices], Value]] = {
    "constant": ElementalEmitter._constant,
    "copy": ElementalEmitter._copy,
    "iota": ElementalEmitter._iota,
    "materialize": ElementalEmitter._copy,
    "pad": ElementalEmitter._pad,
    "concatenate": ElementalEmitter._concatenate,
    "get-tuple-element": ElementalEmitter._tuple_element,
}
"""The generators of the opcodes that are neither views nor elementwise operations."""
