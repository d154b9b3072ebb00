"""Turns a convolution with narrow groups, such as a depthwise one, into the `matmul` that `lanewise.py` schedules.

The lanes run along all the output features, across the groups. Where a group has several, they read the same element of
the image, which is a shuffle. The right operand is always the image, since only that one can be padded as it is read.
"""

import math

from emitters.cpu.matmul.parts import part_counts, split_into_parts, sum_of_parts
from emitters.hlo.builder import HloArray, operation
from emitters.passes.convolutions import Convolution
from emitters.passes.dots import contiguous_axis, materialized

_PART = 256
"""The pixels in each part of a filter's gradient. They stay in cache while the channels take turns."""
_LONGEST_SUM = 2048
"""The schedule adds the terms of a sum one by one, so a longer sum would have too large an error."""


def in_lanes(conv: Convolution) -> HloArray | None:
    """Return the result of a convolution that `has_narrow_groups`, or None if the schedule does not suit it."""
    labels, rank = conv.labels, len(conv.window)
    is_gradient = conv.group_walk[0] == labels.input_batch
    counts = part_counts((conv.features, *(w.size for w in conv.window)), conv.depth // _PART * is_gradient)
    if not conv.image.element.is_float or conv.depth // math.prod(counts) > _LONGEST_SUM:
        return None
    windows = _windows(conv, is_gradient)
    weights = conv.weights().move_axis(-2, 1).move_axis(0, -2)
    weights = weights.reshape((*weights.dims[:-2], conv.groups * conv.outputs))
    if contiguous_axis(conv.kernel.instruction) != labels.kernel_output:
        weights = materialized(weights)
    repeated = weights.broadcast(windows.dims, [*range(rank + 2, windows.rank), rank + 1])
    lhs, rhs = (split_into_parts(operand, rank + 2, counts) for operand in (repeated, windows))
    dims = lhs.dims[: -rank - 1]
    parts = operation(
        "matmul", lhs.element, dims, lhs, rhs, batch=len(dims), depth=rank + 1, is_part=True, is_lanewise=True
    )
    by_group = sum_of_parts(parts, len(counts)).reshape((conv.batch_size, *conv.positions, conv.groups, conv.outputs))
    return conv.result(by_group.move_axis(-2, 0).transpose(conv.result_order))


def _windows(conv: Convolution, is_gradient: bool) -> HloArray:
    """Return the windows as [batch, position..., output feature, input feature, tap...], from a channels-last image."""
    labels, rank = conv.labels, len(conv.window)
    examples = labels.input_feature if is_gradient else labels.input_batch
    order = [examples, *labels.input_spatial, conv.group_walk[0]]
    windows = conv.windows(conv.contiguous_image(order), order).move_axis(-1, rank + 2).move_axis(0, rank + 1)
    leading, summed = windows.dims[: rank + 1], windows.dims[rank + 2 :]
    axes = [axis for axis in range(windows.rank + 1) if axis != rank + 2]
    repeated = windows.broadcast((*leading, conv.groups, conv.outputs, *summed), axes)
    return repeated.reshape((*leading, conv.groups * conv.outputs, *summed))
