"""Chooses the form of each reduction: widened, split in two levels, or a prefix scan.

Afterwards a `reduce` has three more attributes:

- `inline` says that it is short enough to be a loop inside its user.
- `repeatable` says that its initial values may seed every accumulator. Otherwise they are applied once, at the end,
  and the first level of a split reduction has no initial values at all.
- `order_by` is the number of an operand that holds each element's position, as in an argmax, or None.
"""

import math
from collections.abc import Sequence
from typing import Any

from emitters.hlo.builder import (
    HloArray,
    concatenate,
    constant,
    instructions,
    operands_of,
    operation,
    pack,
    tuple_shape,
    unpack,
)
from emitters.hlo.module import Computation, Instruction, WindowDimension
from emitters.hlo.reducers import identity, is_repeatable, mirrored, operator_of, reducer_of, scalar_of
from emitters.hlo.shapes import F32, F64, ArrayShape, ElementType, TupleShape
from emitters.passes.rewrite import Replacement, Rules
from emitters.passes.windows import split_window, sum_over_interior_padding

_LONGEST_INLINE = 4
"""A reduction of at most this many elements is computed inside its user."""
# How many elements the first level of a split reduces at a time, along a row and down a column. Blocks bound the
# rounding error and give the threads their shares. They depend on the shape alone, and so does the result.
_ROW_BLOCK = 16384
_COLUMN_BLOCK = 64
_CACHED_ELEMENTS = 1 << 17
_FEWEST_CACHED_ROWS = 8
_ARITHMETIC = frozenset({"add", "divide", "fma", "multiply", "negate", "select", "subtract"})
_FEWEST_COLUMNS = 16
"""With this many columns, the lanes run across the columns rather than along the reduction."""
_LONGEST_NARROW_SCAN = 1024
"""A running f32 sum of more steps is kept in f64, so that its error stays small."""


def reduce_by(opcode: str, array: HloArray, initial: HloArray, axes: Sequence[int], inline: bool = False) -> HloArray:
    """Return the reduction of `array` along `axes` by a binary opcode."""
    reducer = reducer_of(opcode, array.element)
    return _reduce([array], [initial], axes, reducer, **({"inline": True} if inline else {}))[0]


def _reduce(
    arrays: Sequence[HloArray],
    initial: Sequence[HloArray],
    axes: Sequence[int],
    reducer: Computation,
    **attributes: Any,
) -> list[HloArray]:
    dims = tuple(size for axis, size in enumerate(arrays[0].dims) if axis not in axes)
    shape = TupleShape(tuple(ArrayShape(array.element, dims) for array in arrays))
    attributes["dimensions"] = tuple(sorted(axes))
    return unpack(Instruction("reduce", shape, instructions([*arrays, *initial]), attributes, (reducer,)))


def _arrays_and_initial(instruction: Instruction) -> tuple[list[HloArray], list[HloArray]]:
    operands, count = operands_of(instruction), len(instruction.calls[0].root.operands)
    return operands[:count], operands[count:]


def _summed_in(instruction: Instruction, wide: ElementType) -> Instruction:
    """Return the same sum computed in the type `wide`, and rounded once at the end."""
    (array,), (initial,) = _arrays_and_initial(instruction)
    (result,) = unpack(instruction)
    number = scalar_of(initial)
    operands = array.convert(wide), initial.convert(wide) if number is None else constant(wide, number)
    shape = TupleShape((ArrayShape(wide, result.dims),))
    total = Instruction(
        instruction.opcode, shape, instructions(operands), instruction.attributes, (reducer_of("add", wide),)
    )
    return pack([unpack(total)[0].convert(array.element)])


def _widen_sum(instruction: Instruction) -> Replacement:
    element = instruction.operands[0].array.element
    is_narrow_sum = element.is_float and element.bits < 32 and operator_of(instruction.calls[0]) == "add"
    return _summed_in(instruction, F32) if is_narrow_sum else None


def _classify(instruction: Instruction) -> Replacement:
    """Give a `reduce` the three attributes that the top of this file describes."""
    if "repeatable" in instruction.attributes or not instruction.operands[0].array.size:
        return None
    arrays, initial = _arrays_and_initial(instruction)
    (reducer,), axes = instruction.calls, instruction.attributes["dimensions"]
    extent = math.prod(arrays[0].dims[axis] for axis in axes)
    positions = [number for number, array in enumerate(arrays) if _iota_axis(array.instruction) in axes]
    return pack(
        _reduce(
            arrays,
            initial,
            axes,
            reducer,
            inline=extent <= _LONGEST_INLINE or instruction.attributes.get("inline", False),
            repeatable=is_repeatable(operator_of(reducer), initial[0].instruction),
            order_by=positions[0] if positions and len(arrays) > 1 and len(axes) == 1 else None,
        )
    )


def _iota_axis(instruction: Instruction) -> int | None:
    """Return the axis along which an array counts its own positions, if it does."""
    if instruction.opcode == "broadcast" and (axis := _iota_axis(instruction.operands[0])) is not None:
        return int(instruction.attributes["dimensions"][axis])
    if instruction.opcode != "iota" or not instruction.array.element.is_integer:
        return None
    axis = int(instruction.attributes["iota_dimension"])
    wraps_around = instruction.array.dims[axis] > 1 << (instruction.array.element.bits - 1)
    return None if wraps_around else axis


def _split(instruction: Instruction) -> Replacement:
    """Split a long reduction into a first level, which reduces blocks, and a second, which reduces their results."""
    arrays, initial = _arrays_and_initial(instruction)
    (reducer,), attributes = instruction.calls, instruction.attributes
    dims, axes = arrays[0].dims, sorted(attributes["dimensions"])
    if 0 in dims or attributes["inline"]:
        return None
    if math.prod(dims[axis] for axis in axes) <= _LONGEST_INLINE:  # A split can leave a level this short.
        return pack(_reduce(arrays, initial, axes, reducer, **{**attributes, "inline": True}))
    block = _block_size(dims, axes)
    if block is None:
        return None

    # A block covers the last few reduced axes whole, and `size` steps along the axis before them.
    inner = [axes.pop()]
    while math.prod(dims[axis] for axis in inner) <= block:
        inner.insert(0, axes.pop())
    axis, length = inner[0], dims[inner[0]]
    size = _divisor_near(max(1, block // math.prod(dims[axis] for axis in inner[1:])), length)
    if axis == 0 and len(inner) == 1 and arrays[0].instruction.opcode in _ARITHMETIC:
        size = _cached_rows(dims, size)

    def blocks(parts: Sequence[HloArray], size: int) -> list[HloArray]:
        split = [*dims[:axis], parts[0].dims[axis] // size, size, *dims[axis + 1 :]]
        seed = initial if attributes["repeatable"] else []
        return _reduce([part.reshape(split) for part in parts], seed, [at + 1 for at in inner], reducer, **attributes)

    whole, neutral = length - length % size, identity(operator_of(reducer), arrays[0].element)
    if whole == length:
        partial = blocks(arrays, size)
    elif neutral is not None:
        padding = tuple((0, -length % size * (at == axis), 0) for at in range(len(dims)))
        padded = [extent + high for extent, (_, high, _) in zip(dims, padding)]
        filler = constant(arrays[0].element, neutral)
        partial = blocks([operation("pad", filler.element, padded, arrays[0], filler, padding=padding)], size)
    else:
        before = (slice(None),) * axis
        head = blocks([array[(*before, slice(whole))] for array in arrays], size)
        tail = blocks([array[(*before, slice(whole, None))] for array in arrays], length - whole)
        partial = [concatenate(pair, axis) for pair in zip(head, tail)]
    return pack(_reduce(partial, initial, [*axes, axis], reducer, **attributes))


def _block_size(dims: Sequence[int], axes: Sequence[int]) -> int | None:
    """Return how many elements each block of the first level should reduce, or None if one level will do."""
    extent = math.prod(dims[axis] for axis in axes)
    last_reduced = max(axis for axis in axes if dims[axis] > 1)
    if math.prod(dims[last_reduced + 1 :]) < _FEWEST_COLUMNS:
        return _ROW_BLOCK if extent > 4 * _ROW_BLOCK else None
    outputs = math.prod(dims) // extent
    is_wide_or_small = outputs >= 4096 or outputs * extent <= 1 << 16
    if extent <= (1024 if is_wide_or_small else 4 * _COLUMN_BLOCK):
        return None
    block = max(_COLUMN_BLOCK, min(math.isqrt(extent), 1024), 8192 // outputs)
    return block if extent > 2 * block else None


def _cached_rows(dims: Sequence[int], size: int) -> int:
    """Return a number of rows up to `size` that stay in cache together, or `size` if there is no such divisor.

    Such a block can be reduced in the kernel that computes it. The gradient of a pairwise sum adds up both the rows and
    the columns of one array, which then never has to be stored.
    """
    most = min(size, _CACHED_ELEMENTS // math.prod(dims[1:]))
    return next((rows for rows in range(most, _FEWEST_CACHED_ROWS - 1, -1) if dims[0] % rows == 0), size)


def _divisor_near(goal: int, length: int) -> int:
    """Return a divisor of `length` near `goal`, preferably a whole number of vectors; or `goal` if there is none."""
    divisors = (size for size in range(goal // 2 + 1, 2 * goal) if length % size == 0)
    return min(divisors, default=goal, key=lambda size: (size % 16 > 0, abs(size - goal)))


def _whole_windows(instruction: Instruction) -> Replacement:
    """Turn a window that spans whole dimensions, as in global pooling, into a plain reduction."""
    (arrays, initial), window = _arrays_and_initial(instruction), instruction.attributes["window"]
    axes = [axis for axis, w in enumerate(window) if w != WindowDimension(1)]
    spans = all(window[axis]._replace(stride=1) == WindowDimension(arrays[0].dims[axis]) for axis in axes)
    # A reducer that is not one simple operator may rely on the order in which a window is visited.
    if not spans or not operator_of(instruction.calls[0]) or 0 in arrays[0].dims:
        return None
    return pack([_reduce(arrays, initial, axes, instruction.calls[0])[0].reshape(unpack(instruction)[0].dims)])


def _cumulative(instruction: Instruction) -> Replacement:
    """Turn a window that reaches back to the start, or on to the end, into a scan, which takes only linear work."""
    (arrays, initial), window = _arrays_and_initial(instruction), instruction.attributes["window"]
    axes = [axis for axis, w in enumerate(window) if w != WindowDimension(1)]
    if len(axes) != 1 or 0 in arrays[0].dims:
        return None
    (axis,), length = axes, arrays[0].dims[axes[0]]
    is_backward = window[axis] == WindowDimension(length, high=length - 1)
    if window[axis] != WindowDimension(length, low=length - 1) and not is_backward:
        return None
    flipped = [array.reverse(axis) for array in arrays] if is_backward else arrays
    reducer = mirrored(instruction.calls[0]) if is_backward else instruction.calls[0]
    operands = instructions([*flipped, *initial])
    results = unpack(Instruction("prefix-scan", tuple_shape(arrays), operands, {"axis": axis}, (reducer,)))
    return pack([result.reverse(axis) for result in results] if is_backward else results)


def _widen_long_scan(instruction: Instruction) -> Replacement:
    shape, axis = instruction.operands[0].array, instruction.attributes["axis"]
    # Along the last dimension, a whole vector is summed pairwise before it meets the running total.
    steps = shape.dims[axis] // (8 if math.prod(shape.dims[axis + 1 :]) == 1 else 1)
    is_long_sum = shape.element is F32 and steps > _LONGEST_NARROW_SCAN and operator_of(instruction.calls[0]) == "add"
    return _summed_in(instruction, F64) if is_long_sum else None


REDUCTIONS: Rules = {
    "prefix-scan": [_widen_long_scan],
    "reduce": [_widen_sum, _classify, _split],
    "reduce-window": [_widen_sum, _whole_windows, _cumulative, sum_over_interior_padding, split_window],
}
