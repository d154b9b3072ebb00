"""Multiplies integers of up to 16 bits two at a time, with the x86 instruction that adds the products of such pairs.

Two neighbouring steps of k are put in the halves of one s32, in both operands. The `matmul` is then half as deep, and
is marked `is_paired`, which gives its micro-kernel that instruction in place of a multiplication.
"""

import math

from emitters.hlo.builder import HloArray, operands_of, operation
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import S32
from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import I16, I32
from emitters.passes.dots import is_windows, viewed_array
from emitters.passes.rewrite import Replacement

_NARROW_TYPES = ("pred", "s4", "u4", "s8", "u8", "s16")
_LEAST_SIDE = 16
"""With fewer rows, columns or steps than this, pairing the operands costs more than it saves."""
_INTRINSICS = {4: "llvm.x86.sse2.pmadd.wd", 8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}


def paired_matmul(matmul: Instruction) -> Replacement:
    """Return an s32 `matmul` of widened integers with its operands in pairs. The target must be an x86."""
    if matmul.array.element is not S32 or not all(map(_is_widened, matmul.operands)):
        return None
    (lhs, rhs), batch, depth = operands_of(matmul), matmul.attributes["batch"], matmul.attributes["depth"]
    if min(math.prod(lhs.dims[batch:-depth]), lhs.dims[-1], math.prod(rhs.dims[batch + depth :])) < _LEAST_SIDE:
        return None
    operands = _in_pairs(lhs, lhs.rank - 1), _in_pairs(rhs, batch + depth - 1)
    return operation("matmul", S32, matmul.array.dims, *operands, **matmul.attributes, is_paired=True)


def _is_widened(operand: Instruction) -> bool:
    source = viewed_array(operand)
    is_narrow = source.opcode == "convert" and source.operands[0].array.element.name in _NARROW_TYPES
    return is_narrow and not is_windows(operand)


def _in_pairs(array: HloArray, axis: int) -> HloArray:
    even = array.pad_to([size + size % 2 * (at == axis) for at, size in enumerate(array.dims)])
    low, high = (even[(*(slice(None),) * axis, slice(first, None, 2))] for first in range(2))
    return (low & 0xFFFF) | (high << 16)


def products_of_pairs(x: Value, y: Value) -> Value:
    """Emit, for each lane, the product of the low halves of `x` and `y` plus that of their high halves."""
    b = x.builder
    x, y = b.unify(x, y)
    if x.lanes not in _INTRINSICS:
        return ((x << 16) >> 16) * ((y << 16) >> 16) + (x >> 16) * (y >> 16)
    return b.pure("call", I32, x.bitcast(I16), y.bitcast(I16), lanes=x.lanes, data=_INTRINSICS[x.lanes])
