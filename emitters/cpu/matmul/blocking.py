"""Chooses how a matrix product is cut into blocks that stay in cache, and into tasks for the threads.

A panel is a strip of the right operand that is one register tile wide. A block is a few neighbouring panels, over all
or part of the depth. One block is packed at a time, and stays in the second-level cache while the rows of the left
operand stream past it.
"""

from typing import NamedTuple

from emitters.cpu.matmul.microkernel import RegisterTile, choose_tile
from emitters.cpu.matmul.product import MatrixProduct
from emitters.indexing.sizes import ceil_div
from emitters.machine import Machine

_MAX_BLOCK_VECTORS = 8192
"""The size of a block in vectors: about half of the second-level cache, which tends to grow with the vector width."""
_MAX_BLOCK_DEPTH = 2048
"""The most steps of k in a block. Each block's sums start from zero, so this also bounds the rounding error."""
_BLOCK_COLUMNS = 64
"""A block is widened to at least this many columns if they fit, since each block reads the whole left operand again."""
_MIN_TASK_TILES, _MAX_TASK_TILES = 8, 32
"""The range of a task's height, in register tiles, when the depth takes several blocks."""
_WANTED_TASKS = 16
"""Within that range, the height is chosen to divide one matrix of the result into about this many tasks."""


class Blocking(NamedTuple):
    """The sizes of a product's register tile, its blocks and its tasks."""

    tile: RegisterTile
    segments: int
    """The number of segments in one block."""
    run_length: int
    """The number of steps that a block takes from each of its segments."""
    panels: int
    """The width of a block, in register tiles."""
    task_tiles: int
    """The height of a task, in register tiles."""
    is_packed: bool
    """Whether blocks are copied to scratch. If not, the micro-kernel reads the right operand where it lies."""

    @property
    def columns(self) -> int:
        """The width of a block, in elements."""
        return self.panels * self.tile.columns

    @property
    def panel_size(self) -> int:
        """The number of elements in one packed panel."""
        return self.segments * self.run_length * self.tile.columns


def choose_blocking(machine: Machine, product: MatrixProduct, contracts: bool) -> Blocking:
    """Return the blocking for `product`. `contracts` says whether multiplications and additions may fuse."""
    tile = choose_tile(machine, product.type, product.m, product.n, contracts)
    row_tiles = ceil_div(product.m, tile.rows)

    panel_rows_in_cache = _MAX_BLOCK_VECTORS // tile.vectors
    max_depth = min(_MAX_BLOCK_DEPTH, panel_rows_in_cache)
    is_one_block_deep = product.segments * product.run_length <= max_depth
    if not is_one_block_deep:
        max_depth //= 2  # The partial sums stay in cache between blocks, and need room too.
    segments = _even_part(product.segments, max(1, max_depth // product.run_length))
    run_length = _even_part(product.run_length, max_depth)
    wanted_panels = ceil_div(min(_BLOCK_COLUMNS, product.n), tile.columns)
    panels = min(wanted_panels, panel_rows_in_cache // (segments * run_length))

    # If one block covers the depth, a thread's next task finds it still packed, so tasks can be small. Otherwise each
    # task packs every block of the depth for itself, and needs more rows to repay that.
    task_tiles = 1
    if not is_one_block_deep:
        column_blocks = ceil_div(product.n, panels * tile.columns)
        wanted_tiles = max(_MIN_TASK_TILES, row_tiles * column_blocks // _WANTED_TASKS)
        task_tiles = _even_part(row_tiles, min(_MAX_TASK_TILES, wanted_tiles))

    # The micro-kernel loads whole, contiguous vectors. Where the operand offers those, packing pays only if a panel's
    # rows are far apart and are read more than twice.
    stride = product.right_row_stride()
    is_packed = stride is None or product.n % tile.columns != 0 or (row_tiles > 2 and stride > tile.columns)
    return Blocking(tile, segments, run_length, panels, task_tiles, is_packed)


def _even_part(total: int, most: int) -> int:
    """Return the size of a part when `total` is cut into the fewest nearly equal parts of at most `most`."""
    return ceil_div(total, ceil_div(total, most))
