"""Chooses a product's register tile, and whether its right operand is packed, by estimating the cycles of each choice.

In one cycle the model core starts two multiply-adds, which take four cycles each, and does two loads. A vector that
straddles two cache lines counts as two loads.
"""

from collections.abc import Iterator
from typing import NamedTuple

from emitters.cpu.matmul.microkernel import RegisterTile
from emitters.cpu.matmul.product import GATHER_CYCLES, MatrixProduct
from emitters.indexing.sizes import CACHE_LINE, ceil_div, ceil_power_of_two, floor_power_of_two
from emitters.kernel.memory import is_shuffled, vector_starts
from emitters.machine import Machine

_MOST_ADDRESSES = 11
"""Each row and each vector of a tile keeps its address in a general-purpose register, and x86 has few."""
_HEIGHTS = (8, 6, 4)
"""The heights that are tried, unless one tile covers all the rows. There are few, so that products share routines."""
_WIDTHS = (1, 2, 3, 4, 5, 8)
_COMPUTED_WIDTHS = (4, 2, 1)
"""Widening a vector takes a cycle or more, so four sums are enough to hide the latency of their additions."""
_CALL_CYCLES = 40
_RUN_CYCLES = 4
_COPY_CYCLES = 3
"""The cycles that it takes to pack one contiguous vector."""
_FAR_CYCLES = 0.6
"""The cycles that a vector costs each time that it is read in place, if its rows are far apart."""


class TileChoice(NamedTuple):
    tile: RegisterTile
    is_packed: bool
    """Whether the right operand is copied to scratch. If not, the micro-kernel reads it where it lies."""
    is_computed: bool = False
    """Whether the tile computes the right operand as it goes, in place of a micro-kernel."""


def choose_tile(machine: Machine, product: MatrixProduct, contracts: bool) -> TileChoice:
    """Return the cheapest choice for `product`. `contracts` says whether multiplications and additions may fuse."""
    # One register holds the left operand. Without a fused multiply-add, another holds the product.
    temporaries = 1 if contracts and machine.has_fma and product.type.is_float else 2
    if tile := _computed_tile(product, machine.vector_registers - temporaries):
        return TileChoice(tile, is_packed=False, is_computed=True)
    choices = (
        TileChoice(tile, is_packed)
        for tile in _tiles(product)
        if (tile.rows + 1) * tile.vectors + temporaries <= machine.vector_registers
        for is_packed in (False, True)
        if is_packed or _can_read_in_place(product, tile)
    )
    return min(choices, key=lambda choice: _cycles(product, choice.tile, choice.is_packed))


def _computed_tile(product: MatrixProduct, registers: int) -> RegisterTile | None:
    """Return the tile that widens narrow weights in its `registers`, if they suit one and it can take all the rows."""
    weights, lanes = product.weights, product.lanes
    if not weights or not weights.is_narrow or product.m > _HEIGHTS[0] or product.width < lanes:
        return None
    is_inner = weights.lane_stride != 1
    if is_inner and (product.left_stride != 1 or weights.step_stride not in (1, None) or product.run_length % lanes):
        return None
    each = product.m + (3 if product.periods else 1)  # A group's scale and zero point take two more.
    widths = [vectors for vectors in _COMPUTED_WIDTHS if each * vectors < registers]
    return RegisterTile(product.type, product.m, widths[0], lanes, is_inner)


def _tiles(product: MatrixProduct) -> Iterator[RegisterTile]:
    width, can_be_inner = product.width, product.left_stride == product.lines == 1 and not product.is_prepacked
    # A line that does not fill a vector takes a narrower one, or two that overlap.
    lane_counts = {min(product.lanes, max(2, count)) for count in (floor_power_of_two(width), ceil_power_of_two(width))}
    for rows in dict.fromkeys(min(product.m, height) for height in _HEIGHTS):
        for vectors in (vectors for vectors in _WIDTHS if rows + vectors <= _MOST_ADDRESSES):
            yield from (RegisterTile(product.type, rows, vectors, lanes) for lanes in sorted(lane_counts))
            if can_be_inner and vectors == floor_power_of_two(vectors):
                yield RegisterTile(product.type, rows, vectors, product.lanes, is_inner=True)


def _can_read_in_place(product: MatrixProduct, tile: RegisterTile) -> bool:
    right = product.right
    if tile.is_inner:
        return right.is_stored and right.step_strides == [1]
    return right.is_stored and right.lane_strides == [1] and (right.can_overhang or product.width >= tile.lanes)


def _cycles(product: MatrixProduct, tile: RegisterTile, is_packed: bool) -> float:
    """Return the estimated cycles for one matrix of the batch."""
    whole_tiles, last_rows = divmod(product.m, tile.rows)
    heights = {tile.rows: whole_tiles, last_rows: 1} if last_rows else {tile.rows: whole_tiles}
    panel = sum(count * _tile_cycles(product, tile, rows, is_packed) for rows, count in heights.items())
    vectors = product.lines * ceil_div(product.width, tile.vector_columns)
    packing = vectors * product.segments * _steps(product, tile) * _packing_cycles(product, tile) if is_packed else 0
    return ceil_div(vectors, tile.vectors) * panel + packing


def _steps(product: MatrixProduct, tile: RegisterTile) -> int:
    """Return how many times the micro-kernel's innermost loop turns in a run."""
    return ceil_div(product.run_length, tile.lanes) if tile.is_inner else product.run_length


def _tile_cycles(product: MatrixProduct, tile: RegisterTile, rows: int, is_packed: bool) -> float:
    sums, is_far = rows * tile.vectors, False
    if tile.is_inner:
        loads = 2 * (rows + tile.vectors)
    else:
        stride = tile.lanes if is_packed else abs(product.right.step_strides[0] or 0)
        loads = rows + tile.vectors * (2 if stride % tile.lanes else 1)
        is_far = stride * tile.type.size > 8 * CACHE_LINE
    # The loads and the loop's bookkeeping do not overlap perfectly with the arithmetic.
    step = max(sums / 2, 4, loads / 2) + (loads + 4) / 8 + is_far * tile.vectors * _FAR_CYCLES
    ending = _CALL_CYCLES + sums * (4 if tile.is_inner else 2)
    return product.segments * (_steps(product, tile) * step + _RUN_CYCLES) + ending


def _packing_cycles(product: MatrixProduct, tile: RegisterTile) -> float:
    """Return the cycles that it takes to pack one vector."""
    right, total = product.right, 1.0
    for step_stride, lane_stride in zip(right.step_strides, right.lane_strides):
        stride = step_stride if tile.is_inner else lane_stride
        if stride in (0, 1):
            total += _COPY_CYCLES
        elif stride and is_shuffled(offsets := range(0, stride * tile.lanes, stride)):
            total += _COPY_CYCLES + 1.5 * len(vector_starts(offsets))
        elif step_stride == 1:
            total += 3 * _COPY_CYCLES  # This vector's share of transposing a square.
        else:
            total += GATHER_CYCLES * tile.lanes
    return total
