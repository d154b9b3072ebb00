"""How a product is cut up: into tiles that fit the registers, and blocks that fit the cache."""

from typing import NamedTuple

from emitters.cpu.matmul.microkernel import RegisterTile, choose_tile
from emitters.cpu.matmul.product import Product
from emitters.indexing.sizes import ceil_div
from emitters.machine import Machine

_PACKED_VECTORS = 8192  # About half of the second-level cache, which tends to grow with the vectors.
_DEEPEST_BLOCK = 2048  # It also bounds the rounding error.
_BLOCK_COLUMNS = 64
_FEWEST_TASK_TILES, _MOST_TASK_TILES = 8, 32


class Blocking(NamedTuple):
    tile: RegisterTile
    segments: int
    """In a block of the depth, which has `run` steps of each."""
    run: int
    panels: int
    """Tiles across a block of columns."""
    task_tiles: int
    """Tiles down the rows of one task."""
    is_packed: bool

    @property
    def columns(self) -> int:
        return self.panels * self.tile.columns

    @property
    def panel_size(self) -> int:
        return self.segments * self.run * self.tile.columns


def choose_blocking(machine: Machine, product: Product, contracts: bool) -> Blocking:
    tile = choose_tile(machine, product.type, product.m, product.n, contracts)
    room, row_tiles = _PACKED_VECTORS // tile.vectors, ceil_div(product.m, tile.rows)
    deepest = min(_DEEPEST_BLOCK, room)
    is_one_block = product.segments * product.run <= deepest
    deepest //= 1 if is_one_block else 2  # The partial sums need room too.
    segments, run = _even_part(product.segments, max(1, deepest // product.run)), _even_part(product.run, deepest)
    # Each block of columns streams the whole left operand again, so narrow tiles share a block.
    panels = min(ceil_div(min(_BLOCK_COLUMNS, product.n), tile.columns), room // (segments * run))

    # With one block of depth, a thread's next task finds the right operand still packed. With more, each task packs
    # for itself, so it takes more rows.
    wanted = max(_FEWEST_TASK_TILES, row_tiles * ceil_div(product.n, panels * tile.columns) // 16)
    task_tiles = 1 if is_one_block else _even_part(row_tiles, min(_MOST_TASK_TILES, wanted))

    step = product.right_step()
    is_packed = step is None or product.n % tile.columns != 0 or (row_tiles > 2 and step > tile.columns)
    return Blocking(tile, segments, run, panels, task_tiles, is_packed)


def _even_part(total: int, most: int) -> int:
    """The size of the parts when `total` is cut into as few as can be, all about equal and none above `most`."""
    return ceil_div(total, ceil_div(total, most))
