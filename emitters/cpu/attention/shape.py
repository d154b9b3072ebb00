"""Views a fused attention as a batch of matrices, and chooses the register tiles and the blocks that compute it."""

from collections.abc import Sequence

from emitters.cpu.matmul.microkernel import RegisterTile
from emitters.hlo.module import Instruction
from emitters.indexing.sizes import ceil_div
from emitters.kernel.attention import AttentionAxes
from emitters.kernel.ir.types import F32
from emitters.machine import Machine

_BLOCK_ROWS = {"attention": 24, "attention-gradient": 48}
"""The queries in a block, which every height of tile divides. Two of the gradient's products sum over a block."""
_SPAN_VECTORS = 4
_DEPTHS = range(8, 257)
"""The sizes of head that are fused. Deeper products take so long that the softmax between them does not matter."""
_MOST_LOPSIDED_BYTES = 4 << 20
"""Each thread packs all the keys and values. Past this size, that pays only if there are about as many queries."""
_SHALLOW_DEPTH = 32
_LEAST_SIDE, LEAST_SHALLOW_SIDE = 128, 64
"""With fewer queries or keys, as in decoding, the scores are so few that packing costs more than fusion saves."""
_LEAST_RECOMPUTED_SIDE, _LEAST_RECOMPUTED_MASKED_SIDE = 1024, 256
_MOST_ADDRESSES = 11
_SOFTMAX_CYCLES = 24
"""The cycles that a vector of scores takes outside the products."""


class AttentionShape(AttentionAxes):
    def __init__(self, operation: Instruction, machine: Machine) -> None:
        super().__init__(operation)
        self._machine = machine
        right_operands = (1, 2) if operation.opcode == "attention" else (1, 3, 4, 5, 6)
        self.depths = [operation.operands[number].array.dims[-1] for number in right_operands]
        """For each product, its dimension that the scores do not have."""
        self.lanes = machine.vector_bytes // F32.size
        self.block_rows = min(_BLOCK_ROWS[operation.opcode], self.queries)
        self.blocks = ceil_div(self.queries, self.block_rows)
        self.key_tile = self.tile(self.keys, (1, 2, 4))
        """The tile of a product whose columns are keys."""
        self.span = _SPAN_VECTORS * self.lanes
        """The keys that one step of a row's loop takes. Several vectors side by side hide each other's latency."""
        self.spans = ceil_div(self.keys, self.span)

    def tile(self, columns: int, widths: tuple[int, ...] = (1, 2, 3, 4, 5)) -> RegisterTile:
        """Return the tile that covers `columns` in the fewest cycles, by the model of `matmul/tiles.py`."""

        def fits(tile: RegisterTile) -> bool:
            registers = (tile.rows + 1) * tile.vectors + 2
            return registers <= self._machine.vector_registers and tile.rows + tile.vectors <= _MOST_ADDRESSES

        def cycles(tile: RegisterTile) -> float:
            step = max(tile.rows * tile.vectors / 2, 4) + (tile.rows + tile.vectors + 4) / 8
            return ceil_div(columns, tile.columns) * step / tile.rows

        tiles = (RegisterTile(F32, rows, width, self.lanes) for rows in (8, 6, 4) for width in widths)
        return min(filter(fits, tiles), key=cycles)


def suits_cpu(operations: Sequence[Instruction], machine: Machine) -> bool:
    """Return whether an attention, its gradient, or the two together, are faster than their separate steps."""
    shape = AttentionShape(operations[0], machine)
    shorter = min(shape.queries, shape.keys)
    least = LEAST_SHALLOW_SIDE if max(shape.depths) <= _SHALLOW_DEPTH else _LEAST_SIDE
    if shorter < least or any(depth not in _DEPTHS for depth in shape.depths):
        return False
    if shape.keys * sum(shape.depths[:2]) * F32.size > _MOST_LOPSIDED_BYTES and shape.keys > 4 * shape.queries:
        return False
    if len(operations) == 1:
        return True
    # The gradient must compute the weights again. Hidden keys repay that, and so do scores that would leave the cache.
    is_masked = len(operations[0].operands) > 3
    return shorter >= (_LEAST_RECOMPUTED_MASKED_SIDE if is_masked else _LEAST_RECOMPUTED_SIDE)


def attention_cycles(operation: Instruction, machine: Machine) -> float:
    shape = AttentionShape(operation, machine)
    return shape.batches * shape.queries * shape.keys * (sum(shape.depths) / 2 + _SOFTMAX_CYCLES) / shape.lanes
