"""The bodies of the loops of `dynamic-update-slice` and `scatter`, which both update their target in place.

This is the part of those kernels that is the same on every target. Each target's `updates.py` puts loops around it.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

from emitters.hlo.module import Instruction
from emitters.indexing import index_maps
from emitters.indexing.algebra import Index, Indices, add_indices, variables_for
from emitters.indexing.footprint import Footprint
from emitters.indexing.sizes import collapse_axes
from emitters.kernel.context import KernelContext
from emitters.kernel.elemental import ElementalEmitter
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import BOOL, SIGNED, UNSIGNED
from emitters.kernel.lanes import Lanes, all_of


class SliceUpdate:
    """The body of a `dynamic-update-slice`, for loops over `dims`, the dimensions of the update."""

    def __init__(self, context: KernelContext) -> None:
        hero = context.kernel.hero
        target, self._update, *starts = hero.operands
        self.dims = self._update.array.dims
        self._context, self._output = context, context.memory[hero]
        self._corner = index_maps.slice_starts(target, self.dims, starts, context.emitter().clamped)

    def probe(self, index: Indices) -> Footprint:
        """Return the footprint of `write` at `index`."""
        footprint = Footprint.of([(self._update, index)], self._context.memory)
        footprint.stores = [self._output.position(add_indices(index, self._corner))]
        return footprint

    def write(self, lanes: Lanes, index: Indices) -> None:
        """Compute the update's element at `index`, and store it at its place in the target."""
        self._output.write(
            lanes, add_indices(index, self._corner), self._context.emitter(lanes).value(self._update, index)
        )


class ScatterBatches(NamedTuple):
    """How a scatter's windows are numbered, and which of them may overlap."""

    dims: list[int]
    """The dimensions of the updates that number the windows."""
    ordered_axes: list[int]
    """The axes of `dims` along which windows may overlap. Along the others they update separate parts of the target."""

    @classmethod
    def of(cls, scatter: Instruction) -> Self:
        numbers, update = scatter.attributes, scatter.operands[-1].array
        dims = [size for axis, size in enumerate(update.dims) if axis not in numbers["update_window_dims"]]
        batching = [axis - (axis > numbers["index_vector_dim"]) for axis in numbers["scatter_indices_batching_dims"]]
        return cls(dims, [axis for axis in range(len(dims)) if axis not in batching])

    @property
    def independent_dims(self) -> list[int]:
        """The dimensions that number the sets of windows which cannot overlap, and so may be applied in parallel."""
        return collapse_axes(self.dims, self.ordered_axes)


def scatter_window_dims(scatter: Instruction) -> list[int]:
    """Return the dimensions of one window of a scatter's updates."""
    return [scatter.operands[-1].array.dims[axis] for axis in scatter.attributes["update_window_dims"]]


class ScatterWindow:
    """The window of a scatter that is numbered `batch`.

    A window that lies even partly outside the target is skipped entirely. Its indices are in bounds only where `fits`
    is true, so the caller must emit `combine` under that condition.
    """

    def __init__(self, context: KernelContext, batch: Indices, emitter: ElementalEmitter | None = None) -> None:
        """Find the window. With an `emitter` that has several lanes, `batch` gives each lane a window of its own."""
        emitter = emitter or context.emitter()
        self._context, self._batch, self._scatter = context, batch, context.kernel.hero
        self.outputs = [context.memory[value] for value in context.kernel.outputs]
        starts, *self.updates = self._scatter.operands[len(self.outputs) :]
        self.dims = scatter_window_dims(self._scatter)
        tests: list[Value] = []
        self._corner: dict[int, Index] = {}  # Where the window starts, along each axis that has a start index.
        numbers = self._scatter.attributes
        reach = self._offsets(variables_for(self.dims))
        for component, axis in enumerate(numbers["scatter_dims_to_operand_dims"]):
            position = index_maps.start_position(starts, batch, numbers["index_vector_dim"], component)
            start, limit = emitter.value(starts, position), self.outputs[0].shape.dims[axis] - 1 - reach[axis].high
            bits = 32 if start.lanes > 1 and start.type.bits <= 32 and limit < 1 << 31 else 64
            start = start.to(SIGNED[bits])
            tests.append(start.to(UNSIGNED[bits]) <= limit)
            self._corner[axis] = emitter.lanes.as_index(start, limit)
        self.fits = context.builder.as_value(all_of(*tests), BOOL)

    def place(self, within: Indices) -> tuple[Indices, Indices]:
        """Return the positions, in the updates and in the outputs, of the window's element at `within`."""
        inside, outside, window_axes = iter(within), iter(self._batch), self._scatter.attributes["update_window_dims"]
        source = tuple(next(inside if axis in window_axes else outside) for axis in range(self.updates[0].array.rank))
        return source, tuple(at + self._corner.get(axis, 0) for axis, at in enumerate(self._offsets(within)))

    def probe(self, within: Indices) -> Footprint:
        """Return the footprint of `combine` at `within`."""
        source, target = self.place(within)
        footprint = Footprint.of([(update, source) for update in self.updates], self._context.memory)
        footprint.stores = [self.outputs[0].position(target)]
        return footprint

    def combine(self, lanes: Lanes, within: Indices) -> None:
        """Load the target's elements, combine them with the updates, and store the results.

        This is not atomic, so no other thread may update the same elements meanwhile.
        """
        context, (source, target) = self._context, self.place(within)
        old = [output.read(lanes, target) for output in self.outputs]
        arguments = [*old, *context.emitter(lanes).values(self.updates, source)]
        for output, result in zip(self.outputs, context.nested.call(self._scatter.calls[0], arguments, lanes.mask)):
            output.write(lanes, target, result)

    def _offsets(self, within: Sequence[Index]) -> list[Index]:
        numbers = self._scatter.attributes
        batching = dict(zip(numbers["input_batching_dims"], numbers["scatter_indices_batching_dims"]))
        dropped, vector_dim = numbers["inserted_window_dims"], numbers["index_vector_dim"]
        return index_maps.window_offsets(within, self._batch, dropped, batching, vector_dim)
