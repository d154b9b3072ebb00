"""Chooses what a product's register tiles prefetch while they multiply.

The part of the right operand that comes next is often in DRAM. Each register tile prefetches a share of it, which
spreads the requests out so that memory keeps up.
"""

from typing import NamedTuple

from emitters.cpu.matmul.microkernel import Prefetches
from emitters.cpu.matmul.panels import Block, PackedPanels, Panels, Slab
from emitters.cpu.matmul.product import Depth
from emitters.indexing.algebra import ZERO, delinearize
from emitters.indexing.sizes import CACHE_LINE, ceil_div
from emitters.kernel.ir.builder import Operand, Value
from emitters.kernel.lanes import index_below

_MIN_PREFETCHED_BYTES = 1 << 16
"""A smaller operand is likely to be in cache already, so it is not prefetched."""
_MIN_STEPPED_BYTES = 1 << 20
"""The same for a left operand that is strided along k, which takes a prefetch at every step."""
_CONFLICTING_STRIDE = 4096
"""Rows that are a multiple of this many bytes apart share a set of the cache, which has no room for the next tile's."""
_FEWEST_SHARES = 4
"""A register tile prefetches at most one in this many rows of the next slab, or it would do little else."""
_MOST_STREAM_BYTES = 16
"""If a step has to prefetch more, each vector gets a stream. Memory delivers several faster than a single one."""
_MOST_STREAMING_TILES = 32
"""With more register tiles than this, the left operand is more worth prefetching than prepacked weights are."""


class Stream(NamedTuple):
    """A micro-kernel's arguments for prefetching."""

    start: Value
    stride: Operand
    period: Operand


class Prefetcher:
    """`kind` is what the product's micro-kernel prefetches."""

    def __init__(self, panels: Panels) -> None:
        self._panels, self._b, self._product, self._blocking = panels, panels.b, panels.product, panels.blocking
        weights = self._product.weights
        self._row_tiles = panels.blocking.band_tiles
        self._vector_bytes = 0
        """The size of one vector of columns over the whole depth, if prepacked weights are to be prefetched."""
        if weights and weights.is_prepacked and weights.source.array.nbytes >= _MIN_PREFETCHED_BYTES:
            self._vector_bytes = weights.vector_bytes
        self.kind = self._choose()

    def _choose(self) -> Prefetches:
        product, blocking, size = self._product, self._blocking, self._product.type.size
        (left, first), (_, second) = (product.locate_left(ZERO, ZERO + row, Depth()) for row in (0, 1))
        row_stride = (second - first).constant * size
        rows_conflict = row_stride > 0 and row_stride % _CONFLICTING_STRIDE == 0
        if self._vector_bytes and (self._row_tiles <= _MOST_STREAMING_TILES or rows_conflict):
            # A single tile waits on memory all the time, and the hardware then prefetches better.
            if self._row_tiles == 1 and not blocking.is_packed:
                return "nothing"
            return blocking.tile.vectors if self._share(1) > _MOST_STREAM_BYTES else 1
        if blocking.tile.is_inner or self._row_tiles <= 2 or blocking.run_length < 2 * product.lanes:
            return "nothing"
        is_large = left.shape.nbytes >= _MIN_STEPPED_BYTES
        if is_large and product.left_stride == product.lanes and product.segments == 1:
            return 1
        if abs(product.left_stride) * size >= CACHE_LINE:
            return "steps" if is_large else "nothing"
        if rows_conflict:
            return "slab" if self._panels.has_next_slab else "nothing"
        return "rows" if left.shape.nbytes >= _MIN_PREFETCHED_BYTES or self._panels.has_next_slab else "nothing"

    def stream(self, block: Block, slab: Slab, tile: Value, tiles: tuple[Value, Value], panel: Value) -> Stream:
        """Return what is prefetched while `tile`, of a strip of `tiles`, multiplies `panel`."""
        b, blocking, panels = self._b, self._blocking, self._panels
        # The next tile's rows need a prefetch for each of their cache lines.
        longest = CACHE_LINE // self._product.type.size if self.kind == "rows" else blocking.run_length
        if self.kind != "nothing" and self._vector_bytes:
            return self._next_block(block, slab, tile, panel, longest)
        if isinstance(self.kind, int):
            return self._later_rows(block, slab, tile)
        if self.kind == "nothing" or not isinstance(panels, PackedPanels) or not panels.has_next_slab:
            return Stream(panels.addresses, 0, longest)
        shares = b.maximum(tiles[1] - tiles[0], _FEWEST_SHARES)
        piece = (tile - tiles[0]) * (blocking.segments * blocking.run_length) / shares
        return Stream(*panels.next_slab(block, slab, panel, piece), b.minimum(shares, longest))

    def _next_block(self, block: Block, slab: Slab, tile: Value, panel: Value, period: int) -> Stream:
        """Return a tile's share of the next block of prepacked weights, which is one stretch of memory."""
        panels, blocking, weights = self._panels, self._blocking, self._product.weights
        assert weights
        value, streams = panels.scalar.value, self.kind if isinstance(self.kind, int) else 1
        following = block.batch * panels.blocks + block.number + 1
        if blocking.band_tiles * panels.tile.rows < self._product.m:  # The next band starts again.
            following %= self._product.batches * panels.blocks
        batch, number = delinearize(following, (self._product.batches, panels.blocks))
        first = (batch * panels.vectors + number * blocking.vectors) * self._vector_bytes
        calls_before = (value(slab.number * self._row_tiles) + tile % self._row_tiles) * blocking.panels + panel
        distance = value(first) + calls_before * (self._share(blocking.segments * blocking.run_length) // streams)
        start = self._b.offset(panels.context.memory[weights.source].pointer, distance)
        if isinstance(self.kind, int):
            return Stream(start, ceil_div(self._share(1), streams), blocking.vectors * self._vector_bytes // streams)
        return Stream(start, self._share(period), period)

    def _later_rows(self, block: Block, slab: Slab, tile: Value) -> Stream:
        """Return the next vector of rows of a left operand that `left_operand.py` has packed."""
        product, panels = self._product, self._panels
        row = self._b.minimum((tile + 1) * panels.tile.rows + (product.lanes - 1), product.m - 1)
        depth = panels.depth(slab, slab.segments[0])
        memory, position = product.locate_left(block.batch, index_below(product.m, row), depth)
        return Stream(memory.address(panels.scalar, position), product.lanes * product.type.size, 0)

    def _share(self, steps: int) -> int:
        """Return how many bytes of the weights each tile has to prefetch in that many steps."""
        return ceil_div(steps * self._panels.tile.vectors * self._vector_bytes, self._product.depth * self._row_tiles)
