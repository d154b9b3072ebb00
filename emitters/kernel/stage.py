"""What a stage does at each point, and at the start and the end of a reduction, whatever loops surround it."""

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
from emitters.planning.roots import is_reduction

_Context = TypeVar("_Context", bound=KernelContext)


class StageBody(Generic[_Context]):
    """One of a stage's `rows`. A target's subclass adds the loops over `_dims`, of which some are `_reduced`."""

    def __init__(self, context: _Context, stage: Stage, row: Index = ZERO, rows: int = 1) -> None:
        self._context, self._stage, self._row = context, stage, row
        self._reductions = [member for member in stage.members if is_reduction(member)]
        self._maps = [
            value
            for member in stage.members
            if not is_reduction(member) and member.opcode != "matmul"
            for value in context.kernel.values[member]
        ]
        # One row is what is left of the leading dimensions once they are divided by the rows, and all the others.
        self._leading = next(n for n in range(len(stage.domain) + 1) if math.prod(stage.domain[:n]) % rows == 0)
        self._dims = (math.prod(stage.domain[: self._leading]) // rows, *stage.domain[self._leading :])
        self._reduced = [axis - self._leading + 1 for axis in stage.reduced]

    def point(self, emitter: ElementalEmitter, index: Indices, accumulators: Sequence[Accumulator] = ()) -> None:
        """Everything at one point of the domain. The stores come last, since an output may share an input's memory."""
        domain, memory = self._stage.domain, self._context.memory
        for value in self._maps:
            emitter.held[value] = emitter.compute(value, reshape_index(index, domain, value.array.dims))
        for reduction, accumulator in zip(self._reductions, accumulators):
            accumulator.add(emitter.values(_arrays(reduction), index), emitter.lanes.mask)
        for value, computed in emitter.held.items():
            if value in memory:
                memory[value].write(emitter.lanes, reshape_index(index, domain, value.array.dims), computed)

    def _step(self, lanes: Lanes, index: Indices, accumulators: Sequence[Accumulator]) -> None:
        self.point(self._context.emitter(lanes), index, accumulators)

    def _in_domain(self, at: Indices) -> Indices:
        return (*delinearize(self._row * self._dims[0] + at[0], self._stage.domain[: self._leading]), *at[1:])

    def _probe(self, at: Indices) -> Footprint:
        index, domain, memory = self._in_domain(at), self._stage.domain, self._context.memory
        reads = [(operand, index) for reduction in self._reductions for operand in _arrays(reduction)]
        computed = [(value, reshape_index(index, domain, value.array.dims)) for value in self._maps]
        footprint = Footprint.of(reads, memory, computed)
        footprint.stores = [linearize(index, domain) for value in self._maps if value in memory]
        return footprint

    def _accumulators(self, lanes: int, steps: int) -> list[Accumulator]:
        context = self._context
        return [
            Accumulator(context.builder, context.nested, reduction, lanes, steps, self._initial(reduction, seeds=True))
            for reduction in self._reductions
        ]

    def _initial(self, reduction: Instruction, seeds: bool) -> list[Value]:
        """The initial values, if this is their turn: to seed the accumulators, or else to meet the total."""
        initial = reduction.operands[len(_arrays(reduction)) :]
        return self._context.emitter().values(initial, ()) if reduction.attributes["repeatable"] == seeds else []

    def _finish(self, lanes: Lanes, index: Indices, totals: list[list[Value]]) -> None:
        context = self._context
        kept = tuple(at for axis, at in enumerate(index) if axis not in self._stage.reduced)
        for reduction, total in zip(self._reductions, totals):
            if initial := self._initial(reduction, seeds=False):
                total = context.nested.call(reduction.calls[0], [*initial, *total], lanes.mask)
            for value, result in zip(context.kernel.values[reduction], total):
                if value in context.memory:
                    context.memory[value].write(lanes, kept, result)


def _arrays(reduction: Instruction) -> tuple[Instruction, ...]:
    return reduction.operands[: len(reduction.calls[0].root.operands)]
