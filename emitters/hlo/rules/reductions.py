"""The shape rules of the operations that combine or order many elements: reductions, contractions and sorts."""

import math
from collections.abc import Sequence

from emitters.hlo.module import Instruction, WindowDimension
from emitters.hlo.rules import checks
from emitters.hlo.rules.checks import arrays, axes, expect, one_or_tuple, require, without
from emitters.hlo.shapes import PRED, S32, ArrayShape, ElementType, Shape, TupleShape
from hlokiln.errors import InvalidModule


def _reduced_inputs(instruction: Instruction) -> list[ArrayShape]:
    """Check a reduction's operands and its reducer, and return the shapes of the arrays that it reduces."""
    operands = arrays(instruction)
    require(len(operands) % 2 == 0, "the operands must be the inputs, then an initial value for each")
    inputs, initial = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    checks.same_dims(inputs, "the inputs")
    for value, scalar in zip(initial, checks.scalars(inputs)):
        expect(value, scalar, "the initial value")
    checks.reducer(instruction.calls[0], inputs)
    return inputs


def reduce(instruction: Instruction) -> Shape:
    inputs, dimensions = _reduced_inputs(instruction), instruction.attributes["dimensions"]
    axes(dimensions, inputs[0].rank, "dimensions")
    return one_or_tuple([ArrayShape(shape.element, without(shape.dims, dimensions)) for shape in inputs])


def _window_positions(dims: Sequence[int], window: Sequence[WindowDimension]) -> tuple[int, ...]:
    """Return how many positions `window` takes along each of `dims`, after padding and dilation."""
    checks.one_per_dimension(window, len(dims), "the window")
    positions = []
    for size, dimension in zip(dims, window):
        positive = min(dimension.size, dimension.stride, dimension.window_dilation, dimension.base_dilation) > 0
        require(positive, "a window's sizes, strides and dilations must be positive")
        dilated = (size - 1) * dimension.base_dilation + 1 if size else 0
        padded = dimension.low + dilated + dimension.high
        span = (dimension.size - 1) * dimension.window_dilation + 1
        checks.bounded([*dimension, padded, span], "a size, stride, padding or dilation of the window")
        positions.append(max((padded - span) // dimension.stride + 1, 0))
    checks.bounded([math.prod(dimension.size for dimension in window)], "the number of elements in the window")
    return tuple(positions)


def _pooled_dims(instruction: Instruction, dims: Sequence[int]) -> tuple[int, ...]:
    """Return the dimensions of the result of pooling an array of `dims` with the instruction's window."""
    window = instruction.attributes["window"]
    require(not any(dimension.reversed for dimension in window), "only a convolution's window can be reversed")
    return _window_positions(dims, window)


def reduce_window(instruction: Instruction) -> Shape:
    inputs = _reduced_inputs(instruction)
    dims = _pooled_dims(instruction, inputs[0].dims)
    return one_or_tuple([ArrayShape(shape.element, dims) for shape in inputs])


def scan(instruction: Instruction) -> Shape:
    operands, count = arrays(instruction), instruction.attributes["num_carries"]
    require(0 <= count < len(operands), "num_carries must be in [0, {}), not {}", len(operands), count)
    inputs, carries = operands[: len(operands) - count], operands[len(operands) - count :]
    axis = checks.only_axis(instruction, min(shape.rank for shape in inputs))
    length = inputs[0].dims[axis]
    require(all(shape.dims[axis] == length for shape in inputs), "the inputs differ along dimension {}", axis)
    slices = [ArrayShape(shape.element, without(shape.dims, [axis])) for shape in inputs]
    root = checks.signature(instruction.calls[0], [*slices, *carries])
    if not isinstance(root, TupleShape) or len(root.elements) < count:
        raise InvalidModule("the computation must return a tuple of the outputs and then the carries")
    results = [checks.as_array(shape, "each result of the computation") for shape in root.elements]
    outputs = results[: len(results) - count]
    for result, carry in zip(results[len(outputs) :], carries):
        expect(result, carry, "the next carry")
    require(all(axis <= shape.rank for shape in outputs), "each output must have a dimension {}", axis)
    stacked = [ArrayShape(shape.element, (*shape.dims[:axis], length, *shape.dims[axis:])) for shape in outputs]
    return TupleShape((*stacked, *carries))


def select_and_scatter(instruction: Instruction) -> ArrayShape:
    operand, source, initial = arrays(instruction)
    scalar = ArrayShape(operand.element)
    expect(source, ArrayShape(operand.element, _pooled_dims(instruction, operand.dims)), "the source")
    expect(initial, scalar, "the initial value")
    checks.signature(instruction.calls[0], [scalar, scalar], ArrayShape(PRED))
    checks.reducer(instruction.calls[1], [operand])
    return operand


def _product_type(instruction: Instruction, lhs: ArrayShape, rhs: ArrayShape) -> ElementType:
    """Return the result's element type as written, or the wider of the operands' types if no shape is written."""
    if instruction.shape is None:
        return max(lhs.element, rhs.element, key=lambda element: (element.is_complex, element.is_float, element.bits))
    element = checks.declared(instruction).element
    if lhs.element.is_complex or rhs.element.is_complex:
        message = "the product of {} and {} is complex, so the result cannot be {}"
        require(element.is_complex, message, lhs.element, rhs.element, element)
    return element


def dot(instruction: Instruction) -> ArrayShape:
    (lhs, rhs), attributes = arrays(instruction), instruction.attributes
    free: list[int] = []
    for side, shape in (("lhs", lhs), ("rhs", rhs)):
        named = attributes[f"{side}_batch_dims"] + attributes[f"{side}_contracting_dims"]
        axes(named, shape.rank, f"{side}_batch_dims and {side}_contracting_dims")
        free += without(shape.dims, named)
    for role in ("batch", "contracting"):
        left = [lhs.dims[axis] for axis in attributes[f"lhs_{role}_dims"]]
        right = [rhs.dims[axis] for axis in attributes[f"rhs_{role}_dims"]]
        require(left == right, "the {} dimensions have different sizes: {} and {}", role, left, right)
    batch = [lhs.dims[axis] for axis in attributes["lhs_batch_dims"]]
    return ArrayShape(_product_type(instruction, lhs, rhs), (*batch, *free))


def convolution(instruction: Instruction) -> ArrayShape:
    (lhs, rhs), attributes = arrays(instruction), instruction.attributes
    labels, window = attributes["dim_labels"], attributes["window"]
    require(lhs.rank == rhs.rank, "the input {} and the kernel {} must have the same rank", lhs, rhs)
    output_axes = (labels.output_batch, labels.output_feature, *labels.output_spatial)
    for what, named in (
        ("the input's dim_labels", (labels.input_batch, labels.input_feature, *labels.input_spatial)),
        ("the kernel's dim_labels", (labels.kernel_input, labels.kernel_output, *labels.kernel_spatial)),
        ("the output's dim_labels", output_axes),
    ):
        checks.one_per_dimension(named, lhs.rank, what)
        axes(named, lhs.rank, what)
    positions = _window_positions([lhs.dims[axis] for axis in labels.input_spatial], window)
    taps = [rhs.dims[axis] for axis in labels.kernel_spatial]
    window_sizes = [dimension.size for dimension in window]
    require(window_sizes == taps, "the window's sizes {} must equal the kernel's spatial sizes {}", window_sizes, taps)

    feature_groups, batch_groups = attributes["feature_group_count"], attributes["batch_group_count"]
    batch, features = lhs.dims[labels.input_batch], lhs.dims[labels.input_feature]
    inputs, outputs = rhs.dims[labels.kernel_input], rhs.dims[labels.kernel_output]
    message = "feature_group_count and batch_group_count must be positive, and only one of them may exceed 1"
    require(min(feature_groups, batch_groups) == 1, message)
    groups = feature_groups * batch_groups
    checks.bounded([groups], "the group count")
    message = "the input has {} features, but the kernel takes {} in each of {} groups"
    require(features == inputs * feature_groups, message, features, inputs, feature_groups)
    require(batch % batch_groups == 0, "a batch of {} cannot be split into {} groups", batch, batch_groups)
    require(outputs % groups == 0, "{} output features cannot be split into {} groups", outputs, groups)
    sizes = dict(zip(output_axes, (batch // batch_groups, outputs, *positions)))
    return ArrayShape(_product_type(instruction, lhs, rhs), tuple(sizes[axis] for axis in range(lhs.rank)))


def sort(instruction: Instruction) -> Shape:
    operands = arrays(instruction)
    checks.only_axis(instruction, len(checks.same_dims(operands, "the operands")))
    pairs = [scalar for scalar in checks.scalars(operands) for _ in range(2)]
    checks.signature(instruction.calls[0], pairs, ArrayShape(PRED))
    return one_or_tuple(operands)


def topk(instruction: Instruction) -> Shape:
    (operand,), k = arrays(instruction), instruction.attributes["k"]
    require(operand.rank, "the operand must not be a scalar")
    require(0 <= k <= operand.dims[-1], "k must be in [0, {}], not {}", operand.dims[-1], k)
    require(operand.dims[-1] <= 1 << 31, "the last dimension is too long for s32 indices")
    dims = (*operand.dims[:-1], k)
    return TupleShape((ArrayShape(operand.element, dims), ArrayShape(S32, dims)))
