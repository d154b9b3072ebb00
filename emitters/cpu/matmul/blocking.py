"""Chooses how a matrix product is cut into blocks that stay in cache, and into tasks for the threads.

A panel is a strip of the right operand that is one register tile wide, and a block is a few neighbouring panels. A slab
is the part of a block that covers a stretch of the depth. One slab is packed at a time, while the next is prefetched.
If a whole block fits in the second-level cache, it stays packed while the rows of the left operand stream past it.

Prepacked weights cost little to read again, so many rows are cut into bands, each of which goes through all the blocks.
A band's rows stay in cache meanwhile, and a thread mostly keeps the same rows from one layer to the next.
"""

import math
from typing import NamedTuple

from emitters.cpu.matmul.microkernel import RegisterTile
from emitters.cpu.matmul.product import MatrixProduct
from emitters.cpu.matmul.tiles import choose_tile
from emitters.indexing.sizes import ceil_div, floor_power_of_two
from emitters.machine import Machine

_MAX_BLOCK_VECTORS = 8192
"""The size of a block in vectors: about half of the second-level cache, which tends to grow with the vector width."""
_SHALLOW_SLAB = 128
"""The steps of k in a slab when there are few rows. The first slab is not prefetched, so it should be small."""
_DEEP_SLAB = 1024
"""The most steps of k in a slab. Each slab's sums start from zero, so this also bounds the rounding error."""
_STREAMED_SLAB = 16
"""The steps of k in a slab of a large operand that is read in place: as many rows as the hardware will prefetch."""
_STREAMED_BYTES = 1 << 20
_STREAMED_BLOCKS, _MAX_STREAMED_COLUMNS = 4, 512
"""Such an operand is cut into at least this many blocks, of at most this many columns."""
_FEW_ROW_TILES = 64
"""Below this many register tiles, a block has too little work to hide the wait for all of it."""
_MIN_COLUMNS, _MAX_COLUMNS = 64, 2048
"""The range of a block's width. Each block reads the whole left operand again, and a tile's sums stay in cache."""
_PREPACKED_COLUMNS = 128
"""The width of a block of prepacked weights, if its slabs fit there."""
_FEW_ROWS = 32
_LEAST_DISTANT_BYTES = 1 << 16
"""Smaller weights are likely to be in cache already."""
_FEWEST_BAND_ROWS = 96
"""Each band reads all the weights again, and this many rows hide the wait for them."""
_MOST_REPEATED_SHARE, _MOST_REPEATED_PRODUCTS = 0.02, 1 << 12
"""Work that is done twice is negligible if it is below either of these."""
_STRIP_TILES = 32
"""The most register tiles that go through the slabs together."""
_REPACKED_STRIP_TILES = 128
"""The same where each strip has to pack its slabs again."""


class Blocking(NamedTuple):
    """The sizes of a product's register tile, its slabs, its blocks and its tasks."""

    tile: RegisterTile
    is_packed: bool
    """Whether slabs are copied to scratch. If not, the micro-kernel reads the right operand where it lies."""
    is_computed: bool
    """Whether the register tile computes the right operand as it goes, in place of a micro-kernel."""
    keeps_block: bool
    """Whether scratch holds every slab of a block at once, so that the thread's next task need not pack them again."""
    segments: int
    """The number of segments in one slab."""
    run_length: int
    """The number of steps that a slab takes from each of its segments."""
    panels: int
    """The width of a block, in register tiles."""
    task_tiles: int
    """The height of a task, in register tiles."""
    band_tiles: int
    """The height of a band, in register tiles."""
    overlap: int
    """The rows that the last register tile repeats from the one before, so that it needs no routine of its own."""

    @property
    def vectors(self) -> int:
        """The width of a block, in vectors."""
        return self.panels * self.tile.vectors

    @property
    def columns(self) -> int:
        """The width of a block, in elements."""
        return self.panels * self.tile.columns

    @property
    def strip_tasks(self) -> int:
        """The most tasks that a thread computes together."""
        repacks = self.is_packed and not self.keeps_block
        return max(1, (_REPACKED_STRIP_TILES if repacks else _STRIP_TILES) // self.task_tiles)


def choose_blocking(machine: Machine, product: MatrixProduct, contracts: bool) -> Blocking:
    """Return the blocking for `product`. `contracts` says whether multiplications and additions may fuse."""
    tile, is_packed, is_computed = choose_tile(machine, product, contracts)
    panels, slab_depth = _block_shape(product, tile, is_packed)
    segments = _even_part(product.segments, max(1, slab_depth // product.run_length))
    run_length, granule = product.run_length, math.lcm(product.lanes, *product.periods)
    if 2 * run_length > 3 * slab_depth:
        run_length = ceil_div(_even_part(run_length, slab_depth), granule) * granule
    row_tiles = ceil_div(product.m, tile.rows)
    takes_whole_blocks = _has_few_rows_for_weights(product)
    keeps_block = is_packed and not takes_whole_blocks and panels <= _panels_in_cache(product, tile)
    task_tiles = _even_part(row_tiles, _STRIP_TILES) if takes_whole_blocks or (is_packed and not keeps_block) else 1
    has_bands = product.is_prepacked and not is_packed and panels * tile.columns < product.n
    bands = floor_power_of_two(max(1, product.m // _FEWEST_BAND_ROWS)) if has_bands else 1
    sizes = segments, run_length, panels, task_tiles, ceil_div(row_tiles, bands), _overlap(product, tile)
    return Blocking(tile, is_packed, is_computed, keeps_block, *sizes)


def _has_few_rows_for_weights(product: MatrixProduct) -> bool:
    """Return whether the product's time goes to reading prepacked weights, so that no two threads should share any."""
    return product.is_prepacked and product.m <= _FEW_ROWS and product.rhs.array.nbytes >= _LEAST_DISTANT_BYTES


def _block_shape(product: MatrixProduct, tile: RegisterTile, is_packed: bool) -> tuple[int, int]:
    """Return the panels in a block, and about how many steps of k a slab should have."""
    all_panels = ceil_div(product.lines * ceil_div(product.width, tile.vector_columns), tile.vectors)
    if tile.is_inner:  # A block is one vector of the epilogue.
        return min(all_panels, ceil_div(product.lanes, tile.columns)), 4 * _DEEP_SLAB

    def panels(columns: int, most: int = all_panels) -> int:
        return _even_part(all_panels, min(most, max(1, min(columns, _MAX_COLUMNS) // tile.columns)))

    if _has_few_rows_for_weights(product):  # The first block is not prefetched, so it should be small.
        return 1, 2 * _SHALLOW_SLAB if is_packed else _DEEP_SLAB
    if product.is_prepacked and not is_packed:
        # If all the weights stay in cache, the threads share out the rows, and each keeps its own from layer to layer.
        if all_panels <= _panels_in_cache(product, tile) and product.m >= _FEW_ROW_TILES * tile.rows:
            return panels(_MAX_COLUMNS), _DEEP_SLAB
        columns = _PREPACKED_COLUMNS * max(1, _SHALLOW_SLAB // product.depth)
        return panels(columns, _panels_of_slab(min(product.depth, _DEEP_SLAB), tile)), _DEEP_SLAB
    if not is_packed and _is_streamed(product, tile):
        if product.weights:  # Narrow rows take more columns to fill a page.
            return panels(product.n // _STREAMED_BLOCKS), _STREAMED_SLAB // 2
        return panels(min(product.n // _STREAMED_BLOCKS, _MAX_STREAMED_COLUMNS)), _STREAMED_SLAB
    row_tiles, depth = ceil_div(product.m, tile.rows), product.depth
    # Wider blocks suit many rows, which repay more packing, and a shallow product, which mostly writes its result.
    columns = _MIN_COLUMNS * max(1, row_tiles // _FEW_ROW_TILES, _SHALLOW_SLAB // depth)
    if not is_packed:
        return panels(columns), _DEEP_SLAB
    if in_cache := _panels_in_cache(product, tile):
        deep = _DEEP_SLAB if product.left_stride == 1 else _DEEP_SLAB // 2  # Strided rows take more of the cache.
        return panels(columns, max(1, in_cache * 3 // 4)), _SHALLOW_SLAB if row_tiles < _FEW_ROW_TILES else deep
    slab = _DEEP_SLAB // 2 if row_tiles >= _STRIP_TILES else 2 * _SHALLOW_SLAB
    return panels(columns, _panels_of_slab(slab, tile)), slab


def _panels_of_slab(depth: int, tile: RegisterTile) -> int:
    """Return how many panels a slab of `depth` can have, and leave room in the cache for the next one."""
    return max(1, _MAX_BLOCK_VECTORS * 3 // 4 // (depth * tile.vectors))


def _panels_in_cache(product: MatrixProduct, tile: RegisterTile) -> int:
    """Return how many panels of the whole depth fit in the cache."""
    return _MAX_BLOCK_VECTORS * product.lanes // (product.depth * tile.columns)


def _overlap(product: MatrixProduct, tile: RegisterTile) -> int:
    """Return the rows that would fill the last register tile, or 0 if it takes too long to compute those twice."""
    rows = -product.m % tile.rows
    repeated = product.batches * rows * product.n * product.depth
    return rows if rows <= _MOST_REPEATED_SHARE * product.m or repeated <= _MOST_REPEATED_PRODUCTS else 0


def _is_streamed(product: MatrixProduct, tile: RegisterTile) -> bool:
    """Return whether the right operand is a matrix with long rows that is too large for the cache."""
    size = product.run_length * product.n * tile.type.size
    stride = product.weights.step_stride if product.weights else product.right.step_strides[0]
    is_matrix = product.lines == product.segments == 1 and abs(stride or 0) >= product.n
    return is_matrix and product.n >= _STREAMED_BLOCKS * _MIN_COLUMNS and size > _STREAMED_BYTES


def _even_part(total: int, most: int) -> int:
    """Return the size of a part when `total` is cut into the fewest nearly equal parts of at most `most`."""
    return ceil_div(total, ceil_div(total, most))
