"""Loops over the steps of a run, nested so that what a quantised operand repeats along k is done only once.

Weights whose scales change every 32 steps, and of which each word holds 8 steps, divide the step by those *periods*:

    for each group of 32 steps:                the scales are loaded here
        for each of its 4 words:               the word is loaded here
            8 copies of the body, each with a constant shift

The builder hoists the loads by itself, since the index algebra cancels the divisions against these counters.
"""

from collections.abc import Callable, Sequence

from emitters.indexing.algebra import Index
from emitters.kernel.ir.builder import Value
from emitters.kernel.loops import counted_loop

MOST_UNROLLED = 8


def step_loop(
    length: int, steps: tuple[Value, Value], periods: Sequence[int], body: Callable[[Index], None], stride: int = 1
) -> None:
    """Emit `body` at every `stride`-th of the `steps` [first, end) of a run of `length`.

    Each of the `periods` divides the one before, and the first divides the length and both bounds.
    """
    b, spans = steps[0].builder, [*(period for period in periods if period > stride and period % stride == 0), stride]

    def within(start: Index, span: int, finer: Sequence[int]) -> None:
        if not finer:
            body(start)
        elif len(finer) == 1 and span <= MOST_UNROLLED * stride:
            for step in range(0, span, stride):
                body(start + step)
        else:
            with counted_loop(b, span // finer[0]) as part:
                within(start + part * finer[0], finer[0], finer[1:])

    with counted_loop(b, length // spans[0], steps[0] / spans[0], steps[1] / spans[0]) as part:
        within(part * spans[0], spans[0], spans[1:])
