"""The layout in which a filter is stored if it stays the same from call to call, so that no call has to pack it.

A dense filter is stored as [vector of output features, tap..., input feature, lane], which a register tile reads
in place. A depthwise filter is stored as [tap..., feature]. Neither layout depends on the size of the image.
"""

import math
from collections.abc import Callable

from emitters.hlo.builder import HloArray
from emitters.hlo.module import Instruction
from emitters.indexing.algebra import ZERO, variable_below
from emitters.indexing.footprint import Footprint
from emitters.indexing.sizes import ceil_div
from emitters.machine import Machine
from emitters.passes.convolutions import Convolution
from emitters.passes.dots import viewed_array


def packed_filter(convolution: Instruction, machine: Machine) -> tuple[HloArray, Callable[[HloArray], HloArray]] | None:
    """Return the array to store in place of a convolution's filter, and a function that views it as the filter.

    Both are plain HLO. The result is None if the convolution is no faster with its filter packed.
    """
    kernel = HloArray(convolution.operands[1])
    if machine.is_gpu or kernel.element.is_complex or not all(operand.array.size for operand in convolution.operands):
        return None
    conv = Convolution(convolution)
    labels, lanes = conv.labels, conv.lanes(machine)
    order = [*labels.kernel_spatial, labels.kernel_input, labels.kernel_output]
    ordered, restored = kernel.transpose(order), [order.index(axis) for axis in range(kernel.rank)]
    if conv.is_depthwise:
        is_slow = conv.groups >= lanes and ordered is not kernel
        return (ordered, lambda stored: stored.transpose(restored)) if is_slow else None
    if conv.outputs < lanes or (conv.groups > 1 and conv.outputs % lanes):
        return None
    *depth, outputs = ordered.dims
    vectors = ceil_div(outputs, lanes)

    def view(stored: HloArray) -> HloArray:
        return stored.move_axis(0, -2).reshape((*depth, vectors * lanes))[..., :outputs].transpose(restored)

    return ordered.pad_to((*depth, vectors * lanes)).reshape((*depth, vectors, lanes)).move_axis(-2, 0), view


def is_packed(conv: Convolution, machine: Machine) -> bool:
    """Return whether a convolution's filter is a view of an array that has the dense layout of `packed_filter`."""
    kernel, labels, lanes = conv.kernel.instruction, conv.labels, conv.lanes(machine)
    while kernel.opcode == "convert":
        kernel = kernel.operands[0]
    source, lane = viewed_array(kernel), variable_below(lanes)
    if source is kernel or conv.outputs < lanes or source.array.size < math.prod(conv.kernel.dims):
        return False
    vector = variable_below(ceil_div(conv.groups * conv.outputs, lanes))
    index = [ZERO] * conv.kernel.rank
    index[labels.kernel_output] = vector * lanes + lane
    (position,) = Footprint.of([(kernel, tuple(index))], [source]).loads
    return position == vector * (conv.depth * lanes) + lane
