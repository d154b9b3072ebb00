"""Expands `select-and-scatter`, the gradient of max pooling, into a `reduce-window` and a `scatter`.

The `reduce-window` runs over the operand's values and their flat positions together, and finds the position that each
window selects. The `scatter` then combines each window's source value into the result at that position.

Where each element lies in only a few windows, the `scatter` is turned around: each element asks those windows whether
they selected it. That is elementwise, so it runs in lanes and on every thread.
"""

import itertools
import math
from collections.abc import Sequence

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
from emitters.hlo.module import Instruction, WindowDimension
from emitters.hlo.shapes import PRED, S32, S64, ArrayShape, TupleShape
from emitters.indexing.sizes import ceil_div

# The position that a window holds until it meets an element. Padding is never selected, so a window of nothing but
# padding keeps this position, which the scatter skips as out of bounds.
_NOWHERE = -1
_MOST_WINDOWS_ASKED = 9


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

    own, window = iota(index, [size]).reshape(x.dims), instruction.attributes["window"]
    selection = Instruction(
        "reduce-window",
        TupleShape((ArrayShape(x.element, source.dims), ArrayShape(index, source.dims))),
        instructions([x, own, constant(x.element, 0), constant(index, _NOWHERE)]),
        {"window": window},
        (computation(choose, [x.element, index] * 2),),
    )
    _, positions = unpack(selection)
    overlaps = [ceil_div(w.size, w.stride) for w in window]
    is_dilated = any(w.base_dilation > 1 or w.window_dilation > 1 for w in window)
    if math.prod(overlaps) <= _MOST_WINDOWS_ASKED and not is_dilated and 0 not in source.dims:
        result = initial.broadcast_to(x.dims)
        for back in itertools.product(*(reversed(range(count)) for count in overlaps)):
            selected = _spread(positions, constant(index, _NOWHERE), window, back, x.dims)
            value = _spread(source, initial, window, back, x.dims)
            combined = operation("map", result.element, x.dims, result, value, calls=(scatter,))
            result = where(selected.eq(own), combined, result)
        return result.instruction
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


def _spread(
    array: HloArray, filler: HloArray, window: Sequence[WindowDimension], back: Sequence[int], dims: Sequence[int]
) -> HloArray:
    """Give each element of `dims` the entry in `array` of the window that lies `back` from the last to start by it."""
    strided = [size for count, w in zip(array.dims, window) for size in (count, w.stride)]
    repeated = array.broadcast(strided, range(0, len(strided), 2)).reshape(
        map(math.prod, zip(strided[::2], strided[1::2]))
    )
    lows = [steps * w.stride - w.low for steps, w in zip(back, window)]
    padding = tuple((low, size - low - length, 0) for low, size, length in zip(lows, dims, repeated.dims))
    return operation("pad", array.element, dims, repeated, filler, padding=padding)
