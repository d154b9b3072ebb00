"""Turns a convolution into a `matmul` whose left operand is a view of the padded input's windows.

The view has the dimensions [group, batch, output position..., tap..., feature], and the weights are viewed as
[group, tap..., feature, output feature]. Neither view is ever stored, so there is no im2col copy.
"""

from collections.abc import Iterable, Sequence

from emitters.hlo.builder import HloArray, constant, full, operation
from emitters.hlo.module import ConvolutionDimensions, Instruction, WindowDimension
from emitters.passes.dots import in_arithmetic_type, product
from emitters.passes.rewrite import Replacement, Rules


def _convolution(instruction: Instruction) -> Replacement:
    shape = instruction.array
    if not all(operand.array.size for operand in instruction.operands):
        return full(shape.element, shape.dims, 0)
    image, kernel = in_arithmetic_type(instruction)
    labels: ConvolutionDimensions = instruction.attributes["dim_labels"]
    window: Sequence[WindowDimension] = instruction.attributes["window"]
    feature_groups, batch_groups = (instruction.attributes[f"{kind}_group_count"] for kind in ("feature", "batch"))
    groups, spatial = feature_groups * batch_groups, len(window)
    batch_size, features = shape.dims[labels.output_batch], kernel.dims[labels.kernel_input]
    outputs = shape.dims[labels.output_feature] // groups

    batch_axis, feature_axis, spatial_axes = labels.input_batch, labels.input_feature, labels.input_spatial
    if image.rank - 1 in spatial_axes and outputs > 4 and any(w.low or w.high for w in window):
        # Padding copies the input anyway, so put its features last, which is how an earlier convolution left them.
        image = image.transpose([batch_axis, *spatial_axes, feature_axis])
        batch_axis, feature_axis, spatial_axes = 0, spatial + 1, tuple(range(1, spatial + 1))
    windows = _view(
        _padded(image, dict(zip(spatial_axes, window))),
        [
            (groups, feature_axis, features) if feature_groups > 1 else (groups, batch_axis, batch_size),
            (batch_size, batch_axis, 1),
            *((shape.dims[out], axis, w.stride) for out, axis, w in zip(labels.output_spatial, spatial_axes, window)),
            *((w.size, axis, w.window_dilation) for axis, w in zip(spatial_axes, window)),
            (features, feature_axis, 1),
        ],
    )
    if flipped := [axis for axis, w in zip(labels.kernel_spatial, window) if w.reversed]:
        kernel = kernel.reverse(*flipped)
    weights = _view(
        kernel,
        [
            (groups, labels.kernel_output, outputs),
            *((w.size, axis, 1) for axis, w in zip(labels.kernel_spatial, window)),
            (features, labels.kernel_input, 1),
            (outputs, labels.kernel_output, 1),
        ],
    )
    # The product is [group, batch, spatial..., output]. The group and the output together make the result's feature.
    sources = {labels.output_batch: [1], labels.output_feature: [0, spatial + 2]}
    sources |= {axis: [2 + number] for number, axis in enumerate(labels.output_spatial)}
    order = [source for axis in range(shape.rank) for source in sources[axis]]
    return product(windows, weights, 1, spatial + 1, order).reshape(shape.dims).convert(shape.element)


def _padded(image: HloArray, window: dict[int, WindowDimension]) -> HloArray:
    edges = [window.get(axis, WindowDimension(1)) for axis in range(image.rank)]
    dims = [(size - 1) * w.base_dilation + 1 + w.low + w.high for size, w in zip(image.dims, edges)]
    padding = tuple((w.low, w.high, w.base_dilation - 1) for w in edges)
    return operation("pad", image.element, dims, image, constant(image.element, 0), padding=padding)


def _view(array: HloArray, walks: Iterable[tuple[int, int, int]]) -> HloArray:
    """Return a view with a dimension for each (size, axis, step), which takes `size` steps along that axis."""
    sizes, axes, steps = zip(*walks)
    return operation("windows", array.element, sizes, array, walks=tuple(zip(axes, steps)))


CONVOLUTIONS: Rules = {"convolution": [_convolution]}
