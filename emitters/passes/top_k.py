"""Rebuilds a `topk` from sorts if k is too large for a kernel that inserts into a list."""

import math

from emitters.hlo.builder import HloArray, compare, constant, elementwise, iota, operands_of, operation, pack, sort
from emitters.hlo.module import Instruction
from emitters.hlo.reducers import identity
from emitters.hlo.shapes import ELEMENT_TYPES, S32
from emitters.indexing.sizes import ceil_div, floor_power_of_two
from emitters.passes.reductions import reduce_by
from emitters.passes.rewrite import Replacement, Rules

_LARGEST_SELECTED_K = 128
_LEAST_SELECTED_RATIO = 12
_SMALLEST_GROUP = 8


def _large_top_k(instruction: Instruction) -> Replacement:
    """Sort when k is large, or is a large share of the row, since most elements would then have to be inserted."""
    k, shape = instruction.attributes["k"], instruction.operands[0].array
    if k <= _LARGEST_SELECTED_K and _LEAST_SELECTED_RATIO * k <= shape.dims[-1]:
        return None
    group = floor_power_of_two(math.isqrt(shape.dims[-1] // k))
    if group >= _SMALLEST_GROUP and shape.element.name in ("bf16", "f16", "f32", "f64", "s32", "s64"):
        return _among_best_groups(instruction, group)
    (array,) = operands_of(instruction)
    return pack(_best(array, _positions(array), k, instruction.attributes["largest"]))


def _among_best_groups(instruction: Instruction, group: int) -> Replacement:
    """Cut each row into groups of neighbours, and sort only the k groups that have the best maxima.

    Those hold the k best elements, because each of their maxima goes before every element of any other group.
    """
    (array,), k = operands_of(instruction), instruction.attributes["k"]
    *rows, length = array.dims
    keys = _flipped(array.bitcast(ELEMENT_TYPES[f"s{array.element.bits}"])) if array.element.is_float else array
    keys = keys if instruction.attributes["largest"] else ~keys
    lowest = constant(keys.element, identity("maximum", keys.element) or 0)
    padding = [*[(0, 0, 0)] * len(rows), (0, -length % group, 0)]
    groups = keys.pad(padding, lowest).reshape((*rows, ceil_div(length, group), group))
    maxima = reduce_by("maximum", groups, lowest, [array.rank])
    # In their first order, the chosen groups break ties as the whole row would.
    (chosen,) = sort(_best(maxima, _positions(maxima), k)[1:], len(rows), lambda a, b: a < b)
    candidates = _take(groups, chosen)
    positions = (chosen * group).broadcast(candidates.dims, range(array.rank)) + _positions(candidates)
    _, best = _best(candidates.reshape((*rows, k * group)), positions.reshape((*rows, k * group)), k)
    return pack([_take(array, best), best])


def _flipped(bits: HloArray) -> HloArray:
    """Return signed integers that are in the total order of the floats which have these `bits`."""
    return bits ^ (elementwise("shift-right-arithmetic", bits, bits.element.bits - 1) >> 1)


def _positions(array: HloArray) -> HloArray:
    return iota(S32, array.dims, array.rank - 1)


def _best(array: HloArray, positions: HloArray, k: int, largest: bool = True) -> list[HloArray]:
    """Return the k best elements of each row, and their `positions`."""
    direction, is_float = "GT" if largest else "LT", array.element.is_float
    ordered = sort([array, positions], array.rank - 1, lambda a, b: compare(a, b, direction, total_order=is_float))
    return [result[..., :k] for result in ordered]


def _take(array: HloArray, positions: HloArray) -> HloArray:
    """Index `array` along the last axis of `positions`. The axes before that one are batches."""
    axis = positions.rank - 1
    return operation(
        "gather", array.element, (*positions.dims, *array.dims[axis + 1 :]), array, positions,
        offset_dims=tuple(range(axis + 1, array.rank)), collapsed_slice_dims=(axis,), start_index_map=(axis,),
        operand_batching_dims=tuple(range(axis)), start_indices_batching_dims=tuple(range(axis)),
        index_vector_dim=axis + 1, slice_sizes=(1,) * (axis + 1) + array.dims[axis + 1 :],
    )  # fmt: skip


LARGE_TOP_K: Rules = {"topk": [_large_top_k]}
