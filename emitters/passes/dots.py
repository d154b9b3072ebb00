"""Turns each dot into the internal `matmul`, or if it is too narrow for that, into a multiply and a reduce.

A `matmul` takes [batch..., m..., k...] and [batch..., k..., n...] in its own element type, and gives
[batch..., m..., n...]. The transposes that this needs are views, so they cost nothing.
"""

import math
from collections.abc import Sequence

from emitters.hlo.builder import HloArray, constant, full, in_parts, operands_of, operation
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import BF16, F16, F32, F64, PRED, S32, S64, ElementType
from emitters.indexing.index_maps import VIEWS
from emitters.passes.reductions import reduce_by
from emitters.passes.rewrite import AbsorbingRules, Replacement, Rules

# The type that each algorithm rounds a dot's operands to. TF32 and the multi-pass algorithms are computed in f32.
_ALGORITHM_OPERANDS = {
    "dot_f16_f16_f16": F16,
    "dot_f16_f16_f32": F16,
    "dot_bf16_bf16_bf16": BF16,
    "dot_bf16_bf16_f32": BF16,
    "dot_f32_f32_f32": F32,
    "dot_f64_f64_f64": F64,
}
_LONGEST_INLINE_WINDOW = 64
"""A convolution that sums at most this many products for each result does so inside its user's loop."""
_SHORTEST_PART = 1024
"""The fewest terms in each part of a sum that is split."""
_ENOUGH_RESULTS = 1 << 15
"""A product with this many results has enough tiles for the threads, without splitting its sum."""
_ENOUGH_COLUMNS = 256
"""The same for the columns of prepacked weights, of which every panel can be a task."""


def _dot(instruction: Instruction) -> Replacement:
    shape = instruction.array
    if not all(operand.array.size for operand in instruction.operands):
        return full(shape.element, shape.dims, 0)
    return product(*in_matmul_form(instruction)).convert(shape.element)


def in_matmul_form(dot: Instruction) -> tuple[HloArray, HloArray, int, int]:
    """Return a dot's operands as a `matmul` takes them, and its numbers of batch and contracted dimensions."""
    (lhs, rhs), numbers = in_arithmetic_type(dot), dot.attributes
    lhs_batch, lhs_k = numbers["lhs_batch_dims"], numbers["lhs_contracting_dims"]
    lhs = lhs.transpose([*lhs_batch, *_other_axes(lhs, lhs_batch + lhs_k), *lhs_k])
    return lhs, rhs.transpose(right_order(dot, 1)), len(lhs_batch), len(lhs_k)


def right_order(dot: Instruction, operand: int) -> list[int]:
    """Return the order of axes in which a `matmul` would take one of a dot's operands on its right."""
    side = ("lhs", "rhs")[operand]
    leading = dot.attributes[f"{side}_batch_dims"] + dot.attributes[f"{side}_contracting_dims"]
    return [*leading, *_other_axes(HloArray(dot.operands[operand]), leading)]


def _other_axes(array: HloArray, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(array.rank) if axis not in axes]


def in_arithmetic_type(instruction: Instruction) -> list[HloArray]:
    """Return the operands in the type that their products are summed in. Integers wrap, so widening them is exact."""
    operands = operands_of(instruction)
    if rounded := _ALGORITHM_OPERANDS.get(instruction.attributes.get("algorithm", "")):
        operands = [operand.convert(rounded) for operand in operands]
    elements: list[ElementType] = [instruction.array.element, *(operand.element for operand in operands)]
    if any(element.is_float for element in elements):
        wide = F64 if F64 in elements else F32
    else:
        wide = S64 if instruction.array.element.bits == 64 else S32
    if instruction.array.element is PRED:
        operands = [operand.convert(PRED) for operand in operands]
    return [operand.convert(wide) for operand in operands]


def matmul(lhs: HloArray, rhs: HloArray, batch: int, depth: int) -> HloArray:
    dims = (*lhs.dims[:-depth], *rhs.dims[batch + depth :])
    return operation("matmul", lhs.element, dims, lhs, rhs, batch=batch, depth=depth)


def swapped_matmul(lhs: HloArray, rhs: HloArray, batch: int, depth: int) -> HloArray:
    """Return the same product as `matmul`, computed as the transpose of B'A'."""
    left, right, order = swapped(lhs, rhs, batch, depth)
    return matmul(left, right, batch, depth).transpose(order)


def swapped(lhs: HloArray, rhs: HloArray, batch: int, depth: int) -> tuple[HloArray, HloArray, list[int]]:
    """Return B' and A', and the order of their product's axes that gives AB."""
    m_end, n_end = lhs.rank - depth, rhs.rank - depth
    return (
        rhs.transpose([*range(batch), *range(batch + depth, rhs.rank), *range(batch, batch + depth)]),
        lhs.transpose([*range(batch), *range(m_end, lhs.rank), *range(batch, m_end)]),
        [*range(batch), *range(n_end, n_end + m_end - batch), *range(batch, n_end)],
    )


def materialized(array: HloArray) -> HloArray:
    """Return `array` stored in its own order, so that a `matmul` can read it in place."""
    return operation("materialize", array.element, array.dims, array)


def product(lhs: HloArray, rhs: HloArray, batch: int, depth: int, order: Sequence[int] | None = None) -> HloArray:
    """Return the product of operands that are in `matmul`'s form, transposed to `order`.

    `batch` and `depth` are the numbers of batch and contracted dimensions.
    """
    m_dims, k_dims, n_dims = lhs.dims[batch : lhs.rank - depth], lhs.dims[lhs.rank - depth :], rhs.dims[batch + depth :]
    dims = (*lhs.dims[:batch], *m_dims, *n_dims)
    m, k, n = map(math.prod, (m_dims, k_dims, n_dims))
    order = range(len(dims)) if order is None else order
    # A register tile needs rows to share each load of the right operand, and columns to fill its lanes.
    if m > 1 and n > 4 and k > 2 and m * n * k > 512:
        return matmul(lhs, rhs, batch, depth).transpose(order)

    # Otherwise multiply in a space that has all the dimensions, and reduce. The summed dimensions come first in it,
    # unless the larger operand is contiguous along one of them.
    larger, its_k = (lhs, range(lhs.rank - depth, lhs.rank)) if m >= n else (rhs, range(batch, batch + depth))
    is_window = is_windows(lhs.instruction)
    leads = not is_window and contiguous_axis(larger.instruction) not in its_k
    space = [dims[axis] for axis in order]
    k_at = batch if leads and list(order) == sorted(order) else len(space)
    space[k_at:k_at] = k_dims
    summed = list(range(k_at, k_at + depth))
    place = [at + depth * (at >= k_at) for at in map(list(order).index, range(len(dims)))]
    left = lhs.broadcast(space, [*place[: batch + len(m_dims)], *summed])
    right = rhs.broadcast(space, [*place[:batch], *summed, *place[batch + len(m_dims) :]])
    return reduce_by("add", left * right, constant(lhs.element, 0), summed, is_window and k <= _LONGEST_INLINE_WINDOW)


def _split_depth(instruction: Instruction) -> Replacement:
    """Cut a long sum into a batch of shorter sums, if the result has too few tiles to share among the threads."""
    lhs, rhs = operands_of(instruction)
    batch, depth = instruction.attributes["batch"], instruction.attributes["depth"]
    k_dims = lhs.dims[-depth:]
    k, axis = math.prod(k_dims), k_dims.index(max(k_dims))
    parts = min(k // _SHORTEST_PART, k_dims[axis], _ENOUGH_RESULTS // instruction.array.size)
    if parts < 2 or "words" in instruction.attributes or "is_part" in instruction.attributes:
        return None
    if "is_prepacked" in instruction.attributes and math.prod(rhs.dims[batch + depth :]) >= _ENOUGH_COLUMNS:
        return None
    parts = next((count for count in range(parts, parts // 2, -1) if k_dims[axis] % count == 0), parts)

    heads, tails = zip(in_parts(lhs, lhs.rank - depth + axis, parts), in_parts(rhs, batch + axis, parts))
    dims = (parts, *instruction.array.dims)
    partial = operation("matmul", lhs.element, dims, *heads, batch=batch + 1, depth=depth, is_part=True)
    total = reduce_by("add", partial, constant(lhs.element, 0), [0])
    if k_dims[axis] % parts:
        total += product(tails[0], tails[1], batch, depth)
    return total


def contiguous_axis(instruction: Instruction) -> int:
    """Return the axis along which an operand's elements are neighbours in memory, looking through transposes."""
    dims, order = instruction.array.dims, list(range(instruction.array.rank))
    while instruction.opcode in ("convert", "transpose"):
        if instruction.opcode == "transpose":
            order = [instruction.attributes["dimensions"][axis] for axis in order]
        instruction = instruction.operands[0]
    return max((axis for axis, size in enumerate(dims) if size > 1), key=order.__getitem__, default=0)


def viewed_array(instruction: Instruction) -> Instruction:
    """Return the array that `instruction` is a view of, or else `instruction` itself."""
    while instruction.opcode in VIEWS:
        instruction = instruction.operands[0]
    return instruction


def is_windows(instruction: Instruction) -> bool:
    while instruction.opcode in VIEWS and instruction.opcode != "windows":
        instruction = instruction.operands[0]
    return instruction.opcode == "windows"


def _transposed_matmul(instruction: Instruction, _: int) -> Replacement:
    """Compute the transpose of AB as B'A', so that the result need not be transposed. Gradients often ask for this."""
    (source,), order = instruction.operands, instruction.attributes["dimensions"]
    if source.opcode != "matmul" or is_windows(source.operands[0]):
        return None
    if "words" in source.attributes or "is_prepacked" in source.attributes:
        return None
    lhs, rhs = operands_of(source)
    batch, depth = source.attributes["batch"], source.attributes["depth"]
    if not batch <= order[-1] < lhs.rank - depth or source.array.dims[order[-1]] <= 4:
        return None
    if lhs.instruction.opcode == "materialize":  # That layout suits only a left operand.
        (lhs,) = operands_of(lhs.instruction)
    left, right, restored = swapped(lhs, rhs, batch, depth)
    return product(left, right, batch, depth, [restored[axis] for axis in order])


DOTS: Rules = {"dot": [_dot], "matmul": [_split_depth]}
TRANSPOSED_PRODUCTS: AbsorbingRules = {"transpose": _transposed_matmul}
