"""The body of a stage's loops: what is computed at each point, and how its reductions start and finish.

This is the part of a stage that is the same on every target. Each target's `stages.py` puts loops around it.
"""

import math
from collections.abc import Sequence
from typing import Generic, TypeVar

from emitters.hlo.module import Instruction
from emitters.indexing.algebra import ZERO, Index, Indices, delinearize, linearize
from emitters.indexing.footprint import Footprint
from emitters.indexing.index_maps import reshape_index
from emitters.kernel.accumulator import Accumulator
from emitters.kernel.context import KernelContext
from emitters.kernel.elemental import ElementalEmitter
from emitters.kernel.ir.builder import Value
from emitters.kernel.lanes import Lanes
from emitters.planning.kernels import Stage
from emitters.planning.values import is_reduction

_Context = TypeVar("_Context", bound=KernelContext)


class StageBody(Generic[_Context]):
    """The work of a stage in `count` rows from `row` on, in a kernel that has `rows` of them.

    A target's subclass adds the loops over `_dims`, the dimensions of those rows, of which the axes `_reduced` are
    reduced.
    """

    def __init__(self, context: _Context, stage: Stage, row: Index = ZERO, rows: int = 1, count: int = 1) -> None:
        self._context, self._stage, self._row = context, stage, row
        self._reductions = [member for member in stage.members if is_reduction(member)]
        self._elementwise = [
            value
            for member in stage.members
            if not is_reduction(member) and member.opcode != "matmul"
            for value in context.kernel.values[member]
        ]
        # The rows divide the shortest run of leading dimensions whose size is a multiple of `rows`. The dimensions of
        # one row are its share of that run, flattened into one, and then the rest of the domain.
        self._leading = next(n for n in range(len(stage.domain) + 1) if math.prod(stage.domain[:n]) % rows == 0)
        self._share = math.prod(stage.domain[: self._leading]) // rows
        self._dims = (count * self._share, *stage.domain[self._leading :])
        self._reduced = [axis - self._leading + 1 for axis in stage.reduced]

    def point(self, emitter: ElementalEmitter, index: Indices, accumulators: Sequence[Accumulator] = ()) -> None:
        """Emit all the stage's work at one point of its domain.

        The stores come after all the loads, because an output may share its memory with an input.
        """
        domain, memory = self._stage.domain, self._context.memory
        for value in self._elementwise:
            emitter.held[value] = emitter.compute(value, reshape_index(index, domain, value.array.dims))
        for reduction, accumulator in zip(self._reductions, accumulators):
            accumulator.add(emitter.values(_reduced_arrays(reduction), index), emitter.lanes.mask)
        for value, computed in emitter.held.items():
            if value in memory:
                memory[value].write(emitter.lanes, reshape_index(index, domain, value.array.dims), computed)

    def _step(self, lanes: Lanes, index: Indices, accumulators: Sequence[Accumulator]) -> None:
        """Emit one point with a new emitter for `lanes`."""
        self.point(self._context.emitter(lanes), index, accumulators)

    def _in_domain(self, at: Indices) -> Indices:
        """Return the position in the stage's domain of the position `at` in these rows."""
        return (*delinearize(self._row * self._share + at[0], self._stage.domain[: self._leading]), *at[1:])

    def _probe(self, at: Indices) -> Footprint:
        """Return the footprint of the position `at` in these rows."""
        index, domain, memory = self._in_domain(at), self._stage.domain, self._context.memory
        reads = [(operand, index) for reduction in self._reductions for operand in _reduced_arrays(reduction)]
        computed = [(value, reshape_index(index, domain, value.array.dims)) for value in self._elementwise]
        footprint = Footprint.of(reads, memory, computed)
        footprint.stores = [linearize(index, domain) for value in self._elementwise if value in memory]
        return footprint

    def _accumulator(self, reduction: Instruction, lanes: int, steps: int, *, in_order: bool) -> Accumulator:
        """Return a new accumulator, into which each of `lanes` will fold `steps` elements."""
        b, nested = self._context.builder, self._context.nested
        return Accumulator(b, nested, reduction, lanes, steps, self._initial(reduction, seeds=True), in_order)

    def _initial(self, reduction: Instruction, seeds: bool) -> list[Value]:
        """Return the initial values of `reduction` if they are to be used at this moment, and otherwise an empty list.

        An initial value that is `repeatable` may be folded in any number of times, so it seeds every lane
        (`seeds=True`). Any other must count exactly once, so it is combined with the total (`seeds=False`).
        """
        initial = reduction.operands[len(_reduced_arrays(reduction)) :]
        return self._context.emitter().values(initial, ()) if reduction.attributes["repeatable"] == seeds else []

    def _finish(self, lanes: Lanes, index: Indices, totals: list[list[Value]]) -> None:
        """Store each reduction's total, after folding in an initial value that did not seed its accumulator."""
        context = self._context
        kept = tuple(at for axis, at in enumerate(index) if axis not in self._stage.reduced)
        for reduction, total in zip(self._reductions, totals):
            if initial := self._initial(reduction, seeds=False):
                total = context.nested.call(reduction.calls[0], [*initial, *total], lanes.mask)
            for value, result in zip(context.kernel.values[reduction], total):
                if value in context.memory:
                    context.memory[value].write(lanes, kept, result)


def _reduced_arrays(reduction: Instruction) -> tuple[Instruction, ...]:
    """Return the operands that `reduction` reduces, without its initial values."""
    return reduction.operands[: len(reduction.calls[0].root.operands)]
