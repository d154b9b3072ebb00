"""Adds a *sparse* array, which is zero outside a few windows, by updating only those windows.

The gradient of `x[i]` is such an array, and a differentiated loop adds one to a total in every turn.

The result is exact. Adding zero changes only a negative zero, so the total must be known to have none. It is *settled*
if it started from +0, because a sum is -0 only if both of its terms are. Windows may overlap, so several sparse terms
are first added up among themselves, in their own order, in a temporary of which only the windows are ever touched.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import TypeAlias

from emitters.hlo.builder import HloArray, full, operation
from emitters.hlo.module import Computation, Instruction
from emitters.hlo.reducers import operator_of
from emitters.passes.loops.counters import trip_count
from emitters.passes.sparse.windows import ScatterWindows, SliceWindow, update_of
from emitters.passes.substitution import with_operands

_Leaf: TypeAlias = SliceWindow | ScatterWindows
_Sparse: TypeAlias = "_Leaf | tuple[_Sparse, _Sparse]"
"""An update of zeros, or the sum of two sparse arrays."""

_SMALLEST_ARRAY = 256
_LEAST_SPARSITY = 16
"""The array must have this many elements for each one in a window."""
_MOST_LEAVES = 12


def add_sparsely(computation: Computation) -> Computation:
    """Return `computation` with each sum of a sparse array and a settled one made in place, inside its loops too."""
    return _Walk(computation, ()).result


class _Walk:
    """Rebuilds one computation, of which the parameters with the given `numbers` are settled."""

    def __init__(self, computation: Computation, numbers: Collection[int]) -> None:
        self.settled = {computation.parameters[number] for number in numbers}
        self._settled_results: dict[Instruction, Collection[int]] = {}
        self._sparse: dict[Instruction, _Sparse] = {}
        self._new: dict[Instruction, Instruction] = {}
        for old in computation.instructions():
            branches = tuple(map(add_sparsely, old.calls)) if old.opcode == "conditional" else None
            new = self._loop(old) if old.opcode == "while" else with_operands(old, self._new, branches)
            if old.opcode in ("add", "broadcast", "dynamic-update-slice", "get-tuple-element", "pad", "reshape"):
                new = self._array(old, new) if old.array.size >= _SMALLEST_ARRAY else new
            if new is not old:
                self._new[old] = new
        root = self._new.get(computation.root)
        self.result = Computation(computation.parameters, root) if root else computation

    def _array(self, old: Instruction, new: Instruction) -> Instruction:
        """Note whether a value is settled or sparse, and return what is to compute it."""
        if self._is_settled(old):
            self.settled.add(old)
        if (leaf := update_of(new)) and _is_zero(leaf.target.instruction):
            self._note_sparse(old, leaf)
        if old.opcode != "add":
            return new
        left, right = map(self._sparse.get, old.operands)
        if left and right:
            self._note_sparse(old, (left, right))
        for total, term in ((0, right), (1, left)):
            if old.operands[total] in self.settled and _is_zero(old.operands[1 - total]):
                return new.operands[total]
            if term and old.operands[total] in self.settled:
                return _plus(HloArray(new.operands[total]), term).instruction
        return new

    def _note_sparse(self, value: Instruction, sparse: _Sparse) -> None:
        sizes = [leaf.values.instruction.array.size for leaf in _leaves(sparse)]
        if len(sizes) <= _MOST_LEAVES and _LEAST_SPARSITY * sum(sizes) <= value.array.size:
            self._sparse[value] = sparse

    def _is_settled(self, value: Instruction) -> bool:
        if not value.array.element.is_float or _is_zero(value):
            return True
        if value.opcode in ("add", "reshape"):
            return not self.settled.isdisjoint(value.operands)
        if value.opcode != "get-tuple-element":
            return False
        (source,) = value.operands
        if source.opcode == "scatter":
            return operator_of(source.calls[0]) == "add" and source.operands[0] in self.settled
        return value.attributes["index"] in self._settled_results.get(source, ())

    def _loop(self, loop: Instruction) -> Instruction:
        """Rebuild a loop's body, assuming that its state stays settled until that assumption is seen to hold."""
        (condition, body), operands = loop.calls, [self._new.get(operand, operand) for operand in loop.operands]
        unsettled = [n for n in _totals_of_scatters(loop) if loop.operands[n] not in self.settled]
        assumed = {n for n, operand in enumerate(loop.operands) if operand in self.settled or n in unsettled}
        while True:
            walk = _Walk(body, assumed)
            kept = {n for n in assumed if body.root.operands[n] in walk.settled}
            if kept == assumed:
                break
            assumed = kept
        self._settled_results[loop] = kept
        for n in unsettled:
            operands[n] = (HloArray(operands[n]) + 0).instruction
        if walk.result is body and tuple(operands) == loop.operands:
            return loop
        return Instruction("while", loop.shape, tuple(operands), loop.attributes, (condition, walk.result))


def _totals_of_scatters(loop: Instruction) -> list[int]:
    """Return the numbers of the large arrays to which a loop only adds a scatter-add into zeros.

    That addition ignores the signs of the state's zeros, so they can be settled before the loop.
    """
    condition, body = loop.calls
    found = []
    for number, (old, new) in enumerate(zip(body.parameters, body.root.operands)):
        if new.opcode == "add" and old in new.operands and old.array.size >= _SMALLEST_ARRAY:
            term = update_of(new.operands[new.operands[0] is old])
            is_sum = isinstance(term, ScatterWindows) and operator_of(term.scatter.calls[0]) == "add"
            if term and is_sum and _is_zero(term.target.instruction):
                found.append(number)
    if not found or not trip_count(loop):
        return []
    uses = Counter(operand for each in loop.calls for user in each.instructions() for operand in user.operands)
    return [n for n in found if (uses[body.parameters[n]], uses[condition.parameters[n]]) == (1, 0)]


def _is_zero(value: Instruction) -> bool:
    """Return whether an array is +0 everywhere. That has no bits set in any type that has a zero."""
    source = value.operands[0] if value.opcode == "broadcast" else value
    if source.opcode != "constant" or source.array.dims:
        return False
    return not any(source.attributes["literal"].tobytes()) and bool(source.attributes["literal"] == 0)


def _leaves(sparse: _Sparse) -> Iterator[_Leaf]:
    if isinstance(sparse, tuple):
        yield from _leaves(sparse[0])
        yield from _leaves(sparse[1])
    else:
        yield sparse


def _plus(total: HloArray, term: _Sparse) -> HloArray:
    """Return the settled `total` plus `term`. Every window is read before any is written, since they may overlap."""
    leaves = list(_leaves(term))
    if isinstance(term, SliceWindow):
        return term.write(total, term.read(total) + term.values)
    stored = _stored(term, leaves)
    sums = [leaf.read(total) + leaf.read(stored) for leaf in leaves]
    for leaf, values in zip(leaves, sums):
        total = leaf.write(total, values)
    return total


def _stored(sparse: _Sparse, windows: list[_Leaf]) -> HloArray:
    """Return an array that equals `sparse`, but for the signs of zeros, inside `windows`. The rest is unwritten."""
    if isinstance(sparse, tuple):
        return _plus(_stored(sparse[0], windows), sparse[1])
    array = operation("unwritten", sparse.target.element, sparse.target.dims)
    for window in windows:
        array = window.write(array, full(array.element, window.values.dims, 0))
    return sparse.apply(array)
