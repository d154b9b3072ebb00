"""The forms that the CPU gives to a layer with many output features, and to the gradient of its filter.

Each function returns the product [group, batch, position..., output feature] of a `Convolution`.
"""

import math

from emitters.cpu.matmul.margins import with_margins
from emitters.cpu.matmul.packed_filters import packed_in_each_call
from emitters.cpu.matmul.parts import part_counts, split_into_parts, sum_of_parts
from emitters.hlo.builder import HloArray, operation
from emitters.indexing.sizes import ceil_div
from emitters.machine import Machine
from emitters.passes.convolutions import Convolution, walked
from emitters.passes.dots import contiguous_axis, materialized, matmul

_MANY_OUTPUTS = 128
"""With this many output features, even an image of a few channels repays a copy that makes its runs longer."""
_ENOUGH_RESULTS = 1 << 19
"""A filter's gradient of this size has enough tasks for the threads. A smaller one is summed in parts."""
_SHORTEST_PART = 1024
"""The fewest terms in each of those parts."""
_SHORTEST_ROW = 8
"""An image with shorter rows is copied with its batch innermost, if that is longer."""


def dense(conv: Convolution, machine: Machine) -> HloArray:
    """Return a convolution with the lanes along its output features, and its image channels last."""
    labels = conv.labels
    order = [labels.input_batch, *labels.input_spatial, labels.input_feature]
    repays_copy = conv.features >= conv.lanes(machine) or (conv.features > 1 and conv.outputs >= _MANY_OUTPUTS)
    image = conv.contiguous_image(order) if repays_copy else conv.padded_image(order)
    weights = packed_in_each_call(conv, machine).weights()
    return with_margins(matmul(conv.windows(image, order), weights, 1, len(conv.window) + 1), conv)


def filter_gradient(conv: Convolution, machine: Machine) -> HloArray:
    """Return the gradient of a dense filter, with the lanes along its output features.

    The sum runs over the pixels, and a register tile needs its left operand contiguous along that. So the image is
    copied with its channels outermost, unless it has them so already.
    """
    labels, rank = conv.labels, len(conv.window)
    errors = conv.weights().move_axis(-2, 1)
    order = [labels.input_batch, labels.input_feature, *labels.input_spatial]
    windows = conv.windows(conv.padded_image(order), order).move_axis(-1, rank + 2)
    if not conv.is_padded and contiguous_axis(conv.image.instruction) == order[-1]:
        return _summed_in_parts(windows, errors, rank + 1)
    if math.prod(windows.dims) <= math.prod(conv.image.dims):
        return _from_disjoint_windows(conv, windows, errors)
    if conv.window[-1].size < min(_SHORTEST_ROW, conv.features):
        order.append(order.pop(1))
    image, lanes = conv.padded_image(order), conv.lanes(machine)
    # Rows of whole vectors are stored with no masks.
    image = materialized(image.pad_to((*image.dims[:-1], ceil_div(image.dims[-1], lanes) * lanes)))
    windows = conv.windows(image, order).move_axis(-1, rank + 2)
    if conv.depth < _SHORTEST_PART and labels.output_batch > max(labels.output_spatial):
        # After so short a sum, a transpose of the result would be a large part of the time, so the taps come first.
        return _summed_in_parts(windows.move_axis(1, rank + 1), errors, rank + 1).move_axis(rank + 1, 1)
    return _summed_in_parts(windows, errors, rank + 1)


def _from_disjoint_windows(conv: Convolution, windows: HloArray, errors: HloArray) -> HloArray:
    """Return a filter's gradient from a copy of the windows, which is no larger than the image and has longer rows."""
    depth = len(conv.window) + 1
    if conv.outputs >= conv.batch_size or math.prod(conv.positions) > 1:
        return _summed_in_parts(_copied(windows), errors, depth)
    # With one tap the two operands are alike, so the narrower one is copied.
    pixels = windows.move_axis(1, -1).reshape((*errors.dims[:-1], conv.batch_size))
    product = _summed_in_parts(_copied(errors.move_axis(-1, 1)), pixels, depth).move_axis(1, -1)
    return product.reshape((conv.groups, conv.batch_size, *conv.positions, conv.outputs))


def _copied(array: HloArray) -> HloArray:
    """Return a stored copy of `array`. It is viewed as windows, so that no later rule exchanges the operands."""
    return walked(materialized(array), [(size, axis, 1) for axis, size in enumerate(array.dims)])


def _summed_in_parts(lhs: HloArray, rhs: HloArray, depth: int) -> HloArray:
    """Return the product of [group, m..., k...] and [group, k..., n], as the sum of enough parts to share out."""
    k_dims, dims = lhs.dims[-depth:], (*lhs.dims[:-depth], rhs.dims[-1])
    counts = part_counts(k_dims, min(math.prod(k_dims) // _SHORTEST_PART, _ENOUGH_RESULTS // math.prod(dims)))
    if math.prod(counts) == 1:
        return matmul(lhs, rhs, 1, depth)
    operands = split_into_parts(lhs, lhs.rank - depth, counts), split_into_parts(rhs, 1, counts)
    batch = len(counts) + 1
    parts = operation("matmul", lhs.element, (*counts, *dims), *operands, batch=batch, depth=depth, is_part=True)
    return sum_of_parts(parts, len(counts))
