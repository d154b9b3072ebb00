"""Runs straight-line arithmetic on every matrix of a batch, as one `map` with an operand for each element.

The `map` is one loop over the batch, so each lane of a vector works on a matrix of its own and no lane is idle, however
small the matrices are. All the intermediate values stay in registers. A batch of one becomes scalar code.
"""

from collections.abc import Sequence
from typing import TypeAlias

from emitters.hlo.builder import HloArray, concatenate, instructions, pack, parameter, unpack
from emitters.hlo.module import Computation, Instruction, post_order
from emitters.hlo.shapes import ArrayShape, TupleShape
from emitters.passes.concatenations import MOST_FUSED_PIECES
from emitters.passes.expand.lapack.algorithms import Matrix, Vector

_Scalars: TypeAlias = "HloArray | Sequence[_Scalars]"
"""A scalar, a vector or a matrix."""


class BatchMap:
    """Builds a `map` over `dims`. Take the arrays apart into scalars, compute with those, and then call `results`."""

    def __init__(self, *dims: int) -> None:
        self._dims = dims
        self._sources: dict[Instruction, HloArray] = {}
        """The array of shape `dims` that each scalar stands for."""

    def vector(self, array: HloArray) -> Vector:
        """Return the scalars along the last axis of `array`. Its other axes must broadcast to the map's."""
        return [self._scalar(array[..., i]) for i in range(array.dims[-1])]

    def matrix(self, array: HloArray) -> Matrix:
        return [self.vector(array[..., i, :]) for i in range(array.dims[-2])]

    def results(self, *results: _Scalars) -> list[HloArray]:
        """Return each result as an array, with the map's axes followed by its own."""
        wanted = dict.fromkeys(scalar for result in results for scalar in _flat(result))
        # A constant, or an element that is passed through, need not go through the map.
        arrays = {x: HloArray(x).broadcast_to(self._dims) for x in wanted if x.opcode == "constant"} | self._sources
        if computed := [scalar for scalar in wanted if scalar not in arrays]:
            arrays.update(zip(computed, self._map(computed)))

        def assembled(result: _Scalars) -> HloArray:
            if isinstance(result, HloArray):
                return arrays[result.instruction]
            axis = len(self._dims)
            return _joined([x.reshape((*self._dims, 1, *x.dims[axis:])) for x in map(assembled, result)], axis)

        return [assembled(result) for result in results]

    def _scalar(self, array: HloArray) -> HloArray:
        scalar = parameter(len(self._sources), ArrayShape(array.element))
        self._sources[scalar] = array.broadcast_to(self._dims)
        return HloArray(scalar)

    def _map(self, computed: list[Instruction]) -> list[HloArray]:
        """Return the results of a `map` whose operands are only the elements that `computed` depend on."""
        body = post_order(computed, lambda scalar: scalar.operands)
        used = [scalar for scalar in body if scalar in self._sources]
        renumbered = {scalar: parameter(number, scalar.shape) for number, scalar in enumerate(used)}
        parameters = tuple(renumbered.values())
        for old in body:
            if old not in renumbered:
                operands = tuple(renumbered[operand] for operand in old.operands)
                renumbered[old] = Instruction(old.opcode, old.shape, operands, old.attributes)
        callee = Computation(parameters, pack([HloArray(renumbered[scalar]) for scalar in computed]))
        shape = TupleShape(tuple(ArrayShape(scalar.array.element, self._dims) for scalar in computed))
        return unpack(Instruction("map", shape, instructions(self._sources[x] for x in used), calls=(callee,)))


def _flat(scalars: _Scalars) -> list[Instruction]:
    return [scalars.instruction] if isinstance(scalars, HloArray) else [x for part in scalars for x in _flat(part)]


def _joined(pieces: list[HloArray], axis: int) -> HloArray:
    """Concatenate `pieces`, in groups that are small enough to be fused into their user."""
    if len(pieces) <= MOST_FUSED_PIECES:
        return concatenate(pieces, axis)
    half = len(pieces) // 2
    return concatenate([_joined(pieces[:half], axis), _joined(pieces[half:], axis)], axis)
