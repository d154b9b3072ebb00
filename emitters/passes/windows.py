"""Rewrites that spare a `reduce-window` the work which neighbouring windows share.

A window of 15 by 15 takes 225 steps for each result. A window of 15 rows and then one of 15 columns take 30.
"""

import math
from collections.abc import Sequence

from emitters.hlo.builder import HloArray, elementwise, instructions, operands_of, operation, pack, unpack
from emitters.hlo.module import Instruction, WindowDimension
from emitters.hlo.reducers import is_repeatable, operator_of, scalar_of
from emitters.hlo.shapes import ArrayShape, TupleShape
from emitters.passes.rewrite import Replacement

_LEAST_STEPS_SAVED = 8
"""Storing a partial result repays itself if it saves this many steps for each final one."""
_LEAST_SPLIT_LENGTH = 24
_LEAST_TOTAL_STEPS = 1 << 14
"""Less work than this does not repay compiling another kernel."""


def split_window(instruction: Instruction) -> Replacement:
    """Reduce along one axis of a window first, or else in short runs along its only axis."""
    window: Sequence[WindowDimension] = instruction.attributes["window"]
    opcode, steps = operator_of(instruction.calls[0]), math.prod(w.size for w in window)
    if opcode is None or not is_repeatable(opcode, instruction.operands[1]) or not instruction.operands[0].array.size:
        return None
    (result,), axes = unpack(instruction), [axis for axis, w in enumerate(window) if w.size > 1]
    if math.prod(result.dims) * steps < _LEAST_TOTAL_STEPS or not axes:
        return None
    array, (axis, *others) = operands_of(instruction)[0], axes
    if not others:
        return _in_runs(instruction, axis, opcode)
    first = _reduced(instruction, array, [w if at == axis else WindowDimension(1) for at, w in enumerate(window)])
    steps_apart = window[axis].size * math.prod(first.dims) / math.prod(result.dims) + steps // window[axis].size
    if steps - steps_apart < _LEAST_STEPS_SAVED:
        return None
    return pack(
        [_reduced(instruction, first, [WindowDimension(1) if at == axis else w for at, w in enumerate(window)])]
    )


def _in_runs(instruction: Instruction, axis: int, opcode: str) -> Replacement:
    """Reduce every run of a few elements along `axis`, and then the runs and the remainder of each window."""
    array, window = operands_of(instruction)[0], instruction.attributes["window"]
    size, low, high = window[axis].size, window[axis].low, window[axis].high
    if size < _LEAST_SPLIT_LENGTH or window[axis] != WindowDimension(size, low=low, high=high):
        return None
    run = math.isqrt(size)
    count, rest = divmod(size, run)

    def along_axis(w: WindowDimension, others: Sequence[WindowDimension] = window) -> list[WindowDimension]:
        return [*others[:axis], w, *others[axis + 1 :]]

    runs = _reduced(instruction, array, along_axis(WindowDimension(run, low=low, high=high - rest)))
    joining = along_axis(WindowDimension(count, window_dilation=run), [WindowDimension(1)] * array.rank)
    result = _reduced(instruction, runs, joining)
    if rest:
        remainder = _reduced(instruction, array, along_axis(WindowDimension(rest, low=low - count * run, high=high)))
        result = elementwise(opcode, result, remainder)
    return pack([result])


def sum_over_interior_padding(instruction: Instruction) -> Replacement:
    """Sum windows of an array before it is spaced out with zeros, as in the gradient of average pooling.

    A window of m whole periods holds m elements wherever it starts, so each sum is just repeated for a period.
    """
    (padded, initial), window = operands_of(instruction)[:2], instruction.attributes["window"]
    if padded.instruction.opcode != "pad" or operator_of(instruction.calls[0]) != "add" or 0 in padded.dims:
        return None
    (array, filler), padding = operands_of(padded.instruction), padded.instruction.attributes["padding"]
    periods = [interior + 1 for _, _, interior in padding]
    is_plain = all(w == WindowDimension(w.size) and w.size % period == 0 for w, period in zip(window, periods))
    if not is_plain or max(periods, default=1) == 1 or scalar_of(filler) != 0 or scalar_of(initial) != 0:
        return None
    (result,), counts = unpack(instruction), [w.size // period for w, period in zip(window, periods)]
    if any(low < 0 or high < 0 for low, high, _ in padding) or 0 in array.dims or 0 in result.dims:
        return None
    sums = _reduced(instruction, array, [WindowDimension(count, low=count - 1, high=count - 1) for count in counts])
    spread = sums.broadcast([size for pair in zip(sums.dims, periods) for size in pair], range(0, 2 * sums.rank, 2))
    repeated = spread.reshape(map(math.prod, zip(sums.dims, periods)))
    lows = [low - w.size + 1 for (low, _, _), w in zip(padding, window)]
    edges = tuple((low, size - low - length, 0) for low, size, length in zip(lows, result.dims, repeated.dims))
    return pack([operation("pad", result.element, result.dims, repeated, initial, padding=edges)])


def _reduced(original: Instruction, array: HloArray, window: Sequence[WindowDimension]) -> HloArray:
    """Return the `reduce-window` of `array` that has the reducer and the initial value of `original`."""
    dims = [
        (w.low + (extent - 1) * w.base_dilation + w.high - (w.size - 1) * w.window_dilation) // w.stride + 1
        for extent, w in zip(array.dims, window)
    ]
    shape, operands = (
        TupleShape((ArrayShape(array.element, tuple(dims)),)),
        (*instructions([array]), original.operands[1]),
    )
    return unpack(Instruction("reduce-window", shape, operands, {"window": tuple(window)}, original.calls))[0]
