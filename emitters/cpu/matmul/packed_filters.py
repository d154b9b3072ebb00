"""The layout in which a filter is stored if it stays the same from call to call, so that no call has to pack it.

A dense filter is stored as [vector of output features, tap..., input feature, lane], which a register tile reads
in place. A depthwise filter is stored as [tap..., input feature, output feature]. Neither depends on the image.
"""

import copy
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from emitters.hlo.builder import HloArray
from emitters.hlo.module import ConvolutionDimensions, Instruction
from emitters.indexing.algebra import ZERO, Index, variables_for
from emitters.indexing.footprint import Footprint
from emitters.indexing.sizes import ceil_div
from emitters.machine import Machine
from emitters.passes.convolutions import Convolution
from emitters.passes.dots import materialized, viewed_array

_LEAST_REPACKED_ELEMENTS = 1 << 16
"""A smaller filter stays in cache while the `matmul` packs it."""

_View: TypeAlias = Callable[[HloArray], HloArray]


def packed_filter(convolution: Instruction, machine: Machine) -> tuple[HloArray, _View] | None:
    """Return the array to store in place of a convolution's filter, and a function that views it as the filter.

    Both are plain HLO. The result is None if the convolution is no faster with its filter packed.
    """
    kernel = HloArray(convolution.operands[1])
    if machine.is_gpu or kernel.element.is_complex or not all(operand.array.size for operand in convolution.operands):
        return None
    conv = Convolution(convolution)
    if conv.has_narrow_groups(machine):
        ordered, restore = _taps_first(kernel, conv.labels)
        return (ordered, restore) if ordered is not kernel else None
    return _dense_layout(kernel, conv.labels, conv.lanes(machine)) if _fills_vectors(conv, machine) else None


def packed_in_each_call(conv: Convolution, machine: Machine) -> Convolution:
    """Return `conv` with its filter packed by a kernel of its own, if the filter is large and has its taps innermost.

    The `matmul` would pack one tap at a time, and so would read each of the filter's cache lines once for every tap.
    """
    labels, index = conv.labels, variables_for(conv.kernel.dims)
    if math.prod(conv.kernel.dims) < _LEAST_REPACKED_ELEMENTS or not _fills_vectors(conv, machine):
        return conv
    position, features = _position(conv, index), (index[labels.kernel_input], index[labels.kernel_output])
    if position is None or is_packed(conv, machine) or any(position.stride(at.as_atom()) == 1 for at in features):
        return conv
    stored, view = _dense_layout(conv.kernel, labels, conv.lanes(machine))
    packed = copy.copy(conv)
    packed.kernel = view(materialized(stored))
    return packed


def is_packed(conv: Convolution, machine: Machine) -> bool:
    """Return whether a convolution's filter is a view of an array that has the dense layout of `packed_filter`."""
    if not _fills_vectors(conv, machine):
        return False
    lanes, index = conv.lanes(machine), [ZERO] * conv.kernel.rank
    vector, lane = variables_for((ceil_div(conv.groups * conv.outputs, lanes), lanes))
    index[conv.labels.kernel_output] = vector * lanes + lane
    return conv.groups * conv.outputs > lanes and _position(conv, index) == vector * (conv.depth * lanes) + lane


def _fills_vectors(conv: Convolution, machine: Machine) -> bool:
    """Return whether there is a vector of output features, and no vector has those of two groups."""
    lanes = conv.lanes(machine)
    return conv.outputs >= lanes and (conv.groups == 1 or conv.outputs % lanes == 0)


def _taps_first(kernel: HloArray, labels: ConvolutionDimensions) -> tuple[HloArray, _View]:
    """Return a filter as [tap..., input feature, output feature], and the function that undoes that."""
    order = [*labels.kernel_spatial, labels.kernel_input, labels.kernel_output]
    return kernel.transpose(order), lambda ordered: ordered.transpose(map(order.index, range(kernel.rank)))


def _dense_layout(kernel: HloArray, labels: ConvolutionDimensions, lanes: int) -> tuple[HloArray, _View]:
    ordered, restore = _taps_first(kernel, labels)
    *depth, outputs = ordered.dims
    vectors = ceil_div(outputs, lanes)

    def view(stored: HloArray) -> HloArray:
        return restore(stored.move_axis(0, -2).reshape((*depth, vectors * lanes))[..., :outputs])

    return ordered.pad_to((*depth, vectors * lanes)).reshape((*depth, vectors, lanes)).move_axis(-2, 0), view


def _position(conv: Convolution, index: Sequence[Index]) -> Index | None:
    """Return where an element of the filter lies in the array that the filter is a view of, if that has any axes."""
    kernel = conv.kernel.instruction
    while kernel.opcode == "convert":
        kernel = kernel.operands[0]
    source = viewed_array(kernel)
    return Footprint.of([(kernel, tuple(index))], [source]).loads[0] if source.array.dims else None
