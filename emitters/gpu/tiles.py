"""Tiles of shared memory, laid out so that neither their rows nor their columns conflict in the banks.

Shared memory serves 128 bytes at a time, as eight *chunks* of 16 bytes, provided that no two of them lie at the same
place in their 128-byte lines. In a plain layout, the chunks of one column all do. So a tile is *swizzled*: a chunk's
place in its line is XORed with the row's lowest three bits, reversed. These sets of chunks then never conflict:

    8 along a row                  as a block writes them
    1 from each of 8 rows          as `ldmatrix` reads them
    2 from each of 4 rows,
    4 from each of 2 rows          as the fragments of tensor cores lie

Unlike padding, this wastes no memory, and keeps every chunk aligned.
"""

from dataclasses import dataclass

from emitters.gpu.device import join, split
from emitters.indexing.algebra import Index
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import Type
from emitters.kernel.lanes import Lanes

CHUNK_BYTES = 16
_CHUNKS_IN_LINE = 8


@dataclass(frozen=True)
class SharedTile:
    """Rows of `row_bytes` at `pointer`. That size is a power of two, and at least a chunk."""

    pointer: Value
    row_bytes: int
    is_swizzled: bool = True
    alternates: bool = False
    """Whether the two chunks of each pair also swap in odd lines, so that every second chunk can be read at once."""

    def address(self, row: Index, byte: Index) -> Value:
        """Return the address of a `byte` of a `row`. An access there must stay within its chunk."""
        b = self.pointer.builder
        scalar, period = Lanes(b), min(self.row_bytes // CHUNK_BYTES, _CHUNKS_IN_LINE) if self.is_swizzled else 1
        place = byte // CHUNK_BYTES % period
        offset = row * self.row_bytes + byte - place * CHUNK_BYTES
        swizzled = scalar.value(place) ^ scalar.value((row % 2 * 4 + row // 2 % 2 * 2 + row // 4 % 2) % period)
        if self.alternates:
            swizzled ^= scalar.value(offset // (_CHUNKS_IN_LINE * CHUNK_BYTES) % 2)
        # The constant is added last, so that it becomes part of the instruction and many accesses share one register.
        varying = scalar.value(offset - offset.constant) + swizzled * CHUNK_BYTES
        return b.offset(b.offset(self.pointer, varying), offset.constant)

    def read(self, row: Index, byte: Index, type: Type, lanes: int) -> Value:
        """Load a vector that is aligned to its size, and may span several chunks."""
        b, size = self.pointer.builder, type.size * lanes
        starts = range(0, size, CHUNK_BYTES)
        parts = [b.load(self.address(row, byte + start), type, lanes // len(starts)) for start in starts]
        return join([lane for part in parts for lane in split(part)])
