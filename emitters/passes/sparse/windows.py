"""One view of `dynamic-update-slice`, `scatter` and `pad`: each writes some *windows* of a target."""

from dataclasses import dataclass
from typing import Self

from emitters.hlo.builder import HloArray, computation, constant, instructions, operands_of, operation, unpack, where
from emitters.hlo.module import Computation, Instruction
from emitters.hlo.reducers import identity, operator_of
from emitters.hlo.shapes import S32, S64, TupleShape

_SCATTER_NUMBERS = {
    "update_window_dims": "offset_dims",
    "inserted_window_dims": "collapsed_slice_dims",
    "scatter_dims_to_operand_dims": "start_index_map",
    "input_batching_dims": "operand_batching_dims",
    "scatter_indices_batching_dims": "start_indices_batching_dims",
    "index_vector_dim": "index_vector_dim",
}
"""Each attribute of a scatter, with its name in the gather that reads the same windows."""


def update_of(value: Instruction) -> "SliceWindow | ScatterWindows | None":
    """Return the update that makes `value`, if one does."""
    source = value.operands[0] if value.opcode == "get-tuple-element" else value
    if source.opcode == "dynamic-update-slice":
        target, values, *starts = operands_of(source)
        return SliceWindow(target, values, tuple(starts))
    if source.opcode == "pad" and all(min(edges) == edges[2] == 0 for edges in source.attributes["padding"]):
        values, filler = operands_of(source)
        corner = tuple(constant(S64, low) for low, _, _ in source.attributes["padding"])
        return SliceWindow(filler.broadcast_to(source.array.dims), values, corner)
    return ScatterWindows.of(source) if source.opcode == "scatter" and len(source.operands) == 3 else None


@dataclass(frozen=True)
class SliceWindow:
    """The one window of a `dynamic-update-slice`, or of a `pad` at the edges, in which `values` replace `target`."""

    target: HloArray
    values: HloArray
    starts: tuple[HloArray, ...]

    def read(self, array: HloArray) -> HloArray:
        dims = self.values.dims
        return operation("dynamic-slice", array.element, dims, array, *self.starts, dynamic_slice_sizes=dims)

    def write(self, array: HloArray, values: HloArray) -> HloArray:
        return operation("dynamic-update-slice", array.element, array.dims, array, values, *self.starts)

    def apply(self, array: HloArray) -> HloArray:
        """Return `array` with this update made to it."""
        return self.write(array, self.values)

    def apply_where(self, array: HloArray, mask: HloArray) -> HloArray | None:
        """Return `array` with this update made to it wherever `mask` is true."""
        return self.write(array, where(self.read(mask), self.values, self.read(array)))


@dataclass(frozen=True)
class ScatterWindows:
    """The windows of a `scatter`, which may overlap. One that does not fit is skipped, and reads as anything."""

    target: HloArray
    values: HloArray
    starts: HloArray
    scatter: Instruction

    @classmethod
    def of(cls, scatter: Instruction) -> Self:
        target, starts, values = operands_of(scatter)
        return cls(target, values, starts, scatter)

    def read(self, array: HloArray) -> HloArray:
        numbers = self.scatter.attributes
        extents = (self.values.dims[axis] for axis in numbers["update_window_dims"])
        dropped = (*numbers["inserted_window_dims"], *numbers["input_batching_dims"])
        sizes = tuple(1 if axis in dropped else next(extents) for axis in range(array.rank))
        renamed = {name: numbers[own] for own, name in _SCATTER_NUMBERS.items()}
        return operation("gather", array.element, self.values.dims, array, self.starts, slice_sizes=sizes, **renamed)

    def write(self, array: HloArray, values: HloArray) -> HloArray:
        return self._scatter(array, self.starts, values, computation(lambda _, new: [new], [array.element] * 2))

    def apply(self, array: HloArray) -> HloArray:
        return self._scatter(array, self.starts, self.values, self.scatter.calls[0])

    def apply_where(self, array: HloArray, mask: HloArray) -> HloArray | None:
        """Return `array` with this update made to it wherever `mask` is true, or None if there is no way to."""
        (combiner,), numbers, spread = self.scatter.calls, self.scatter.attributes, mask.instruction
        paired = dict(zip(numbers["input_batching_dims"], numbers["scatter_indices_batching_dims"]))
        axes = spread.attributes["dimensions"] if spread.opcode == "broadcast" else range(mask.rank)
        if spread.opcode == "broadcast" and numbers["scatter_dims_to_operand_dims"] and paired.keys() >= set(axes):
            # Each window is wholly on or off, and one that is moved out of bounds is skipped.
            starts = self.starts if self.starts.element is S32 else self.starts.convert(S64)
            is_on = HloArray(spread.operands[0]).broadcast(starts.dims, [paired[axis] for axis in axes])
            return self._scatter(array, where(is_on, starts, -1), self.values, combiner)
        if combiner.root.operands[0] is combiner.parameters[1]:
            return self.write(array, where(self.read(mask), self.values, self.read(array)))
        if (neutral := identity(operator_of(combiner), array.element)) is None:
            return None
        return self._scatter(array, self.starts, where(self.read(mask), self.values, neutral), combiner)

    def _scatter(self, array: HloArray, starts: HloArray, values: HloArray, combiner: Computation) -> HloArray:
        numbers = {name: self.scatter.attributes[name] for name in _SCATTER_NUMBERS}
        shape = TupleShape((array.instruction.shape,))
        return unpack(Instruction("scatter", shape, instructions([array, starts, values]), numbers, (combiner,)))[0]
