"""Lays out a large convolution's operands so that `cp.async` can fetch them in whole vectors.

A window's taps overlap those of its neighbours, so they are never aligned. The image therefore has to be contiguous
along its features or its batch, and the filter along its input or output features. Any that is not is copied first.
"""

import math

from emitters.gpu.device import VECTOR_BYTES
from emitters.gpu.narrowing import before_widening
from emitters.hlo.builder import HloArray, instructions, operands_of
from emitters.hlo.module import Instruction
from emitters.indexing.algebra import linearize, variables_for
from emitters.indexing.index_maps import VIEWS
from emitters.indexing.sizes import ceil_div
from emitters.passes.convolutions import Convolution
from emitters.passes.dots import materialized, product
from emitters.passes.rewrite import Replacement

_FEWEST_OUTPUTS = 16
_FEWEST_PRODUCTS = 1 << 24
"""A convolution with fewer multiplications takes less time than the launch of a copy would."""


def in_whole_vectors(instruction: Instruction) -> Replacement:
    if not all(operand.array.size for operand in instruction.operands):
        return None
    conv = Convolution(instruction)
    labels, products = conv.labels, conv.shape.size * conv.features * math.prod(w.size for w in conv.window)
    if conv.outputs < _FEWEST_OUTPUTS or products < _FEWEST_PRODUCTS:
        return None
    width = VECTOR_BYTES // max(before_widening(each.instruction).size for each in (conv.image, conv.kernel))
    sizes = {labels.input_feature: conv.features, labels.input_batch: conv.batch_size}
    contiguous = _contiguous_axis(conv.image)
    fast = contiguous if sizes.get(contiguous, 1) % width == 0 else labels.input_feature
    if sizes[fast] % width:
        # Tensor cores have time to spare for the zeros, as in a first layer with three colours.
        return _with_more_features(instruction, width) if conv.groups == 1 and width > 4 else None

    order = [*(axis for axis in sizes if axis != fast), *labels.input_spatial, fast]
    if fast == contiguous and not conv.is_padded:
        order = list(range(conv.image.rank))
    image = conv.padded_image(order)
    windows, result_order = conv.windows(image if fast == contiguous else materialized(image), order), conv.result_order
    if fast == labels.input_batch:  # As in a filter's gradient. The batch becomes the last axis of the rows.
        axes = [0, *range(2, len(conv.window) + 2), 1, len(conv.window) + 2]
        windows, result_order = windows.move_axis(1, len(conv.window) + 1), [axes.index(axis) for axis in result_order]

    filter_sizes = {labels.kernel_input: conv.features, labels.kernel_output: conv.outputs}
    is_aligned = filter_sizes.get(_contiguous_axis(conv.kernel), 1) % width == 0
    weights = conv.weights() if is_aligned else materialized(conv.weights())
    return conv.result(product(windows, weights, 1, len(conv.window) + 1, result_order))


def _contiguous_axis(operand: HloArray) -> int:
    """Return the axis along which `operand` is contiguous in the array that it is a view of, or -1 if none is."""
    source = operand.instruction
    index = variables = variables_for(operand.dims)
    while source.opcode in VIEWS or source.opcode == "convert":
        source, index = source.operands[0], VIEWS[source.opcode](source, index) if source.opcode in VIEWS else index
    position = linearize(index, source.array.dims)
    return next((axis for axis, at in enumerate(variables) if position.stride(at.as_atom()) == 1), -1)


def _with_more_features(convolution: Instruction, width: int) -> Instruction:
    """Return the convolution with features of zeros added to its image and its filter, up to a multiple of `width`."""

    def padded(array: HloArray, axis: int) -> HloArray:
        return array.pad_to([*array.dims[:axis], ceil_div(array.dims[axis], width) * width, *array.dims[axis + 1 :]])

    labels = convolution.attributes["dim_labels"]
    operands = map(padded, operands_of(convolution), (labels.input_feature, labels.kernel_input))
    return Instruction("convolution", convolution.shape, instructions(operands), convolution.attributes)
