"""Rewrite rules that give the CPU's `matmul` the narrow products that it computes faster than a plain reduction would.

Each rule arranges the operands so that the lanes have something long and contiguous to run along. Whatever these rules
leave goes to those in `passes/dots.py` and `passes/convolutions.py`.
"""

import math

from emitters.cpu.matmul.convolutions import dense, filter_gradient
from emitters.cpu.matmul.depthwise import in_lanes
from emitters.cpu.matmul.left_operand import with_packed_left
from emitters.cpu.matmul.packed_filters import is_packed
from emitters.cpu.matmul.prepacking import prepacked_loop
from emitters.cpu.matmul.row_pairs import in_row_pairs
from emitters.cpu.matmul.words import matmul_of_words
from emitters.hlo.builder import HloArray
from emitters.hlo.module import Instruction
from emitters.indexing.sizes import ceil_div
from emitters.machine import Machine
from emitters.passes.convolutions import Convolution
from emitters.passes.dots import (
    contiguous_axis,
    in_matmul_form,
    materialized,
    matmul,
    swapped_matmul,
    viewed_array,
)
from emitters.passes.rewrite import Replacement, Rules

_LEAST_PRODUCTS = 1 << 10
"""A dot of fewer multiplications stays a reduction, which can fuse with its neighbours."""
_LEAST_CONVOLVED = 1 << 14
"""The same for a convolution, which may need further kernels to lay out its image and its result."""
_SHORTEST_DEPTH = 8
_SHORTEST_ROW = 32
"""A matrix with shorter rows times a vector stays a reduction, which folds the sums of several rows together."""
_FEWEST_COLUMNS = 16
_MOST_FUSED_TAPS = 8
"""A filter with at most this many weights is as fast inside its user's loop."""
_FEWEST_PAIRED_ROWS, _LEAST_PAIRED_DEPTH, _LEAST_PAIRED_PRODUCTS = 5, 100, 1 << 23
"""The least height and size of a filter, and the least work, that repay a second kernel for `in_row_pairs`."""
_COPY_CYCLES, _TRANSPOSE_CYCLES = 3, 8
"""The cycles that it takes to copy a vector, and to transpose one."""


def product_rules(machine: Machine) -> Rules:
    def convolution(instruction: Instruction) -> Replacement:
        has_elements = all(operand.array.size for operand in instruction.operands)
        return _Layouts(Convolution(instruction), machine).best() if has_elements else None

    return {"dot": [_narrow_dot], "convolution": [convolution]}


def late_product_rules(machine: Machine) -> Rules:
    """Return the rules that must wait until each `matmul` has been split."""

    def pack_invariant_operands(loop: Instruction) -> Replacement:
        return prepacked_loop(loop, machine)

    def multiply_words(matmul: Instruction) -> Replacement:
        return matmul_of_words(matmul, machine)

    def pack_left(matmul: Instruction) -> Replacement:
        return with_packed_left(matmul, machine)

    return {"while": [pack_invariant_operands], "matmul": [multiply_words, pack_left]}


def _narrow_dot(instruction: Instruction) -> Replacement:
    if not all(operand.array.size for operand in instruction.operands):
        return None
    lhs, rhs, batch, depth = in_matmul_form(instruction)
    batches, k = math.prod(lhs.dims[:batch]), math.prod(lhs.dims[lhs.rank - depth :])
    m, n = math.prod(lhs.dims[batch : lhs.rank - depth]), math.prod(rhs.dims[batch + depth :])
    if batches * m * n * k < _LEAST_PRODUCTS or k <= 2:
        return None
    if m == 1 or n == 1:
        # A matrix that is computed stays in a reduction, which never stores it.
        matrix = (lhs if n == 1 else rhs).instruction
        source = viewed_array(matrix)
        is_given = source.opcode in ("parameter", "constant") and source.array.size == matrix.array.size
        if not is_given or m * n < _FEWEST_COLUMNS or k < _SHORTEST_DEPTH:
            return None
        summed = range(lhs.rank - depth, lhs.rank) if n == 1 else range(batch, batch + depth)
        if k < _SHORTEST_ROW and contiguous_axis(matrix) in summed:
            return None
        swaps = n == 1
    elif n <= 4:
        swaps = contiguous_axis(lhs.instruction) < lhs.rank - depth
        if k < _SHORTEST_DEPTH or (swaps and m < _FEWEST_COLUMNS):
            return None
    else:
        swaps = False
    return (swapped_matmul if swaps else matmul)(lhs, rhs, batch, depth).convert(instruction.array.element)


class _Layouts:
    """Estimates the cycles of a convolution with its lanes along each of three axes, and builds the cheapest.

    The lanes may run along the output features, as in any product. They may run along a row of the output, with the
    weights as the left operand, which suits few output features and channels-first results. Or they may run along a row
    of the window, which suits the gradient of a small filter.
    """

    def __init__(self, conv: Convolution, machine: Machine) -> None:
        self._conv, self._machine, labels = conv, machine, conv.labels
        self._lanes: int = conv.lanes(machine)
        self._is_wide = 2 * conv.outputs > self._lanes
        """Whether the output features fill most of a vector."""
        self._points: int = conv.groups * conv.batch_size * math.prod(conv.positions)
        self._depth: int = conv.depth
        self._image_minor = contiguous_axis(conv.image.instruction)
        self._result_minor = max((axis for axis, size in enumerate(conv.shape.dims) if size > 1), default=0)
        long_axes = [number for number, axis in enumerate(labels.input_spatial) if conv.image.dims[axis] > 1]
        self._row = long_axes[-1] if long_axes else None
        """The number of the spatial dimension that rows run along."""

    def best(self) -> HloArray | None:
        conv, row = self._conv, self._row
        weights = self._depth * conv.outputs
        if row is None or weights <= _MOST_FUSED_TAPS or self._points * weights < _LEAST_CONVOLVED:
            return None
        if conv.has_narrow_groups(self._machine) and self._has_groups_last():
            return in_lanes(conv)  # If that is None, a reduction runs its lanes along the groups too.
        if is_packed(conv, self._machine):
            return conv.result(self._along_features().transpose(conv.result_order))
        options = [
            (self._feature_cycles(row), self._along_features),
            (self._output_row_cycles(row), self._along_output_rows),
            (self._window_row_cycles(row), self._along_window_rows),
        ]
        return conv.result(min(options, key=lambda option: option[0])[1]().transpose(conv.result_order))

    def _has_groups_last(self) -> bool:
        """Return whether a grouped convolution's image, or the other large array, has its channels innermost."""
        conv, labels = self._conv, self._conv.labels
        if conv.group_walk[0] == labels.input_feature:
            return self._image_minor == labels.input_feature or self._result_minor == labels.output_feature
        return (
            self._image_minor == labels.input_batch or contiguous_axis(conv.kernel.instruction) == labels.kernel_output
        )

    def _feature_cycles(self, row: int) -> float:
        conv, labels = self._conv, self._conv.labels
        cycles = self._points * self._depth * max(ceil_div(conv.outputs, self._lanes) / 2, 0.6)
        if self._is_wide and conv.is_filter_gradient:
            return cycles + self._image_cycles(labels.input_spatial[row]) + self._kernel_cycles(labels.kernel_output)
        if self._image_minor == labels.input_feature:  # The schedule may run the lanes along these instead.
            cycles = min(cycles, self._inner_cycles(conv.features))
        minor = labels.input_feature if self._is_wide and conv.features > 1 else self._image_minor
        return cycles + self._image_cycles(minor) + self._result_cycles(labels.output_feature)

    def _output_row_cycles(self, row: int) -> float:
        conv, stride = self._conv, self._conv.window[row].stride
        vectors = self._points // conv.positions[row] * ceil_div(conv.positions[row], self._lanes)
        packing = _COPY_CYCLES + 2 * min(stride, self._lanes) if stride > 1 else 0.6
        cycles = vectors * self._depth * (conv.outputs / 2 + packing)
        labels = conv.labels
        return cycles + self._image_cycles(labels.input_spatial[row]) + self._result_cycles(labels.output_spatial[row])

    def _window_row_cycles(self, row: int) -> float:
        conv, labels = self._conv, self._conv.labels
        if conv.window[row].window_dilation > 1:
            return math.inf
        is_contiguous = contiguous_axis(conv.kernel.instruction) == labels.kernel_spatial[row]
        packing = (
            0 if is_contiguous else math.prod(conv.kernel.dims) * min(conv.outputs * conv.groups, 40) / self._lanes
        )
        layouts = self._image_cycles(labels.input_spatial[row]) + self._result_cycles(labels.output_feature)
        return self._inner_cycles(conv.window[row].size) + packing + layouts

    def _inner_cycles(self, run_length: int) -> float:
        """Return the cycles for summing runs of `run_length` terms with the lanes along them."""
        steps = self._depth // run_length * (ceil_div(run_length, self._lanes) + 0.5)
        return self._points * (steps * (0.6 * self._conv.outputs + 0.6) + 6 * self._conv.outputs + 10)

    def _image_cycles(self, minor: int) -> float:
        """Return the cycles that it takes to pad the image, and to make it contiguous along the axis `minor`."""
        each = _TRANSPOSE_CYCLES if minor != self._image_minor else _COPY_CYCLES * self._conv.is_padded
        return each * math.prod(self._conv.image.dims) / self._lanes

    def _kernel_cycles(self, minor: int) -> float:
        """Return the cycles that it takes to make the kernel contiguous along the axis `minor`."""
        kernel = self._conv.kernel
        return (contiguous_axis(kernel.instruction) != minor) * _TRANSPOSE_CYCLES * math.prod(kernel.dims) / self._lanes

    def _result_cycles(self, minor: int) -> float:
        """Return the cycles that it takes to put in order a product that is contiguous along the axis `minor`."""
        is_in_order = minor == self._result_minor or self._conv.shape.dims[minor] == 1
        return 0 if is_in_order else _TRANSPOSE_CYCLES * self._conv.shape.size / self._lanes

    def _along_features(self) -> HloArray:
        conv, order = self._conv, range(self._conv.image.rank)
        if self._is_wide:
            return (filter_gradient if conv.is_filter_gradient else dense)(conv, self._machine)
        return matmul(conv.windows(conv.padded_image(order), order), conv.weights(), 1, len(conv.window) + 1)

    def _along_window_rows(self) -> HloArray:
        return matmul(self._planar_windows(), self._conv.weights(), 1, len(self._conv.window) + 1)

    def _along_output_rows(self) -> HloArray:
        conv, weights = self._conv, self._conv.weights()
        if self._row and self._gains_from_pairs(self._row - 1):
            return in_row_pairs(conv, self._row - 1)
        # The batch goes first, and the weights are repeated along it, so that the product is laid out channels first.
        repeated = weights.broadcast((conv.batch_size, *weights.dims), range(1, weights.rank + 1))
        return swapped_matmul(self._planar_windows().move_axis(1, 0), repeated, 2, len(conv.window) + 1).move_axis(1, 0)

    def _gains_from_pairs(self, down: int) -> bool:
        conv, w = self._conv, self._conv.window[down]
        is_large = w.size >= _FEWEST_PAIRED_ROWS and self._depth >= _LEAST_PAIRED_DEPTH
        is_dense = w.stride == w.window_dilation == conv.window[down + 1].stride == 1
        return conv.outputs == 1 and is_large and is_dense and self._points * self._depth >= _LEAST_PAIRED_PRODUCTS

    def _planar_windows(self) -> HloArray:
        """Return the windows of an image that is stored with its features first."""
        conv, labels = self._conv, self._conv.labels
        order = [labels.input_batch, labels.input_feature, *labels.input_spatial]
        image = conv.padded_image(order)
        is_ready = not conv.is_padded and self._image_minor == labels.input_spatial[self._row or 0]
        return conv.windows(image if is_ready else materialized(image), order)
