"""Multiplies narrow numbers a word at a time, with the x86 instructions that add up the products within each word.

Two or four neighbouring steps of k are put in one 32-bit word, in both operands. The `matmul` is then shallower, and
its attribute `words` gives its micro-kernel one of these instructions in place of a multiply-add:

    s16       vpmaddwd     two signed 16-bit integers on each side
    s8, u8    vpdpbusd     four bytes of that type on the left, and four of the other type on the right
    bf16      vdpbf16ps    two bf16 on each side
"""

import math
from typing import Literal, TypeAlias

from emitters.hlo.builder import HloArray, constant, operands_of, operation, pack, parameter, unpack
from emitters.hlo.module import Computation, Instruction
from emitters.hlo.shapes import BF16, ELEMENT_TYPES, F32, S32, ElementType, TupleShape
from emitters.indexing.sizes import ceil_div
from emitters.kernel.ir import types
from emitters.kernel.ir.builder import Value
from emitters.machine import Machine
from emitters.passes.dots import contiguous_axis, is_windows, materialized, viewed_array
from emitters.passes.reductions import reduce_by
from emitters.passes.rewrite import Replacement
from emitters.passes.substitution import substitute

Words: TypeAlias = Literal["s16", "s8", "u8", "bf16"]

_BYTES = ("pred", "s4", "u4", "s8", "u8")
_LEAST_SIDE = 16
"""With fewer rows, columns or steps than this, making the words costs more than it saves."""
_LEAST_BF16_SIDE = 128
"""The same for bf16, whose operands are also checked, and whose epilogue becomes a kernel of its own."""
_LEAST_EXPONENTS = 2 * (127 + 7) - 126
"""Two bf16 whose biased exponents add up to this have a product that is a multiple of the least normal f32."""
_PAIR_INTRINSICS = {4: "llvm.x86.sse2.pmadd.wd", 8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}


def matmul_of_words(matmul: Instruction, machine: Machine) -> Replacement:
    """Return a `matmul` of widened numbers with its operands in words, if the machine multiplies those faster."""
    left, right = map(_narrow_type, matmul.operands)
    if not machine.is_x86 or not left or not right or "words" in matmul.attributes:
        return None
    (lhs, rhs), batch, depth = operands_of(matmul), matmul.attributes["batch"], matmul.attributes["depth"]
    side = min(math.prod(lhs.dims[batch:-depth]), lhs.dims[-1], math.prod(rhs.dims[batch + depth :]))
    if lhs.element is F32 and left is right is BF16 and machine.has_bf16_dots and side >= _LEAST_BF16_SIDE:
        return _bf16_unless_tiny(matmul)
    if lhs.element is not S32 or side < _LEAST_SIDE:
        return None
    if machine.has_byte_dots and left.name in _BYTES and right.name in _BYTES:
        return _product_of_bytes(matmul, left, right)
    return _product(matmul, lhs, rhs, "s16") if {left.name, right.name} <= {*_BYTES, "s16"} else None


def _narrow_type(operand: Instruction) -> ElementType | None:
    source = viewed_array(operand)
    return source.operands[0].array.element if source.opcode == "convert" and not is_windows(operand) else None


def _product(matmul: Instruction, lhs: HloArray, rhs: HloArray, words: Words) -> HloArray:
    """Return `matmul` on operands of s32, whose low bits hold the narrow numbers."""
    count, element, attributes = 32 // ELEMENT_TYPES[words].bits, matmul.array.element, matmul.attributes
    left = _in_words(lhs, lhs.rank - 1, count).bitcast(element)
    right = _in_words(rhs, attributes["batch"] + attributes["depth"] - 1, count).bitcast(element)
    if (minor := contiguous_axis(matmul.operands[1])) != rhs.rank - 1:
        # The words are made in the order of their source, and are then quicker to transpose than the numbers were.
        right = materialized(right.move_axis(minor, -1)).move_axis(-1, minor)
    return operation("matmul", element, matmul.array.dims, left, right, **attributes, words=words)


def _in_words(array: HloArray, axis: int, count: int) -> HloArray:
    whole = array.pad_to([ceil_div(size, count) * count if at == axis else size for at, size in enumerate(array.dims)])
    bits = 32 // count
    parts = (whole[(*(slice(None),) * axis, slice(first, None, count))] & (1 << bits) - 1 for first in range(count))
    words = next(parts)
    for number, part in enumerate(parts, 1):
        words |= part << number * bits
    return words


def _product_of_bytes(matmul: Instruction, left: ElementType, right: ElementType) -> HloArray:
    """Multiply bytes, of which one side has to be unsigned. If the right is moved by 128, the rows' sums correct it."""
    lhs, rhs = operands_of(matmul)
    words: Words = "u8" if left.name == "u8" else "s8"
    offset = -128 * (right.name == "u8") if words == "u8" else 128 * (right.name in ("s4", "s8"))
    if not offset:
        return _product(matmul, lhs, rhs, words)
    rank = lhs.rank - matmul.attributes["depth"]
    corrections = reduce_by("add", lhs, constant(S32, 0), range(rank, lhs.rank)) * offset
    return _product(matmul, lhs, rhs + offset, words) - corrections.broadcast(matmul.array.dims, range(rank))


def _bf16_unless_tiny(matmul: Instruction) -> HloArray | None:
    """Multiply bf16 in pairs if no subnormal can occur, since the instruction flushes those, and otherwise in f32.

    Every product is a multiple of the product of the two operands' finest spacings, and so is every rounded sum. If
    that is a normal number, and no operand is subnormal, nothing is flushed.
    """
    sources = [viewed_array(viewed_array(operand).operands[0]) for operand in matmul.operands]
    if any(source.array.size > 2 * operand.array.size for source, operand in zip(sources, matmul.operands)):
        return None
    left, right = (_least_exponent(HloArray(source)) for source in sources)
    is_safe = (left > 0) & (right > 0) & (left + right >= _LEAST_EXPONENTS)
    passed = list(dict.fromkeys(sources))

    def branch(product: Instruction) -> Computation:
        parameters = tuple(parameter(number, source.shape) for number, source in enumerate(passed))
        (root,) = substitute([pack([HloArray(product)])], dict(zip(passed, parameters)))
        return Computation(parameters, root)

    lhs, rhs = (operand.bitcast(S32) >> 16 for operand in operands_of(matmul))
    in_pairs = _product(matmul, lhs, rhs, "bf16").instruction
    plain = Instruction("matmul", matmul.shape, matmul.operands, {**matmul.attributes, "words": None})
    operands, calls = (is_safe.instruction, *passed), (branch(in_pairs), branch(plain))
    return unpack(Instruction("conditional", TupleShape((matmul.shape,)), operands, calls=calls))[0]


def _least_exponent(array: HloArray) -> HloArray:
    """Return the least biased exponent among the bf16 that are not zero. Subtracting 1 makes a zero the greatest."""
    bits = ELEMENT_TYPES["u16"]
    least = reduce_by("minimum", (array.bitcast(bits) & 0x7FFF) - 1, constant(bits, 0xFFFF), range(array.rank))
    return (least.convert(S32) + 1) >> 7


def add_products(total: Value, left: Value, right: Value, words: Words) -> Value:
    """Emit, for each lane, `total` plus the products of the numbers in a word of `left` and a word of `right`."""
    b = total.builder
    x, y = b.unify(left, right)

    def call(name: str, *operands: Value) -> Value:
        return b.pure("call", total.type, *operands, lanes=total.lanes, data=name)

    if words == "s16":
        if x.lanes not in _PAIR_INTRINSICS:
            return ((x << 16) >> 16) * ((y << 16) >> 16) + (x >> 16) * (y >> 16) + total
        return call(_PAIR_INTRINSICS[x.lanes], x.bitcast(types.I16), y.bitcast(types.I16)) + total
    bits = 32 * total.lanes
    if words == "bf16":
        return call(f"llvm.x86.avx512bf16.dpbf16ps.{bits}", total, x.bitcast(types.BF16), y.bitcast(types.BF16))
    unsigned, signed = (x, y) if words == "u8" else (y, x)
    return call(f"llvm.x86.avx512.vpdpbusd.{bits}", total, unsigned.bitcast(types.U8), signed.bitcast(types.I8))
