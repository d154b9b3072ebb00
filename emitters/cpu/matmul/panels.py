"""Gives the micro-kernel its right operand, a slab at a time, either where it lies or packed into scratch.

The vectors of all the lines are numbered in one sequence, and a panel is any few consecutive ones, so it may span
lines. The last vector of a line may be ragged. Packing fills it with zeros. In place, it is read whole if that stays
inside the array, and is otherwise moved back to overlap the vector before it.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from emitters.cpu.context import CpuContext
from emitters.cpu.matmul.blocking import Blocking
from emitters.cpu.matmul.product import Column, Depth, MatrixProduct
from emitters.cpu.matmul.steps import step_loop
from emitters.cpu.vectorize import part_bounds
from emitters.indexing.algebra import ZERO, Index, delinearize
from emitters.indexing.sizes import ceil_div
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import POINTER
from emitters.kernel.lanes import Lanes, index_below
from emitters.kernel.loops import counted_loop, lanes_for, tile_loop, vector_loop

_PACK_PREFETCH_ROWS = 16
"""Packing prefetches this many rows ahead, because rows can lie pages apart, where the hardware does not prefetch."""

ColumnBody: TypeAlias = Callable[[Lanes, Column, Index], None]
"""Emits the work for some lanes of columns, given those columns and the first lane's place within the block."""


class Block(NamedTuple):
    """The block of the right operand that the generated loops have reached."""

    batch: Index
    number: Index
    """Which block of columns this is."""


class Slab(NamedTuple):
    """The stretch of the depth that the generated loops have reached."""

    number: Index
    segments: tuple[Value, Value]
    """The range [first, end) of the slab's segments."""
    steps: tuple[Value, Value]
    """The range [first, end) of the steps that the slab takes from each segment's run."""


class Panels:
    """The right operand, read where it lies."""

    has_next_slab = False
    """Whether slabs are packed one after another from a plain or a transposed matrix, and so can be prefetched."""

    def __init__(self, context: CpuContext, product: MatrixProduct, blocking: Blocking) -> None:
        self.context, self.product, self.blocking, self.tile = context, product, blocking, blocking.tile
        self.b, self.scalar = context.builder, Lanes(context.builder)
        self.line_vectors = ceil_div(product.width, self.tile.vector_columns)
        self.vectors = product.lines * self.line_vectors
        self.blocks = ceil_div(self.vectors, blocking.vectors)
        self._slab_dims = (
            ceil_div(product.segments, blocking.segments),
            ceil_div(product.run_length, blocking.run_length),
        )
        self.slabs = self._slab_dims[0] * self._slab_dims[1]
        self.addresses = context.scratch.take(8 * blocking.vectors)
        """The address of each of the block's vectors."""
        is_ragged = product.width % self.tile.vector_columns > 0
        self.overlaps = is_ragged and not (blocking.is_packed or product.is_prepacked or product.right.can_overhang)
        """Whether the last vector of each line is moved back."""

    @property
    def stride(self) -> int:
        """The distance between the steps of a run, in elements."""
        return self.product.right.step_strides[0] or 0

    def slab(self, number: Index) -> Slab:
        segment_part, run_part = map(self.scalar.value, delinearize(number, self._slab_dims))
        segments = part_bounds(segment_part, self.blocking.segments, self.product.segments)
        return Slab(number, segments, part_bounds(run_part, self.blocking.run_length, self.product.run_length))

    def depth(self, slab: Slab, segment: Value) -> Depth:
        """Return where the slab starts in the run of `segment`."""
        return Depth(index_below(self.product.segments, segment), index_below(self.product.run_length, slab.steps[0]))

    def run_offset(self, slab: Slab, segment: Value) -> Value:
        """Return the distance in elements from a vector's address to the slab's start in `segment`."""
        first, start = (
            self.product.locate_right(ZERO, depth, Column(ZERO, ZERO))[1]
            for depth in (Depth(), self.depth(slab, segment))
        )
        return self.scalar.value(start - first)

    def write_addresses(self, block: Block) -> None:
        """Fill `addresses`. Vectors past the end of the matrix repeat its last one, so the tile needs no mask."""
        b, count = self.b, self.blocking.vectors
        with counted_loop(b, count) as vector:
            first = self.scalar.value(block.number * count)
            within = self.scalar.value(vector)
            if self.vectors % count:
                within = b.minimum(within, self.vectors - 1 - first)
            b.store(b.offset(self.addresses, self.scalar.value(vector), POINTER), self._address(block, first, within))

    def _address(self, block: Block, first: Value, within: Value) -> Value:
        product, lanes = self.product, self.tile.vector_columns
        line, vector = delinearize(index_below(self.vectors, first + within), (product.lines, self.line_vectors))
        position = vector * lanes
        if self.overlaps:
            position = index_below(product.width, self.b.minimum(self.scalar.value(position), product.width - lanes))
        memory, at = product.locate_right(block.batch, Depth(), Column(line, position))
        return memory.address(self.scalar, at)

    def column_loop(self, block: Block, body: ColumnBody) -> None:
        """Emit `body` for the block's columns, a vector at a time."""
        b, product, width = self.b, self.product, self.product.width
        lanes = self.tile.lanes
        if self.tile.is_inner:  # Each of the tile's vectors is one column, so the lanes here take several.
            lanes = lanes_for(width, self.product.lanes)
        line_steps = ceil_div(width, lanes)
        block_steps = ceil_div(self.blocking.columns, lanes)
        first, end = part_bounds(self.scalar.value(block.number), block_steps, product.lines * line_steps)

        def loop_along(line: Index, steps: tuple[Value, Value] | None) -> None:
            def vector(inside: Lanes, position: Index) -> None:
                place = line * (line_steps * lanes) + position - inside.index - block.number * self.blocking.columns
                if self.overlaps:
                    overhang = b.maximum(inside.start(position) + (lanes - width), 0)
                    place += index_below(lanes, overhang)
                body(inside, Column(line, position), place)

            vector_loop(b, width, lanes, vector, steps)

        if product.lines == 1:
            loop_along(ZERO, (first, end) if self.blocks > 1 else None)
            return
        with counted_loop(b, product.lines, first / line_steps, (end + (line_steps - 1)) / line_steps) as line:
            start = self.scalar.value(line * line_steps)
            loop_along(line, (b.maximum(first - start, 0), b.minimum(end - start, line_steps)))

    def pack(self, block: Block, slab: Slab) -> None:
        """Make the slab ready for the micro-kernel."""


class PackedPanels(Panels):
    """The right operand, computed into scratch. A slab there is laid out as [panel][step of k][column of the panel].

    For a tile whose lanes run along k it is [column][step of k].
    """

    def __init__(self, context: CpuContext, product: MatrixProduct, blocking: Blocking) -> None:
        super().__init__(context, product, blocking)
        tile, right = self.tile, product.right
        strides = [*right.step_strides, *right.lane_strides]
        is_matrix = right.is_stored and product.lines == 1 and all(strides) and 1 in strides
        self.has_next_slab = is_matrix and product.batches * self.blocks * self.slabs > 1
        run_vectors = ceil_div(blocking.run_length, tile.lanes) if tile.is_inner else blocking.run_length * tile.vectors
        self._run_size = run_vectors * tile.lanes
        self._panel_size = blocking.segments * self._run_size * (tile.vectors if tile.is_inner else 1)
        self._slab_size = blocking.panels * self._panel_size
        self._packed = context.scratch.take(
            self._slab_size * (self.slabs if blocking.keeps_block else 1) * tile.type.size
        )

    @property
    def stride(self) -> int:
        return self.tile.columns

    def run_offset(self, slab: Slab, segment: Value) -> Value:
        slab_start = self.scalar.value(slab.number * (self._slab_size * self.blocking.keeps_block))
        return slab_start + (segment - slab.segments[0]) * self._run_size

    def _address(self, block: Block, first: Value, within: Value) -> Value:
        return self._packed_address(index_below(self.blocking.vectors, within) * self.tile.vector_columns)

    def _packed_address(self, place: Index) -> Value:
        """Return the address of the first step of the column that has `place` in its block."""
        if self.tile.is_inner:
            place *= self._panel_size // self.tile.vectors
        elif self.blocking.panels > 1:
            place = place // self.tile.columns * self._panel_size + place % self.tile.columns
        return self.b.offset(self._packed, self.scalar.value(place), self.tile.type)

    def pack(self, block: Block, slab: Slab) -> None:
        with self.b.loop(*slab.segments) as segment:
            (self._pack_columns if self.tile.is_inner else self._pack_rows)(block, slab, segment)

    def _store(self, lanes: Lanes, block: Block, depth: Depth, column: Column, address: Value) -> None:
        """Compute a vector of the operand, and store it at `address`.

        The sums of lanes that are off are discarded. Those lanes are zeroed because they could otherwise hold subnormal
        numbers, which are slow to multiply.
        """
        b, index = self.b, self.product.right_index(block.batch, depth, column)
        vector = b.splat(self.context.emitter(lanes).value(self.product.rhs, index), lanes.count)
        b.store(address, vector if lanes.mask is None else b.select(lanes.mask, vector, 0))

    def _pack_rows(self, block: Block, slab: Slab, segment: Value) -> None:
        b, product, tile, (first_step, end_step) = self.b, self.product, self.tile, slab.steps
        start, at = self.run_offset(slab, segment) - first_step * tile.columns, index_below(product.segments, segment)

        def store(lanes: Lanes, step: Index, column: Column, place: Index) -> None:
            if product.right.is_stored and product.right.lane_strides == [1]:
                first_lane = Column(column.line, column.position - lanes.index)
                memory, position = product.locate_right(block.batch, Depth(at, step), first_lane)
                ahead = position + _PACK_PREFETCH_ROWS * (product.right.step_strides[0] or 0)
                b.prefetch(memory.address(lanes, ahead), locality=2)
            address = b.offset(self._packed_address(place), start + lanes.value(step * tile.columns), tile.type)
            self._store(lanes, block, Depth(at, step), column, address)

        def store_transposed(lanes: Lanes, column: Column, place: Index) -> None:
            """Pack a vector of columns a square at a time, so that loads run along k and are transposed."""
            with b.loop(first_step, end_step, tile.lanes) as first:
                count, corner = b.minimum(end_step - first, tile.lanes), index_below(product.run_length, first)
                tile_loop(lanes, count, lambda inside, step: store(inside, corner + step, column, place))

        def store_column(lanes: Lanes, column: Column, place: Index) -> None:
            step_loop(product.run_length, slab.steps, product.periods, lambda step: store(lanes, step, column, place))

        if self._is_transposed() and not product.is_prepacked:
            self.column_loop(block, store_transposed)
        elif product.lines > 1 or product.is_prepacked:
            self.column_loop(block, store_column)
        else:
            with counted_loop(b, product.run_length, first_step, end_step) as step:
                self.column_loop(block, lambda lanes, column, place: store(lanes, step, column, place))

    def _pack_columns(self, block: Block, slab: Slab, segment: Value) -> None:
        b, product, tile, (first_step, end_step) = self.b, self.product, self.tile, slab.steps
        start, at = self.run_offset(slab, segment) - first_step, index_below(product.segments, segment)
        steps = (
            (first_step / tile.lanes, (end_step + (tile.lanes - 1)) / tile.lanes) if self._slab_dims[1] > 1 else None
        )
        columns = part_bounds(self.scalar.value(block.number), self.blocking.columns, product.n)
        with counted_loop(b, product.n, *columns) as number:
            column = Column(*delinearize(number, (product.lines, product.width)))
            run = b.offset(self._packed_address(number - block.number * self.blocking.columns), start, tile.type)

            def store(lanes: Lanes, step: Index) -> None:
                self._store(lanes, block, Depth(at, step), column, b.offset(run, lanes.start(step), tile.type))

            vector_loop(b, product.run_length, tile.lanes, store, steps)

    def _is_transposed(self) -> bool:
        """Return whether the operand reads an array that is contiguous along k and not along the columns."""
        right = self.product.right
        return any(step == 1 and lane not in (0, 1) for step, lane in zip(right.step_strides, right.lane_strides))

    def next_slab(self, block: Block, slab: Slab, panel: Value, piece: Value) -> tuple[Value, int]:
        """Return where a panel of the slab after this one lies in memory.

        The panel is made of as many pieces as it has steps, each as long as a tile is wide. The result is the address
        of one `piece`, and the distance in bytes to the next.
        """
        product, tile = self.product, self.tile
        (step_stride,), (lane_stride,) = product.right.step_strides, product.right.lane_strides
        assert step_stride and lane_stride
        ahead = (block.batch * self.blocks + block.number) * self.slabs + slab.number + 1
        batch, number, slab_number = delinearize(ahead, (product.batches, self.blocks, self.slabs))
        following = self.slab(slab_number)
        depth = self.depth(following, following.segments[0])
        memory, corner = product.locate_right(batch, depth, Column(ZERO, number * self.blocking.columns))
        distance = piece * step_stride
        if lane_stride != 1:  # A transposed panel's pieces lie along k, and neighbouring ones in neighbouring columns.
            distance = piece % tile.columns * lane_stride + piece / tile.columns * tile.columns
        start = self.b.offset(
            memory.address(self.scalar, corner), distance + panel * (tile.columns * lane_stride), tile.type
        )
        return start, (step_stride if lane_stride == 1 else lane_stride) * tile.type.size
