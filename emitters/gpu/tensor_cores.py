"""The instructions by which a warp multiplies small matrices on its tensor cores, and the layout of their operands.

One `mma` adds the product of 16 rows and 8 columns to their sums. It takes 32 bytes of each row and column: 16 steps of
f16 or bf16, 8 of TF32, or 32 of an 8-bit integer. The matrices are spread over the warp's registers as *fragments*.
Thread 4g + t holds:

    of the left operand     rows g and g + 8, and of each the 32-bit words t and t + 4
    of the right operand    column g, and of it the words t and t + 4
    of the sums             rows g and g + 8, and of each the columns 2t and 2t + 1

Counted in bytes, that is the same for every type. It follows the PTX ISA, and agrees with `MMA_Traits` in CUTLASS.
Fragments are loaded a *patch* at a time: 16 positions by 32 bytes, which is one left operand or two right ones.
"""

from collections.abc import Sequence
from dataclasses import replace

from emitters.gpu.device import DeviceBuilder
from emitters.gpu.slabs import Operand, Slab
from emitters.gpu.tiles import CHUNK_BYTES, SharedTile
from emitters.hlo.shapes import BF16, F16, F32, ElementType
from emitters.indexing.algebra import Index
from emitters.kernel.ir import types
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import U32

PATCH = 16
"""The number of positions in a patch."""
PATCH_BYTES = 32
"""The bytes of each position's steps in a patch."""

_FLOAT_SHAPES = {F16: "m16n8k16.row.col.f32.f32", BF16: "m16n8k16.row.col.bf16", F32: "m16n8k8.row.col.tf32"}
# These make `prmt` take the even, or the odd, bytes of two words.
_EVEN_BYTES, _ODD_BYTES = 0x6420, 0x7531


def multiply(
    b: DeviceBuilder,
    elements: Sequence[ElementType],
    left: Sequence[Value],
    right: Sequence[Value],
    sums: Sequence[Value],
) -> list[Value]:
    """Add the product of two patches, which have the `elements`, to eight sums: four for each half of the columns."""
    names = ".".join(dict.fromkeys(element.name for element in elements))
    intrinsic = f"llvm.nvvm.mma.{_FLOAT_SHAPES.get(elements[0]) or f'm16n8k32.row.col.{names}'}"
    if elements[0] is F16:
        left, right = ([word.bitcast(types.F16) for word in patch] for patch in (left, right))
    return [
        *b.call_for_four(intrinsic, sums[0].type, *left, *right[:2], *sums[:4]),
        *b.call_for_four(intrinsic, sums[0].type, *left, *right[2:], *sums[4:]),
    ]


def is_interleaved(operand: Operand) -> bool:
    """Return whether the two halves of a patch are its even and its odd positions, and not its first and last eight.

    `ldmatrix` transposes only 16-bit elements, so bytes that are contiguous along their side arrive in pairs.
    """
    return operand.element.size == 1 and not operand.is_along_k


def slab_of(operand: Operand, depth: int, length: int) -> Slab:
    """Return the slabs from which `load_patch` can read."""
    slab = Slab(operand, depth, length)
    return replace(slab, row_order=_steps_in_fours) if is_interleaved(operand) else slab


def _steps_in_fours(row: Index) -> Index:
    """Order the steps so that the rows 2t and 2t + 1 of two successive matrices are the steps 4t to 4t + 3."""
    return row // 16 * 16 + row // 2 % 4 * 4 + row // 8 % 2 * 2 + row % 2


def load_patch(
    b: DeviceBuilder, operand: Operand, tile: SharedTile, thread: Index, number: int, position: Index, is_left: bool
) -> list[Value]:
    """Return the four words that the warp's `thread` holds of a patch, in the order that `multiply` takes.

    The patch starts at `position`, and is the one with that `number` along the steps of the slab in `tile`.
    """
    size, steps = operand.element.size, PATCH_BYTES // operand.element.size
    # Each word belongs to one half of the positions, and to one half of the steps.
    halves = [(word % 2, word // 2) if is_left else (word // 2, word % 2) for word in range(4)]
    row, low, high = thread % 8, thread // 8 % 2, thread // 16
    side, k = (low, high) if is_left else (high, low)
    if operand.is_along_k:
        return b.load_matrices(tile.address(position + side * 8 + row, k * CHUNK_BYTES + number * PATCH_BYTES), False)
    if size == 2:
        return b.load_matrices(tile.address(k * 8 + row + number * steps, (position + side * 8) * size), True)
    if size == 4:
        step, start = thread % 4 + number * steps, position + thread // 4
        return [b.load(tile.address(step + 4 * late, (start + 8 * half) * size), U32) for half, late in halves]
    pairs = b.load_matrices(tile.address(thread + number * steps, position), True)
    picks = [b.constant(U32, pick) for pick in (_EVEN_BYTES, _ODD_BYTES)]
    return [
        b.pure("call", U32, *pairs[2 * late : 2 * late + 2], picks[half], data="llvm.nvvm.prmt")
        for half, late in halves
    ]
