"""The forms that the CPU gives to the layers of a channels-last network, and to the gradients of their filters.

Each function returns the product [group, batch, position..., output feature] of a `Convolution`.
"""

import math

from emitters.cpu.matmul.margins import with_margins
from emitters.cpu.matmul.packed_filters import packed_in_each_call
from emitters.hlo.builder import HloArray, constant, operation
from emitters.indexing.sizes import ceil_div
from emitters.machine import Machine
from emitters.passes.convolutions import Convolution, walked
from emitters.passes.dots import contiguous_axis, materialized, matmul
from emitters.passes.reductions import reduce_by

_ENOUGH_RESULTS = 1 << 19
"""A filter's gradient of this size has enough tasks for the threads. A smaller one is summed in parts."""
_SHORTEST_PART = 1024
_LANEWISE_PART = 256
"""The pixels in each part of a depthwise filter's gradient. They stay in cache while the channels take turns."""
_SHORTEST_ROW = 8
"""An image with shorter rows is copied with its batch innermost, if that is longer."""


def dense(conv: Convolution, machine: Machine) -> HloArray:
    """Return a convolution with the lanes along its output features, and its image channels last."""
    labels = conv.labels
    order = [labels.input_batch, *labels.input_spatial, labels.input_feature]
    image = _stored(conv, order) if conv.features >= conv.lanes(machine) else conv.padded_image(order)
    weights = packed_in_each_call(conv, machine).weights()
    return with_margins(matmul(conv.windows(image, order), weights, 1, len(conv.window) + 1), conv)


def depthwise(conv: Convolution) -> HloArray:
    """Return a depthwise convolution as a lanewise `matmul`."""
    labels, rank = conv.labels, len(conv.window)
    order = [labels.input_batch, *labels.input_spatial, labels.input_feature]
    windows = conv.windows(_stored(conv, order), order)[..., 0].move_axis(0, rank + 1)
    weights = conv.weights()[..., 0, 0].move_axis(0, -1)
    if contiguous_axis(conv.kernel.instruction) != labels.kernel_output:
        weights = materialized(weights)
    repeated = weights.broadcast(windows.dims, [*range(rank + 2, 2 * rank + 2), rank + 1])
    return _lanewise(repeated, windows, rank).move_axis(-1, 0)[..., None]


def depthwise_filter_gradient(conv: Convolution) -> HloArray:
    """Return the gradient of a depthwise filter as a lanewise `matmul`, whose sums are split into parts."""
    labels, rank = conv.labels, len(conv.window)
    order = [labels.input_feature, *labels.input_spatial, labels.input_batch]
    windows = conv.windows(_stored(conv, order), order)[:, 0].move_axis(0, rank).move_axis(-1, rank + 1)
    errors = conv.weights()[..., 0].move_axis(-1, 1).move_axis(0, -1)
    if contiguous_axis(conv.kernel.instruction) != labels.kernel_output:
        errors = materialized(errors)
    repeated = errors.broadcast(windows.dims, [*range(rank + 1, 2 * rank + 2), rank])
    counts = _part_counts(errors.dims[:-1], math.prod(errors.dims[:-1]) // _LANEWISE_PART)
    lhs, rhs = (_in_parts(operand, rank + 1, counts) for operand in (repeated, windows))
    return _sum_of_parts(_lanewise(lhs, rhs, rank + 1), len(counts)).move_axis(-1, 0)[:, None, ..., None]


def _stored(conv: Convolution, order: list[int]) -> HloArray:
    """Return the padded image, in such a way that it is contiguous along the last axis of `order`."""
    image = conv.padded_image(order)
    return image if contiguous_axis(conv.image.instruction) == order[-1] else materialized(image)


def _lanewise(lhs: HloArray, rhs: HloArray, depth: int) -> HloArray:
    dims = lhs.dims[:-depth]
    return operation(
        "matmul", lhs.element, dims, lhs, rhs, batch=len(dims), depth=depth, is_part=True, is_lanewise=True
    )


def filter_gradient(conv: Convolution, machine: Machine) -> HloArray:
    """Return the gradient of a dense filter, with the lanes along its output features.

    The sum runs over the pixels, and a register tile needs its left operand contiguous along that. So the image is
    copied with its channels outermost.
    """
    labels, rank, lanes = conv.labels, len(conv.window), conv.lanes(machine)
    errors = conv.weights().move_axis(-2, 1)
    order = [labels.input_batch, labels.input_feature, *labels.input_spatial]
    if conv.groups * conv.batch_size * math.prod(conv.positions) * conv.depth <= math.prod(conv.image.dims):
        # The windows do not overlap, so a copy of them is no larger than one of the image, and has longer rows.
        windows = conv.windows(conv.padded_image(order), order).move_axis(-1, rank + 2)
        if conv.outputs >= conv.batch_size or math.prod(conv.positions) > 1:
            return _summed_in_parts(_copied(windows), errors, rank + 1)
        # With one tap the two operands are alike, so the narrower one is copied.
        pixels = windows.move_axis(1, -1).reshape((*errors.dims[:-1], conv.batch_size))
        product = _summed_in_parts(_copied(errors.move_axis(-1, 1)), pixels, rank + 1).move_axis(1, -1)
        return product.reshape((conv.groups, conv.batch_size, *conv.positions, conv.outputs))
    if conv.window[-1].size < min(_SHORTEST_ROW, conv.features):
        order.append(order.pop(1))
    image = conv.padded_image(order)
    if conv.is_padded or contiguous_axis(conv.image.instruction) != order[-1]:
        # Rows of whole vectors are stored with no masks.
        image = materialized(image.pad_to((*image.dims[:-1], ceil_div(image.dims[-1], lanes) * lanes)))
    return _summed_in_parts(conv.windows(image, order).move_axis(-1, rank + 2), errors, rank + 1)


def _copied(array: HloArray) -> HloArray:
    """Return a stored copy of `array`. It is viewed as windows, so that no later rule exchanges the operands."""
    return walked(materialized(array), [(size, axis, 1) for axis, size in enumerate(array.dims)])


def _summed_in_parts(lhs: HloArray, rhs: HloArray, depth: int) -> HloArray:
    """Return the product of [group, m..., k...] and [group, k..., n], as the sum of enough parts to share out."""
    k_dims, dims = lhs.dims[-depth:], (*lhs.dims[:-depth], rhs.dims[-1])
    counts = _part_counts(k_dims, min(math.prod(k_dims) // _SHORTEST_PART, _ENOUGH_RESULTS // math.prod(dims)))
    operands = _in_parts(lhs, lhs.rank - depth, counts), _in_parts(rhs, 1, counts)
    batch = len(counts) + 1
    parts = operation("matmul", lhs.element, (*counts, *dims), *operands, batch=batch, depth=depth, is_part=True)
    return _sum_of_parts(parts, len(counts))


def _part_counts(dims: tuple[int, ...], most: int) -> list[int]:
    """Return into how many equal parts to cut each of the leading `dims`, to make at most `most` parts in all."""
    counts: list[int] = []
    for size in dims:
        counts.append(max(count for count in range(1, max(1, min(size, most)) + 1) if size % count == 0))
        most //= counts[-1]
    return counts


def _in_parts(array: HloArray, axis: int, counts: list[int]) -> HloArray:
    """Cut the axes from `axis` on into `counts` of parts, and put the axes that count the parts first."""
    end = axis + len(counts)
    halves = [half for size, count in zip(array.dims[axis:], counts) for half in (count, size // count)]
    split = array.reshape((*array.dims[:axis], *halves, *array.dims[end:]))
    counting = range(axis, axis + len(halves), 2)
    return split.transpose([*counting, *(at for at in range(split.rank) if at not in counting)])


def _sum_of_parts(parts: HloArray, rank: int) -> HloArray:
    stacked = parts.reshape((math.prod(parts.dims[:rank]), *parts.dims[rank:]))
    return reduce_by("add", stacked, constant(parts.element, 0), [0]) if stacked.dims[0] > 1 else stacked[0]
