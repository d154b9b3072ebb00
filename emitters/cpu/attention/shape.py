"""Views an `attention` as a batch of matrices, and chooses the register tiles and the blocks that compute it."""

import math

from emitters.cpu.matmul.microkernel import RegisterTile
from emitters.hlo.module import Instruction
from emitters.indexing.algebra import Index, Indices, delinearize
from emitters.indexing.sizes import ceil_div
from emitters.kernel.ir.types import F32
from emitters.machine import Machine

_BLOCK_ROWS = 24
"""The queries in a block. Every height of tile divides it."""
_FEWEST_QUERIES = 8
"""With fewer queries, as in decoding, packing the keys and values costs more than fusion saves."""


class AttentionShape:
    """The sizes of an operation: each of its `batches` has `queries` rows of scores, and each row has `keys`."""

    def __init__(self, operation: Instruction, machine: Machine) -> None:
        *self._dims, self.key_depth = operation.operands[0].array.dims
        self.keys, self.value_depth = operation.operands[2].array.dims[-2:]
        self._batch_axes = operation.attributes["batch_dims"]
        self._query_axes = [axis for axis in range(len(self._dims)) if axis not in self._batch_axes]
        self.batches = math.prod(self._dims[axis] for axis in self._batch_axes)
        self.queries = math.prod(self._dims[axis] for axis in self._query_axes)
        self.lanes = machine.vector_bytes // F32.size
        self.block_rows = min(_BLOCK_ROWS, self.queries)
        self.blocks = ceil_div(self.queries, self.block_rows)
        self.key_tile = _tile(machine, self.queries, self.keys, (1, 2, 4))
        """The tile of a product that gives scores. A *panel* of keys is as wide."""
        self.value_tile = _tile(machine, self.queries, self.value_depth, (1, 2, 3, 4, 5))
        self.panels = ceil_div(self.keys, self.key_tile.columns)

    def batch_index(self, batch: Index) -> Indices:
        """Return the leading part of an index into the keys or the values."""
        return delinearize(batch, [self._dims[axis] for axis in self._batch_axes])

    def row_index(self, batch: Index, query: Index) -> Indices:
        """Return the leading part of an index into any other operand, or into a result."""
        within = delinearize(query, [self._dims[axis] for axis in self._query_axes])
        placed = dict(zip([*self._batch_axes, *self._query_axes], [*self.batch_index(batch), *within]))
        return tuple(placed[axis] for axis in range(len(self._dims)))


def _tile(machine: Machine, rows: int, columns: int, widths: tuple[int, ...]) -> RegisterTile:
    """Return the tile that covers `columns` in the fewest cycles, by the model of `matmul/tiles.py`."""
    lanes = machine.vector_bytes // F32.size

    def cycles(tile: RegisterTile) -> float:
        step = max(tile.rows * tile.vectors / 2, 4) + (tile.rows + tile.vectors + 4) / 8
        return ceil_div(columns, tile.columns) * step / tile.rows

    tiles = (RegisterTile(F32, min(height, rows), width, lanes) for height in (8, 6, 4) for width in widths)
    return min(
        (
            tile
            for tile in tiles
            if (tile.rows + 1) * tile.vectors + 2 <= machine.vector_registers and tile.rows + tile.vectors <= 11
        ),
        key=cycles,
    )


def suits_cpu(operation: Instruction, machine: Machine) -> bool:
    """Return whether one kernel computes `operation` faster than its separate steps would."""
    shape = AttentionShape(operation, machine)
    return shape.queries >= _FEWEST_QUERIES and min(shape.keys, shape.key_depth, shape.value_depth) >= 8


def attention_cycles(operation: Instruction, machine: Machine) -> float:
    shape = AttentionShape(operation, machine)
    each_score = (shape.key_depth + shape.value_depth) / 2 + 24
    return shape.batches * shape.queries * shape.keys * each_score / shape.lanes
