"""Fetches pieces of a product's operands into shared memory.

An operand has two axes: its *steps* along k, which are summed over, and its *positions* along its side of the result. A
*slab* is a rectangle of it. A slab lies in shared memory as it does in global memory, with rows along whichever axis is
contiguous, so that it can be copied as it is. Whoever reads the slab transposes it if need be.

An operand that is a view of an array, such as a transpose or a convolution's windows, is copied by `cp.async`, which
needs no registers and does not wait. Any other is computed by the elemental emitter.

Past the operand's last step a slab holds zeros, and past its last position it repeats earlier elements, whose results
are never stored. So neither the fetch nor the multiplication needs a branch.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from emitters.gpu.context import GpuContext
from emitters.gpu.device import VECTOR_BYTES
from emitters.gpu.team import Team, clamped, only_below, vector_at
from emitters.gpu.tiles import SharedTile
from emitters.hlo.module import Instruction
from emitters.indexing.algebra import Index, Indices, delinearize, variable_below, variables_for
from emitters.indexing.footprint import Footprint
from emitters.indexing.index_maps import DYNAMIC_VIEWS, VIEWS, ClampedRead
from emitters.indexing.sizes import ceil_div
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import BOOL, I32
from emitters.kernel.lanes import Lanes
from emitters.kernel.memory import Memory

_T = TypeVar("_T")

_COPY_BYTES = (16, 8, 4)
"""The sizes that `cp.async` can copy. Both addresses must be aligned to the size."""
_MOST_HELD_PIECES = 4
"""The most pieces of a computed slab that a thread keeps in registers while it multiplies."""


class Operand:
    """An instruction, seen as a batch of matrices of `steps` by `positions`.

    `index` returns the instruction's index for a batch, a step and a position.
    """

    def __init__(
        self,
        instruction: Instruction,
        memory: Mapping[Instruction, Memory],
        index: Callable[[Indices, Index, Index], Indices],
        batch_dims: Sequence[int],
        steps: int,
        positions: int,
    ) -> None:
        self.instruction, self._memory, self.index = instruction, memory, index
        self.element = instruction.array.element
        batch, probed = variables_for(batch_dims), variables_for((steps, positions))
        loads = Footprint.of([(instruction, index(batch, *probed))], memory).loads
        along_k, along_side = (sum(_is_contiguous_along(at, variable) for at in loads) for variable in probed)
        self.is_along_k = along_k > along_side
        """Whether neighbouring steps, and not neighbouring positions, are neighbours in memory."""
        self.lines, self.line_length = self.fast_last(steps, positions)
        size = self.element.size
        widths = [copied // size for copied in _COPY_BYTES if copied >= size]
        self.copy_width = next((width for width in widths if self._can_copy(batch, width)), 0)
        """How many elements one `cp.async` can copy, or zero if the operand has to pass through registers."""
        self.width = self.copy_width or math.gcd(self.line_length, VECTOR_BYTES // size)
        """How many elements along the contiguous axis a thread fetches at a time."""

    def fast_last(self, of_k: _T, of_side: _T) -> tuple[_T, _T]:
        """Order a pair with the contiguous axis's item last. Applying this twice restores the pair."""
        return (of_side, of_k) if self.is_along_k else (of_k, of_side)

    def _can_copy(self, batch: Indices, width: int) -> bool:
        """Return whether every vector of `width` lies in memory in one piece, which is aligned to its size.

        The last vector of a line may be incomplete.
        """
        line, vector, lane = variables_for((self.lines, ceil_div(self.line_length, width), width))
        index = self.index(batch, *self.fast_last(line, vector * width + lane))
        if not (found := self.locate(index, lambda _, __, limit: variable_below(limit + 1))):
            return False
        first = found[1] - lane
        return width == 1 or (first.stride(lane.as_atom()) == 0 and (first % width).high == 0)

    def locate(self, index: Indices, read_start: ClampedRead) -> tuple[Memory, Index] | None:
        """Return the array and the position of the element at `index`, or None if it has to be computed."""
        view = self.instruction
        while view not in self._memory:
            if view.opcode in VIEWS:
                index = VIEWS[view.opcode](view, index)
            elif view.opcode == "dynamic-slice":
                index = DYNAMIC_VIEWS[view.opcode](view, index, read_start)
            else:
                return None
            view = view.operands[0]
        return self._memory[view], self._memory[view].position(index)


def _is_contiguous_along(position: Index, variable: Index) -> bool:
    """Return whether `position` has a stride of one in `variable`, or in a quotient or a remainder of it."""
    atom = variable.as_atom()
    return any(coefficient == 1 and (term is atom or atom in term.inputs) for term, coefficient in position.terms)


class Corner(NamedTuple):
    """Where a slab starts in its operand. The step may lie past the operand's end."""

    batch: Indices
    step: Index
    position: Index


@dataclass(frozen=True)
class Slab:
    """The shape of an operand's slabs: `depth` steps by `length` positions, both powers of two."""

    operand: Operand
    depth: int
    length: int
    is_swizzled: bool = True
    row_order: Callable[[Index], Index] = lambda row: row
    """Returns which of the slab's rows goes in a row of the tile."""

    @property
    def nbytes(self) -> int:
        return self.depth * self.length * self.operand.element.size

    def tile(self, pointer: Value) -> SharedTile:
        row = self.operand.fast_last(self.depth, self.length)[1]
        return SharedTile(pointer, row * self.operand.element.size, self.is_swizzled)

    def fetch(self, context: GpuContext, team: Team, tile: SharedTile, corner: Corner) -> Callable[[], None]:
        """Start to fill `tile`, and return a function that emits the rest of the work.

        The tile is ready once that function has been called, the copies have been waited for, and a barrier has passed.
        """
        b, operand = team.grid.builder, self.operand
        count = self.depth * self.length // operand.width
        numbers = [team.member + turn * team.size for turn in range(ceil_div(count, team.size))]
        held: list[tuple[Value, Value]] = []
        if operand.copy_width:
            for number in numbers:
                with only_below(b, number, count) as piece:
                    self._copy(context, tile, corner, piece)
        elif count >= team.size and len(numbers) <= _MOST_HELD_PIECES:
            held = [self._compute(context, tile, corner, number) for number in numbers]
        else:
            with team.each(count) as piece:
                b.store(*self._compute(context, tile, corner, piece))

        def finish() -> None:
            for address, value in held:
                b.store(address, value)

        return finish

    def _copy(self, context: GpuContext, tile: SharedTile, corner: Corner, piece: Index) -> None:
        b, operand = context.grid.builder, self.operand
        address, line, vector, is_inside = self._place(tile, corner, piece)
        index = operand.index(corner.batch, *operand.fast_last(line, vector * operand.width))
        found = operand.locate(index, context.emitter().clamped)
        assert found
        size, rest = operand.element.size, operand.line_length % operand.width
        length = b.constant(I32, operand.width * size)
        if rest:
            length = b.select(Lanes(b).value(vector).eq(operand.line_length // operand.width), rest * size, length)
        source = found[0].address(Lanes(b), found[1])
        b.copy_async(address, source, operand.width * size, b.select(is_inside, length, 0))

    def _compute(self, context: GpuContext, tile: SharedTile, corner: Corner, piece: Index) -> tuple[Value, Value]:
        """Return a piece's address in the tile, and its value."""
        b, operand = context.builder, self.operand
        address, line, vector, is_inside = self._place(tile, corner, piece)
        lanes, along = vector_at(b, vector, operand.width)
        index = operand.index(corner.batch, *operand.fast_last(line, along))
        value = b.splat(context.emitter(lanes).value(operand.instruction, index), lanes.count)
        return address, b.select(is_inside, value, 0)

    def _place(self, tile: SharedTile, corner: Corner, piece: Index) -> tuple[Value, Index, Index, Value]:
        """Return a piece's address in the tile, its line and vector in the operand, and whether its steps exist."""
        b, operand, width = tile.pointer.builder, self.operand, self.operand.width
        rows, row_length = operand.fast_last(self.depth, self.length)
        first_line, first = operand.fast_last(corner.step, corner.position)
        row, column = delinearize(piece, (rows, row_length // width))
        line = first_line + self.row_order(row), operand.lines
        vector = first // width + column, ceil_div(operand.line_length, width)
        is_inside = b.as_value(Lanes(b).is_below(*operand.fast_last(line, vector)[0]), BOOL)
        address = tile.address(row, column * (width * operand.element.size))
        return address, clamped(b, *line), clamped(b, *vector), is_inside
