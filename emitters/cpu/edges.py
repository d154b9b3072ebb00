"""A vector loop that spares most of its steps the tests which a `pad`, a `concatenate` or a padded window makes.

Along the lanes' axis, such a test changes its outcome only near an edge. Between the edges lie *interiors*: runs of
steps in which the bounds of the index decide every test, so that the body needs no masks and reads only one operand.

    while steps are left:
        the general body, for one step
        for each interior that the next step lies in:
            a plain loop over the rest of that interior

Emitting the general body reveals the tests, and so the interiors. The steps run in order.
"""

from collections.abc import Iterable
from dataclasses import replace

from emitters.indexing.algebra import Index, of_atom
from emitters.indexing.sizes import ceil_div
from emitters.kernel.ir.builder import Builder, Operand
from emitters.kernel.ir.types import I32, I64
from emitters.kernel.lanes import Lanes, RuntimeVariable, index_below
from emitters.kernel.loops import VectorBody

_LEAST_INTERIOR_SHARE = 0.3
"""An interior gets its own copy of the body if it has this share of the steps."""


def loop_with_edges(
    b: Builder, extent: int, width: int, body: VectorBody, vectors: tuple[Operand, Operand] | None = None
) -> None:
    """Emit `body` over [0, extent), as `vector_loop` does. The range of steps in `vectors` must not be empty."""
    steps, lanes = ceil_div(extent, width), Lanes.of(b, width)
    first, last = (b.as_value(bound, I64) for bound in vectors or (0, steps))
    next_step = b.variable(first)
    with b.forever():
        step, tests = RuntimeVariable(steps, next_step.get()), list[Index]()
        general = replace(lanes, tests=tests)
        if extent % width:
            general = general.where(lanes.value(lanes.index) < b.minimum(extent - step.value * width, width).to(I32))
        body(general, of_atom(step) * width + lanes.index)
        following = step.value + 1
        for interior in _interiors(tests, step, extent // width):
            is_inside = (following >= interior.start) & (following < interior.stop)
            end = b.select(is_inside, b.minimum(last, interior.stop), following)
            with b.loop(following - interior.start, end - interior.start) as counter:
                body(lanes, (index_below(len(interior), counter) + interior.start) * width + lanes.index)
            following = end
        next_step.set(following)
        b.leave_if(following >= last)


def _interiors(tests: Iterable[Index], step: RuntimeVariable, whole_steps: int) -> list[range]:
    """Return the long runs of steps in which the sign of every index in `tests` is known."""
    edges = [range(whole_steps, whole_steps)]
    for test in tests:
        if stride := test.stride(step):
            rising = test if stride > 0 else test * -1 - 1
            rest = rising - of_atom(step) * abs(stride)
            undecided = range(ceil_div(-rest.high, abs(stride)), ceil_div(-rest.low, abs(stride)))
            if len(undecided) < whole_steps / 2:  # A test that mostly depends on something else has to stay.
                edges.append(undecided)
    interiors, start = [], 0
    for edge in sorted(edges, key=lambda edge: edge.start):
        interiors.append(range(start, min(edge.start, whole_steps)))
        start = max(start, edge.stop)
    return [interior for interior in interiors if len(interior) >= _LEAST_INTERIOR_SHARE * whole_steps]
