"""The parts of an `attention` kernel that are the same on every target: its axes, and the calls to its computations."""

import math
from collections.abc import Sequence

from emitters.hlo.module import Computation, Instruction
from emitters.indexing.algebra import Index, Indices, delinearize
from emitters.kernel.context import KernelContext
from emitters.kernel.ir.builder import Value
from emitters.kernel.lanes import Lanes


class AttentionAxes:
    """The sizes of an operation: each of its `batches` has `queries` rows of scores, and each row has `keys`."""

    def __init__(self, operation: Instruction) -> None:
        *self._dims, self.key_depth = operation.operands[0].array.dims
        self.keys, self.value_depth = operation.operands[1].array.dims[-2], operation.operands[2].array.dims[-1]
        self._batch_axes = operation.attributes["batch_dims"]
        self._query_axes = [axis for axis in range(len(self._dims)) if axis not in self._batch_axes]
        self.batches = math.prod(self._dims[axis] for axis in self._batch_axes)
        self.queries = math.prod(self._dims[axis] for axis in self._query_axes)

    def batch_index(self, batch: Index) -> Indices:
        """Return the leading part of an index into the keys or the values."""
        return delinearize(batch, [self._dims[axis] for axis in self._batch_axes])

    def row_index(self, batch: Index, query: Index) -> Indices:
        """Return the leading part of an index into any other operand, or into a result."""
        within = delinearize(query, [self._dims[axis] for axis in self._query_axes])
        placed = dict(zip([*self._batch_axes, *self._query_axes], [*self.batch_index(batch), *within]))
        return tuple(placed[axis] for axis in range(len(self._dims)))


def call_with_extras(
    context: KernelContext, callee: Computation, given: Sequence[Value], lanes: Lanes, index: Indices
) -> list[Value]:
    """Call a computation that takes the `given` values, and then the element at `index` of each extra operand."""
    parameters, operands = callee.parameters[len(given) :], context.kernel.hero.operands
    used, emitter = extras_used(callee, len(given)), context.emitter(lanes)
    extras = [
        emitter.value(operand, index) if parameter in used else given[0]
        for parameter, operand in zip(parameters, operands[len(operands) - len(parameters) :])
    ]
    results = context.nested.call(callee, [*given, *extras], lanes.mask)
    return [lanes.builder.splat(result, lanes.count) for result in results]


def extras_used(callee: Computation, first: int) -> set[Instruction]:
    """Return the parameters, from the one numbered `first` on, that a computation reads."""
    return {operand for user in callee.instructions() for operand in user.operands} & set(callee.parameters[first:])
