"""The GPU's schedule for `prefix-scan`: a cumulative sum, maximum or other reduction along one axis.

A line is the elements along that axis at one index of the others. A group of threads, at most a block, walks each:

    carry = the initial value
    for each stretch of the line, with a vector for each thread:
        scan each vector, then the vectors' totals by shuffles, and then the warps' totals through shared memory
        store combine(carry, element), and add the stretch's total to the carry

Lines that are too few to fill the device, or too long for one running total, are cut into pieces. Three launches then
find each piece's total, scan the totals, and scan each piece from the total before it. No block waits for another.

The reducer only has to be associative: its operands keep their order, and it needs no identity.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from emitters.gpu.context import GpuContext, Phase
from emitters.gpu.device import VECTOR_BYTES, WARP, assign, join, values_of
from emitters.gpu.grid import BLOCK_THREADS, ENOUGH_THREADS
from emitters.gpu.team import Team, clamped, only_below, vector_at
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import ArrayShape, leaves
from emitters.indexing.algebra import ZERO, Index, Indices, delinearize
from emitters.indexing.index_maps import replace_position
from emitters.indexing.sizes import ceil_div, ceil_power_of_two, collapse_axes, doublings
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import BOOL
from emitters.kernel.lanes import Lanes
from emitters.kernel.loops import counted_loop
from emitters.kernel.memory import Memory
from emitters.planning.kernels import Kernel

_Element: TypeAlias = Sequence[Value]
"""One element of each of the scanned arrays."""

_SECTOR_BYTES = 32
_MAX_LANES = 4
_FEWEST_ELEMENTS_IN_PIECE = 64
_FEWEST_STRETCHES_TO_SPLIT = 32
"""A line of fewer stretches takes less time than two more launches would."""
_MOST_STRETCHES = 1024
"""The most stretches that one carry adds up, which bounds the rounding error of a sum."""


def scan_phases(kernel: Kernel) -> list[Phase]:
    is_split = _ScanLayout(kernel.hero).pieces > 1
    return [Phase(emit) for emit in (*((_total_pieces, _scan_totals) if is_split else ()), _scan_pieces)]


class _ScanLayout:
    """The sizes of a scan's lines and pieces, on which all of its phases agree."""

    def __init__(self, scan: Instruction) -> None:
        self.axis, self.dims = scan.attributes["axis"], scan.operands[0].array.dims
        self.elements = [result.element for result in leaves(scan.shape)]
        self.length, self.side_by_side = self.dims[self.axis], math.prod(self.dims[self.axis + 1 :])
        self.lines, size = math.prod(self.dims) // self.length, max(element.size for element in self.elements)
        self.width = math.gcd(self.length, _MAX_LANES, VECTOR_BYTES // size) if self.side_by_side == 1 else 1
        # If enough lines lie side by side in memory, accesses coalesce when each thread takes a whole line.
        self.group = 1 if self.side_by_side * size >= _SECTOR_BYTES else _group(self.lines, self.length // self.width)
        stretch = self.group * self.width
        stretches, to_fill = ceil_div(self.length, stretch), ENOUGH_THREADS // (self.lines * self.group)
        if stretches >= _FEWEST_STRETCHES_TO_SPLIT and to_fill > 2:
            stretches = max(ceil_div(stretches, to_fill), ceil_div(_FEWEST_ELEMENTS_IN_PIECE, stretch))
        self.piece_length = min(self.length, min(stretches, _MOST_STRETCHES) * stretch)
        self.pieces = ceil_div(self.length, self.piece_length)

    def index(self, line: Index, position: Index) -> Indices:
        return replace_position(delinearize(line, collapse_axes(self.dims, [self.axis])), self.axis, position)

    def line_and_piece(self, number: Index, pieces: int) -> Indices:
        """Number the pieces so that neighbouring groups have lines that lie side by side."""
        outer, piece, inner = delinearize(number, (self.lines // self.side_by_side, pieces, self.side_by_side))
        return outer * self.side_by_side + inner, piece

    def totals(self, context: GpuContext) -> tuple[list[Memory], list[Memory]]:
        """Return the arrays that hold the total of each piece but the last, and those that hold their scan."""
        shapes = [ArrayShape(element, (self.lines, self.pieces - 1)) for element in self.elements]
        arrays = context.grid.persistent_arrays(*shapes, *shapes)
        return arrays[: len(shapes)], arrays[len(shapes) :]


def _group(lines: int, vectors: int) -> int:
    """Return how many threads walk each line: a warp, or more if that helps to fill the device."""
    return min(BLOCK_THREADS, ceil_power_of_two(vectors), max(WARP, ceil_power_of_two(ENOUGH_THREADS // lines)))


def _total_pieces(context: GpuContext) -> None:
    layout = _ScanLayout(context.kernel.hero)
    totals, _ = layout.totals(context)
    walker = _Walker(context, layout.group, layout.width)
    with walker.each(layout.lines * (layout.pieces - 1)) as (number, is_own):
        line, piece = layout.line_and_piece(number, layout.pieces - 1)
        fetch = _operands(context, layout, line)
        total = walker.walk(piece * layout.piece_length, layout.piece_length, layout.length, fetch)
        with context.builder.when(is_own & walker.rank.eq(0)):
            for array, value in zip(totals, total):
                array.write(Lanes(context.builder), (line, piece), value)


def _scan_totals(context: GpuContext) -> None:
    layout = _ScanLayout(context.kernel.hero)
    (totals, starts), count = layout.totals(context), layout.pieces - 1
    walker = _Walker(context, _group(layout.lines, count), 1)
    with walker.each(layout.lines) as (line, is_own):

        def fetch(lanes: Lanes, piece: Index) -> _Element:
            return [array.read(lanes, (line, piece)) for array in totals]

        store = _storing(starts, lambda piece: (line, piece), is_own)
        walker.walk(ZERO, count, count, fetch, _initial(context), store)


def _scan_pieces(context: GpuContext) -> None:
    b, layout, scalar = context.builder, _ScanLayout(context.kernel.hero), Lanes(context.builder)
    starts = layout.totals(context)[1] if layout.pieces > 1 else []
    walker = _Walker(context, layout.group, layout.width)
    with walker.each(layout.lines * layout.pieces) as (number, is_own):
        line, piece = layout.line_and_piece(number, layout.pieces)
        seed = _initial(context)
        if starts:
            before = scalar.as_index(b.maximum(scalar.value(piece) - 1, 0), layout.pieces - 2)
            carried = [array.read(scalar, (line, before)) for array in starts]
            seed = _select(scalar.value(piece) > 0, carried, seed)
        outputs = [context.memory[value] for value in context.kernel.outputs]
        store = _storing(outputs, lambda position: layout.index(line, position), is_own)
        first, fetch = piece * layout.piece_length, _operands(context, layout, line)
        walker.walk(first, layout.piece_length, layout.length, fetch, seed, store)


def _initial(context: GpuContext) -> _Element:
    return context.emitter().values(context.kernel.hero.operands[len(context.kernel.outputs) :], ())


def _operands(context: GpuContext, layout: _ScanLayout, line: Index) -> Callable[[Lanes, Index], _Element]:
    arrays = context.kernel.hero.operands[: len(context.kernel.outputs)]
    return lambda lanes, position: context.emitter(lanes).values(arrays, layout.index(line, position))


def _storing(
    arrays: Sequence[Memory], index: Callable[[Index], Indices], is_own: Value
) -> Callable[[Lanes, Index, _Element], None]:
    def store(lanes: Lanes, position: Index, values: _Element) -> None:
        with lanes.builder.when(is_own):
            for array, value in zip(arrays, values):
                array.write(lanes, index(position), value)

    return store


def _select(condition: Value, if_true: _Element, if_false: _Element) -> _Element:
    return [condition.builder.select(condition, x, y) for x, y in zip(if_true, if_false)]


class _Walker:
    """Emits the walk of a group of threads, each of which takes `width` neighbouring elements at a time."""

    def __init__(self, context: GpuContext, group: int, width: int) -> None:
        self._context, self._grid, self._b = context, context.grid, context.builder
        self._group, self._width = min(group, context.grid.max_block_threads), width
        self._always = self._b.constant(BOOL, 1)

    @property
    def rank(self) -> Value:
        """This thread's number within its group."""
        return Lanes(self._b).value(self._grid.thread % self._group)

    @contextmanager
    def each(self, count: int) -> Iterator[tuple[Index, Value]]:
        """Yield the number of this group's walk, and whether it is the group's own.

        Groups past the end must join the shuffles and barriers, so they repeat the last walk.
        """
        team = Team.of_grid(self._grid, count * self._group)
        with team.rounds(ceil_div(count * self._group, team.size)) as round:
            number = round * (team.size // self._group) + team.member // self._group
            yield clamped(self._b, number, count), self._b.as_value(Lanes(self._b).is_below(number, count), BOOL)

    def walk(
        self,
        first: Index,
        count: int,
        end: int,
        fetch: Callable[[Lanes, Index], _Element],
        seed: _Element = (),
        store: Callable[[Lanes, Index, _Element], None] | None = None,
    ) -> _Element:
        """Scan `count` positions from `first`, in a line that stops at `end`, and return the total.

        The total is right only if the stretches fit exactly. There must be a `seed` if anything is stored.
        """
        b, width = self._b, self._width
        carry = [b.variable(value) for value in seed or _initial(self._context)]
        with counted_loop(b, ceil_div(count, self._group * width)) as stretch:
            vector = first // width + stretch * self._group + self._grid.thread % self._group
            fetched = fetch(*vector_at(b, clamped(b, vector, end // width), width))
            own: list[_Element] = [[b.extract(value, lane) for value in fetched] for lane in range(width)]
            for lane in range(1, width):
                own[lane] = self._combine(own[lane - 1], own[lane], self._always)
            has_carry = self._always if seed else Lanes(b).value(stretch) > 0
            before, after = self._across_threads(values_of(carry), has_carry, own[-1])
            assign(carry, after)
            if store:
                with only_below(b, vector, end // width) as inside:
                    results = [self._combine(before, element, self._always) for element in own]
                    store(*vector_at(b, inside, width), [join(lanes) for lanes in zip(*results)])
        return values_of(carry)

    def _across_threads(self, carry: _Element, has_carry: Value, own: _Element) -> tuple[_Element, _Element]:
        """Return the carry combined with the `own` totals of the earlier threads, and with those of the whole group."""
        b, grid, scalar = self._b, self._grid, Lanes(self._b)
        if self._group == 1:
            return carry, self._combine(carry, own, has_carry)
        within = min(self._group, WARP)
        thread, rank = scalar.value(grid.thread), scalar.value(grid.thread % within)
        for distance in doublings(1, within):
            own = self._combine(grid.exchange(own, thread - distance, distance), own, rank >= distance)
        earlier = grid.exchange(own, thread - 1, within // 2)
        if self._group <= WARP:
            before, after = (
                carry,
                self._combine(carry, grid.exchange(own, thread | (within - 1), within // 2), has_carry),
            )
        else:
            warp, warps = grid.thread // WARP, self._group // WARP
            elements = [result.element for result in leaves(self._context.kernel.hero.shape)]
            boxes = [grid.shared_array(element, b.function.block_threads // WARP) for element in elements]
            with b.when(rank.eq(WARP - 1)):
                for box, value in zip(boxes, own):
                    box.write(scalar, (warp,), value)
            grid.barrier()
            before = after = carry
            for other in range(warps):
                total = [box.read(scalar, (warp // warps * warps + other,)) for box in boxes]
                after = self._combine(after, total, self._always if other else has_carry)
                before = _select(scalar.value(warp % warps) > other, after, before)
            grid.barrier()
        return _select(rank > 0, self._combine(before, earlier, has_carry & (rank > 0)), before), after

    def _combine(self, left: _Element, right: _Element, has_left: Value) -> _Element:
        combined = self._context.nested.call(self._context.kernel.hero.calls[0], [*left, *right], has_left)
        return _select(has_left, combined, right)
