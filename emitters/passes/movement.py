"""Replaces the data movements that would be slow as single kernels."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from emitters.hlo.builder import (
    HloArray,
    concatenate,
    constant,
    elementwise,
    full,
    in_parts,
    instructions,
    operands_of,
    pack,
    tuple_shape,
    unpack,
)
from emitters.hlo.module import Instruction
from emitters.hlo.reducers import identity, operator_of
from emitters.indexing.sizes import floor_power_of_two
from emitters.passes.reductions import reduce_by
from emitters.passes.rewrite import Replacement

_MANY_ROWS = 512
_SHORT_ROWS = range(2, 16)
_SMALLEST_PART = 1 << 14
"""Each copy of a scatter's target must receive this many updates."""
_UPDATES_PER_ELEMENT = 8
"""Each copy must also receive this many updates for each of its elements, to pay for filling and combining it."""
_MOST_PARTS = 32
_SCATTER_AXES = ("update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims")


def join_short_rows_flat(instruction: Instruction) -> Replacement:
    """Join many short rows as flat arrays, so that a loop over the result need not keep the two axes apart."""
    dims = instruction.array.dims
    if instruction.attributes["dimensions"] != (0,) or dims[0] < _MANY_ROWS or math.prod(dims[1:]) not in _SHORT_ROWS:
        return None
    return concatenate([piece.reshape([math.prod(piece.dims)]) for piece in operands_of(instruction)], 0).reshape(dims)


def scatter_in_parts(instruction: Instruction) -> Replacement:
    """Scatter many updates into several copies of a small target, which threads fill separately, and combine those."""
    if len(instruction.operands) != 3 or instruction.attributes["input_batching_dims"]:
        return None
    (target, starts, updates), numbers = operands_of(instruction), instruction.attributes
    opcode = operator_of(instruction.calls[0])
    neutral = identity(opcode, target.element)
    batch_axes = [axis for axis in range(updates.rank) if axis not in numbers["update_window_dims"]]
    if opcode is None or neutral is None or not batch_axes or 0 in target.dims:
        return None
    length, size = updates.dims[batch_axes[0]], math.prod(updates.dims)
    most_parts = size // max(_SMALLEST_PART, _UPDATES_PER_ELEMENT * math.prod(target.dims))
    # A single element takes as long to update as several take to fill, so the first split repays itself sooner.
    if size == math.prod(updates.dims[axis] for axis in batch_axes) >= 2 * max(_SMALLEST_PART, math.prod(target.dims)):
        most_parts = max(most_parts, 2)
    parts = floor_power_of_two(min(most_parts, length, _MOST_PARTS))
    if parts == 1:
        return None

    def scatter(operands: Sequence[HloArray], attributes: Mapping[str, Any]) -> HloArray:
        shape = tuple_shape(operands[:1])
        return unpack(Instruction("scatter", shape, instructions(operands), attributes, instruction.calls))[0]

    starts_batch_axis = 1 if numbers["index_vector_dim"] == 0 else 0
    heads, tails = zip(in_parts(starts, starts_batch_axis, parts), in_parts(updates, batch_axes[0], parts))
    batched = {name: tuple(axis + 1 for axis in numbers[name]) for name in _SCATTER_AXES}
    batched |= {"input_batching_dims": (0,), "scatter_indices_batching_dims": (0,)}
    copies = scatter(
        [full(target.element, (parts, *target.dims), neutral), *heads],
        {**batched, "index_vector_dim": numbers["index_vector_dim"] + 1},
    )
    combined = elementwise(opcode, target, reduce_by(opcode, copies, constant(target.element, neutral), [0]))
    return pack([scatter([combined, *tails], numbers) if length % parts else combined])
