"""Integer arithmetic, logic, shifts, comparison and selection."""

from typing import Any

import numpy as np

from emitters.simulator.instructions.table import BITS, DTYPES, INTEGER, Form, Shape, alike, bits_of, defines
from emitters.simulator.threads import Array

BINARY: dict[str, Any] = {
    "add": np.add, "sub": np.subtract, "min": np.minimum, "max": np.maximum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip
COMPARISONS: dict[str, Any] = {
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
}  # fmt: skip


@defines(f"(add|sub|min|max).{INTEGER}")
@defines("(and|or|xor).(pred|b16|b32|b64)")
def _binary(shape: Shape, name: str, type: str) -> Form:
    return alike(type, 2, BINARY[name])


@defines("(min|max).relu.s32")
def _clamped_at_zero(shape: Shape, name: str) -> Form:
    return alike("s32", 2, lambda a, b: np.maximum(BINARY[name](a, b), 0))


@defines("(add|min|max)().([us]16)x2")
@defines("(min|max)(.relu).(s16)x2")
def _pairs(shape: Shape, name: str, clamps_at_zero: str, type: str) -> Form:
    def pairwise(*operands: Array) -> Array:
        halves = (np.ascontiguousarray(each).view(DTYPES[type]).reshape(-1, 2) for each in operands)
        result = BINARY[name](*halves)
        return np.asarray((np.maximum(result, 0) if clamps_at_zero else result).view(np.uint32).ravel())

    return alike("b32", 2, pairwise)


@defines("(neg|abs).(s16|s32|s64)")
@defines("(not).(pred|b16|b32|b64)")
def _unary(shape: Shape, name: str, type: str) -> Form:
    return alike(type, 1, {"neg": np.negative, "abs": np.abs, "not": np.invert}[name])


@defines("(add|sub)(c?)(.cc)?.([us](?:32|64))")
def _with_carry(shape: Shape, name: str, takes_carry: str, gives_carry: str | None, type: str) -> Form:
    def compute(a: Array, b: Array, carry: Array | bool = False) -> Any:
        partial = BINARY[name](a, b)
        result = BINARY[name](partial, carry)
        wraps = (partial < a) | (result < partial) if name == "add" else (partial > a) | (result > partial)
        return (result, wraps) if gives_carry else result

    return alike(f"u{type[1:]}", 2, compute)._replace(carry_in=bool(takes_carry), carry_out=bool(gives_carry))


@defines(f"(mul|mad).(lo|hi).{INTEGER}")
@defines("(mul|mad).(wide).([us](?:16|32))")
def _multiply(shape: Shape, name: str, part: str, type: str) -> Form:
    bits = bits_of(type)
    wide = f"{type[0]}{2 * bits}"

    def product(a: Array, b: Array) -> Any:
        if part == "lo":
            return a * b
        if bits == 64:
            return _high_product(a, b)
        whole = np.multiply(a, b, dtype=DTYPES[wide])
        return whole if part == "wide" else (whole >> bits).astype(a.dtype)

    result = wide if part == "wide" else type
    if name == "mul":
        return Form([result], [type, type], product)
    return Form([result], [type, type, result], lambda a, b, c: product(a, b) + c)


def _high_product(a: Array, b: Array) -> Any:
    """Return the upper half of a product of 64-bit integers, from the products of their 32-bit digits."""
    (a1, a0), (b1, b0) = (np.divmod(each.view(np.uint64), 1 << 32) for each in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 32)
    high = (a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & 0xFFFFFFFF) >> 32)).view(a.dtype)
    return high - b * (a < 0) - a * (b < 0)


@defines(f"(div|rem).{INTEGER}")
def _divide(shape: Shape, name: str, type: str) -> Form:
    def divide(a: Array, b: Array) -> Array:
        remainder = np.fmod(a, b)
        # The result for a divisor of zero is unspecified, so it is made one that no program should expect.
        return np.where(b == 0, a.dtype.type(0x5A5A), remainder if name == "rem" else (a - remainder) // b)

    return alike(type, 2, divide)


@defines(f"(shl).{BITS}")
@defines("(shr).([bus](?:16|32|64))")
def _shift(shape: Shape, name: str, type: str) -> Form:
    """The count has 32 bits for every type, and is clamped to the type's width."""
    shift, bits = np.left_shift if name == "shl" else np.right_shift, np.uint32(bits_of(type))
    return Form([type], [type, "u32"], lambda a, count: shift(a, np.minimum(count, bits).astype(a.dtype)))


@defines("shf.(l|r).(wrap|clamp).b32")
def _funnel_shift(shape: Shape, direction: str, mode: str) -> Form:
    def shift(low: Array, high: Array, count: Array) -> Any:
        count, both = count & 31 if mode == "wrap" else np.minimum(count, 32), _joined(low, high)
        return (both << count >> 32 if direction == "l" else both >> count).astype(np.uint32)

    return alike("b32", 3, shift)


def _joined(low: Array, high: Array) -> Any:
    return high.astype(np.uint64) << 32 | low


@defines("prmt.b32")
def _permute(shape: Shape) -> Form:
    def permute(low: Array, high: Array, selectors: Array) -> Any:
        both, result = _joined(low, high), np.zeros(1, np.uint32)
        for place in range(4):
            selector = selectors >> 4 * place
            byte = (both >> 8 * (selector & 7)).astype(np.uint32) & 0xFF
            result = result | np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * place
        return result

    return alike("b32", 3, permute)


@defines("(popc|clz).(b32|b64)")
def _count_bits(shape: Shape, name: str, type: str) -> Form:
    def count(a: Array) -> Any:
        if name == "clz":
            for distance in (1, 2, 4, 8, 16, 32):
                a = a | a >> distance
            a = ~a
        return np.bitwise_count(a).astype(np.uint32)

    return Form(["u32"], [type], count)


@defines("brev.(b32|b64)")
def _reverse_bits(shape: Shape, type: str) -> Form:
    return alike(
        type, 1, lambda a: np.packbits(np.unpackbits(a.byteswap().view("u1")), bitorder="little").view(a.dtype)
    )


def _low_bits(count: Array, dtype: np.dtype[Any]) -> Any:
    return ~(~dtype.type(0) << count.astype(dtype))


@defines("bfe.([us](?:32|64))")
def _extract_field(shape: Shape, type: str) -> Form:
    def extract(a: Array, position: Array, length: Array) -> Any:
        position, length = (position & 0xFF).astype(a.dtype), (length & 0xFF).astype(a.dtype)
        shifted, mask = a >> position, _low_bits(length, a.dtype)
        is_negative = (shifted >> length - 1 & 1 == 1) & (length > 0) & (type[0] == "s")
        return np.where(is_negative, shifted | ~mask, shifted & mask)

    return Form([type], [type, "u32", "u32"], extract)


@defines("bfi.(b32|b64)")
def _insert_field(shape: Shape, type: str) -> Form:
    def insert(field: Array, base: Array, position: Array, length: Array) -> Any:
        position = (position & 0xFF).astype(base.dtype)
        mask = _low_bits(length & 0xFF, base.dtype) << position
        return base & ~mask | field << position & mask

    return Form([type], [type, type, "u32", "u32"], insert)


@defines(f"setp.(eq|ne|lt|le|gt|ge).{INTEGER}")
@defines(f"setp.(eq|ne).{BITS}")
def _compare(shape: Shape, name: str, type: str) -> Form:
    return Form(["pred"], [type, type], COMPARISONS[name])


@defines("selp.([busf](?:16|32|64))")
def _select(shape: Shape, type: str) -> Form:
    return Form([type], [type, type, "pred"], lambda a, b, condition: np.where(condition, a, b))
