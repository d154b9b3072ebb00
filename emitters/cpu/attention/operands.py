"""Emits the elements of an `attention`'s operands for one matrix of its batch, and the calls to its computations."""

from collections.abc import Sequence

from emitters.cpu.attention.products import Elements
from emitters.cpu.attention.shape import AttentionShape
from emitters.cpu.context import CpuContext
from emitters.hlo.module import Computation, Instruction
from emitters.indexing.algebra import Index, variables_for
from emitters.indexing.footprint import Footprint
from emitters.kernel.ir.builder import Value
from emitters.kernel.lanes import Lanes


class Operands:
    def __init__(self, context: CpuContext, shape: AttentionShape, batch: Index) -> None:
        self._context, self._shape, self._batch = context, shape, batch

    def by_query(self, operand: Instruction) -> Elements:
        """Return the emitter of an operand that has a row for each query."""

        def elements(lanes: Lanes, query: Index, column: Index) -> Value:
            return self._context.emitter(lanes).value(operand, (*self._shape.row_index(self._batch, query), column))

        return elements

    def by_key(self, operand: Instruction) -> Elements:
        """Return the emitter of an operand that has a row for each key."""

        def elements(lanes: Lanes, key: Index, column: Index) -> Value:
            return self._context.emitter(lanes).value(operand, (*self._shape.batch_index(self._batch), key, column))

        return elements

    def call(self, callee: Computation, given: Sequence[Value], lanes: Lanes, query: Index, key: Index) -> list[Value]:
        """Call a computation that takes the `given` values, and then an element of each of the last operands."""
        parameters = callee.parameters[len(given) :]
        operands = self._context.kernel.hero.operands
        used, emitter = extras_used(callee, len(given)), self._context.emitter(lanes)
        index = (*self._shape.row_index(self._batch, query), key)
        extras = [
            emitter.value(operand, index) if parameter in used else given[0]
            for parameter, operand in zip(parameters, operands[len(operands) - len(parameters) :])
        ]
        results = self._context.nested.call(callee, [*given, *extras], lanes.mask)
        return [lanes.builder.splat(result, lanes.count) for result in results]

    def runs_along(self, operand: Instruction, axis: int) -> bool:
        """Return whether an operand reads an array that is contiguous along `axis`, and not along its other one."""
        index = variables_for(operand.array.dims)
        along, across = index[axis].as_atom(), index[-3 - axis].as_atom()
        loads = Footprint.of([(operand, index)], self._context.memory).loads
        return any(load.stride(along) == 1 and load.stride(across) not in (0, 1) for load in loads)


def extras_used(callee: Computation, first: int) -> set[Instruction]:
    """Return the parameters, from the one numbered `first` on, that a computation reads."""
    return {operand for user in callee.instructions() for operand in user.operands} & set(callee.parameters[first:])
