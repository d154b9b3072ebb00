"""Expands `select-and-scatter`, the gradient of max pooling, into a `reduce-window` and a `scatter`.

The `reduce-window` runs over the operand's values and their flat positions together, and finds the position that each
window selects. The `scatter` then combines each window's source value into the result at that position.
"""

import math

from emitters.hlo.builder import (
    HloArray,
    computation,
    constant,
    instructions,
    iota,
    operands_of,
    operation,
    unpack,
    where,
)
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import PRED, S32, S64, ArrayShape, TupleShape

# The position that a window holds until it meets an element. Padding is never selected, so a window of nothing but
# padding keeps this position, which the scatter skips as out of bounds.
_NOWHERE = -1


def select_and_scatter(instruction: Instruction) -> Instruction:
    x, source, initial = operands_of(instruction)
    select, scatter = instruction.calls
    size = math.prod(x.dims)
    if size == 0:
        return initial.broadcast_to(x.dims).instruction
    index = S32 if size < 2**31 else S64

    def choose(held: HloArray, held_at: HloArray, candidate: HloArray, candidate_at: HloArray) -> list[HloArray]:
        keep = held_at.ne(_NOWHERE) & operation("call", PRED, (), held, candidate, calls=(select,))
        return [where(keep, held, candidate), where(keep, held_at, candidate_at)]

    selection = Instruction(
        "reduce-window",
        TupleShape((ArrayShape(x.element, source.dims), ArrayShape(index, source.dims))),
        instructions([x, iota(index, [size]).reshape(x.dims), constant(x.element, 0), constant(index, _NOWHERE)]),
        {"window": instruction.attributes["window"]},
        (computation(choose, [x.element, index] * 2),),
    )
    _, positions = unpack(selection)
    scattered = operation(
        "scatter",
        initial.element,
        [size],
        initial.broadcast_to([size]),
        positions[..., None],
        source,
        calls=(scatter,),
        update_window_dims=(),
        inserted_window_dims=(0,),
        scatter_dims_to_operand_dims=(0,),
        input_batching_dims=(),
        scatter_indices_batching_dims=(),
        index_vector_dim=source.rank,
    )
    return scattered.reshape(x.dims).instruction
