"""Rewrites a convolution of a dilated input, such as a transposed convolution, so that it multiplies no inserted zeros.

Along a dilated axis, the taps that land on real elements repeat with a period of a few outputs. The outputs at one
*phase* of that period are an ordinary convolution of the undilated input with a subset of the taps:

    input       a . b . c . d           with the taps p q r, phase 0 is   a p + b r,   b p + c r,   ...
                                        and phase 1 is                    b q,         c q,         ...

Consecutive phases that read the same inputs form a *family*, and are computed together as further output features. A
window whose size is a multiple of the dilation has one family. No family's taps are padded with zeros to match
another's, since an infinite input would then reach outputs whose windows do not hold it.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from emitters.hlo.builder import HloArray, concatenate, full, operation
from emitters.hlo.module import Instruction, WindowDimension
from emitters.indexing.sizes import ceil_div
from emitters.passes.convolutions import Convolution, padded, walked
from emitters.passes.rewrite import Replacement, Rules

_MOST_CONVOLUTIONS = 16
_LONGEST_PERIOD = 32
_LEAST_SAVING = 1 << 18
"""Each convolution that the rewrite makes must save this many multiplications, to be worth a kernel."""
_FAMILY_COST = 0.1
"""The share of the time that each further family along an axis is taken to add."""


class _Family(NamedTuple):
    """Consecutive phases along one axis, whose windows have the same size and start at the same input."""

    first_taps: list[int]
    """For each phase, the first tap that lands on a real element. They fall by equal steps."""
    taps: int
    start: int
    """The input element at which the first window starts. It is negative in the padding."""


class _Axis(NamedTuple):
    """How one spatial axis is computed: as `periods` of every phase, less the first `skipped` outputs."""

    families: list[_Family]
    periods: int
    skipped: int
    tap_step: int
    """The distance in the kernel between the taps of one phase."""
    stride: int
    window_dilation: int
    """The stride and the dilation of the families' windows."""

    def reach(self, family: _Family) -> int:
        """Return the length of the input that a family reads."""
        return (self.periods - 1) * self.stride + (family.taps - 1) * self.window_dilation + 1


def _plan_axis(w: WindowDimension, outputs: int) -> _Axis:
    """Return the cheapest plan for an axis. Starting a few outputs early can make its phases one family."""
    period, tap_step = (w.base_dilation // math.gcd(w.base_dilation, step) for step in (w.stride, w.window_dilation))

    def plan(skipped: int) -> _Axis:
        families: list[_Family] = []
        for phase in range(period):
            corner = (phase - skipped) * w.stride - w.low
            first = next(
                (t for t in range(tap_step) if (corner + t * w.window_dilation) % w.base_dilation == 0), w.size
            )
            taps = len(range(first, w.size, tap_step))
            start = (corner + first * w.window_dilation) // w.base_dilation if taps else 0
            if not families or families[-1][1:] != (taps, start):
                families.append(_Family([], taps, start))
            families[-1].first_taps.append(first)
        steps = period * w.stride // w.base_dilation, tap_step * w.window_dilation // w.base_dilation
        return _Axis(families, ceil_div(skipped + outputs, period), skipped, tap_step, *steps)

    return min(map(plan, range(period)), key=lambda axis: axis.periods * (1 + _FAMILY_COST * len(axis.families)))


def _undilated(instruction: Instruction) -> Replacement:
    dilations = [w.base_dilation for w in instruction.attributes["window"]]
    if not 1 < max(dilations, default=1) <= _LONGEST_PERIOD or not all(x.array.size for x in instruction.operands):
        return None
    conv = Convolution(instruction)
    axes = list(map(_plan_axis, conv.window, conv.positions))
    count = math.prod(sum(family.taps > 0 for family in axis.families) for axis in axes)
    before = math.prod(size * w.size for size, w in zip(conv.positions, conv.window))
    after = math.prod(axis.periods * sum(len(f.first_taps) * f.taps for f in axis.families) for axis in axes)
    saving = (before - after) * conv.batch_size * conv.groups * conv.features * conv.outputs
    if not 0 < count <= _MOST_CONVOLUTIONS or saving < count * _LEAST_SAVING:
        return None
    return _Phases(instruction, conv, axes).result()


class _Phases:
    """Builds a convolution for each choice of one family along every axis, and interleaves their results."""

    def __init__(self, instruction: Instruction, conv: Convolution, axes: Sequence[_Axis]) -> None:
        self._attributes, self._conv, self._axes = instruction.attributes, conv, axes
        padding = [(0, 0, 0)] * conv.image.rank
        for at, axis in zip(conv.labels.input_spatial, axes):
            spans = [(family.start, family.start + axis.reach(family)) for family in axis.families if family.taps]
            padding[at] = (max(0, -min(spans)[0]), max(0, *(end - conv.image.dims[at] for _, end in spans)), 0)
        self._image, self._lows = padded(conv.image, padding), [low for low, _, _ in padding]

    def result(self) -> HloArray:
        conv, labels, rank = self._conv, self._conv.labels, len(self._axes)
        phases = self._joined([])
        sources = {labels.output_batch: [0], labels.output_feature: [rank + 1, 2 * rank + 2]}
        sources |= {at: [1 + number, rank + 2 + number] for number, at in enumerate(labels.output_spatial)}
        groups = [sources[at] for at in range(rank + 2)]
        merged = [math.prod(phases.dims[source] for source in group) for group in groups]
        wanted = [slice(None)] * (rank + 2)
        for at, axis, size in zip(labels.output_spatial, self._axes, conv.positions):
            wanted[at] = slice(axis.skipped, axis.skipped + size)
        return conv.result(phases.transpose(itertools.chain(*groups)).reshape(merged)[tuple(wanted)])

    def _joined(self, families: list[_Family]) -> HloArray:
        """Return [batch, period..., group, phase..., output feature] for given `families` along the first axes."""
        conv, rank = self._conv, len(self._axes)
        if len(families) < rank:
            pieces = [self._joined([*families, family]) for family in self._axes[len(families)].families]
            return concatenate(pieces, rank + 2 + len(families))
        periods, phases = [axis.periods for axis in self._axes], [len(family.first_taps) for family in families]
        dims = (conv.batch_size, *periods, conv.groups, *phases, conv.outputs)
        if not all(family.taps for family in families):
            return full(conv.image.element, dims, 0)
        return self._convolved(families).reshape(dims)

    def _convolved(self, families: list[_Family]) -> HloArray:
        """Return the convolution for `families`, as [batch, period..., feature]."""
        conv, rank = self._conv, len(self._axes)
        read = [slice(None)] * (rank + 2)
        for at, axis, family in zip(conv.labels.input_spatial, self._axes, families):
            read[at] = slice(self._lows[at] + family.start, self._lows[at] + family.start + axis.reach(family))
        kernel = self._kernel(families)
        labels = conv.labels._replace(kernel_spatial=tuple(range(rank)), kernel_input=rank, kernel_output=rank + 1)
        window = tuple(
            WindowDimension(family.taps, axis.stride, window_dilation=axis.window_dilation)
            for axis, family in zip(self._axes, families)
        )
        order = [labels.output_batch, *labels.output_spatial, labels.output_feature]
        sizes = dict(zip(order, (conv.batch_size, *(axis.periods for axis in self._axes), kernel.dims[-1])))
        attributes = {**self._attributes, "dim_labels": labels, "window": window}
        dims = [sizes[at] for at in range(rank + 2)]
        return operation("convolution", kernel.element, dims, self._image[tuple(read)], kernel, **attributes).transpose(
            order
        )

    def _kernel(self, families: list[_Family]) -> HloArray:
        """Return the families' taps as [tap..., feature, output feature], with the phases among the output features."""
        conv, rank = self._conv, len(self._axes)
        weights = conv.weights()[(slice(None), *(slice(family.first_taps[-1], None) for family in families))]
        taps = [(family.taps, 1 + at, axis.tap_step) for at, (axis, family) in enumerate(zip(self._axes, families))]
        phases = [
            (len(firsts), 1 + at, firsts[0] - firsts[1] if firsts[1:] else 0)
            for at, (firsts, _, _) in enumerate(families)
        ]
        walks = [*taps, (conv.features, rank + 1, 1), (conv.groups, 0, 1), *phases, (conv.outputs, rank + 2, 1)]
        view = walked(weights, walks).reverse(*range(rank + 2, 2 * rank + 2))
        return view.reshape((*view.dims[: rank + 1], math.prod(view.dims[rank + 1 :])))


DILATED_INPUTS: Rules = {"convolution": [_undilated]}
