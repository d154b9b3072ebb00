"""Turns a convolution into a `matmul` of a view of the padded input's windows and a view of the weights.

The windows have the dimensions [group, batch, output position..., tap..., feature], and the weights are viewed as
[group, tap..., feature, output feature]. Neither view is ever stored, so there is no im2col copy.
"""

import math
from collections.abc import Sequence

from emitters.hlo.builder import HloArray, constant, full, operation
from emitters.hlo.module import ConvolutionDimensions, Instruction, WindowDimension
from emitters.machine import Machine
from emitters.passes.dots import contiguous_axis, in_arithmetic_type, materialized, product
from emitters.passes.rewrite import Replacement, Rules


class Convolution:
    """The sizes of a convolution that has no empty operand, and the views that make it a product."""

    def __init__(self, instruction: Instruction) -> None:
        self.shape, attributes = instruction.array, instruction.attributes
        self.image, self.kernel = in_arithmetic_type(instruction)
        self.labels: ConvolutionDimensions = attributes["dim_labels"]
        self.window: Sequence[WindowDimension] = attributes["window"]
        labels = self.labels
        self.groups: int = attributes["feature_group_count"] * attributes["batch_group_count"]
        self.batch_size: int = self.shape.dims[labels.output_batch]
        self.features: int = self.kernel.dims[labels.kernel_input]
        self.outputs: int = self.shape.dims[labels.output_feature] // self.groups
        self.positions: list[int] = [self.shape.dims[axis] for axis in labels.output_spatial]
        self.group_walk = (labels.input_batch, self.batch_size)
        """The axis of the image that the groups divide, and the length of one group along it."""
        if attributes["feature_group_count"] > 1:
            self.group_walk = (labels.input_feature, self.features)

    def lanes(self, machine: Machine) -> int:
        return machine.vector_bytes // self.image.element.size

    @property
    def depth(self) -> int:
        """The number of products in each result."""
        return self.features * math.prod(w.size for w in self.window)

    def has_narrow_groups(self, machine: Machine) -> bool:
        """Return whether a vector of output features holds several whole groups, as in a depthwise convolution."""
        lanes = self.lanes(machine)
        fits = self.outputs < lanes and lanes % self.outputs == 0 and self.group_walk[1] <= 2 * self.outputs
        return fits and self.groups > 1 and 2 * self.groups * self.outputs >= lanes

    @property
    def is_filter_gradient(self) -> bool:
        """Whether the sum runs over the examples of a batch, and the image's channels take the place of the batch.

        That is how the gradient of a filter is written. It is known by the batch of examples being outermost.
        """
        return self.labels.input_feature == 0

    @property
    def is_padded(self) -> bool:
        return any(w.low or w.high or w.base_dilation > 1 for w in self.window)

    def padded_image(self, order: Sequence[int]) -> HloArray:
        """Return the image with its axes in `order`, and with its padding."""
        window = dict(zip(self.labels.input_spatial, self.window))
        edges = [window.get(axis, WindowDimension(1)) for axis in order]
        return padded(self.image.transpose(order), [(w.low, w.high, w.base_dilation - 1) for w in edges])

    def contiguous_image(self, order: Sequence[int]) -> HloArray:
        """Return `padded_image(order)`, as a copy unless the image is contiguous along the last axis of `order`."""
        image = self.padded_image(order)
        return image if contiguous_axis(self.image.instruction) == order[-1] else materialized(image)

    def windows(self, image: HloArray, order: Sequence[int]) -> HloArray:
        """Return the windows of `image`, which is `padded_image(order)`."""
        labels = self.labels
        walks = [
            (self.groups, *self.group_walk),
            (self.batch_size, labels.input_batch, 1),
            *((size, axis, w.stride) for size, axis, w in zip(self.positions, labels.input_spatial, self.window)),
            *((w.size, axis, w.window_dilation) for axis, w in zip(labels.input_spatial, self.window)),
            (self.features, labels.input_feature, 1),
        ]
        return walked(image, [(size, order.index(axis), step) for size, axis, step in walks])

    def weights(self) -> HloArray:
        labels = self.labels
        walks = [
            (self.groups, labels.kernel_output, self.outputs),
            *((w.size, axis, 1) for axis, w in zip(labels.kernel_spatial, self.window)),
            (self.features, labels.kernel_input, 1),
            (self.outputs, labels.kernel_output, 1),
        ]
        flipped = [axis for axis, w in zip(labels.kernel_spatial, self.window) if w.reversed]
        return walked(self.kernel.reverse(*flipped) if flipped else self.kernel, walks)

    @property
    def result_order(self) -> list[int]:
        """The order in which the result has the axes of the product, [group, batch, position..., output feature]."""
        labels = self.labels
        sources = {labels.output_batch: [1], labels.output_feature: [0, len(self.window) + 2]}
        sources |= {axis: [2 + number] for number, axis in enumerate(labels.output_spatial)}
        return [source for axis in range(self.shape.rank) for source in sources[axis]]

    def result(self, ordered: HloArray) -> HloArray:
        """Return the convolution's result, given the product with its axes in `result_order`."""
        return ordered.reshape(self.shape.dims).convert(self.shape.element)


def padded(array: HloArray, padding: Sequence[tuple[int, int, int]]) -> HloArray:
    """Return `array` with zeros before, after and between its elements. `padding` has their numbers for each axis."""
    dims = [low + size + (size - 1) * interior + high for size, (low, high, interior) in zip(array.dims, padding)]
    return operation("pad", array.element, dims, array, constant(array.element, 0), padding=tuple(padding))


def walked(array: HloArray, walks: Sequence[tuple[int, int, int]]) -> HloArray:
    """Return a view with a dimension for each (size, axis, step), which takes `size` steps along that axis."""
    sizes, axes, steps = zip(*walks)
    return operation("windows", array.element, sizes, array, walks=tuple(zip(axes, steps)))


def _convolution(instruction: Instruction) -> Replacement:
    if not all(operand.array.size for operand in instruction.operands):
        return full(instruction.array.element, instruction.array.dims, 0)
    conv = Convolution(instruction)
    labels, order = conv.labels, list(range(conv.image.rank))
    if order[-1] in labels.input_spatial and conv.outputs > 4 and conv.is_padded:
        # Padding copies the input anyway, so put its features last, which is how an earlier convolution left them.
        order = [labels.input_batch, *labels.input_spatial, labels.input_feature]
    windows = conv.windows(conv.padded_image(order), order)
    return conv.result(product(windows, conv.weights(), 1, len(conv.window) + 1, conv.result_order))


CONVOLUTIONS: Rules = {"convolution": [_convolution]}
