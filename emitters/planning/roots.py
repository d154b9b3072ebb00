"""The first half of fusion: which instructions are computed in loops of their own. The rest are inlined.

The walk goes from users to producers and carries, for each instruction, the index at which each root reads it. A
producer that is read at one index is inlined. One that is read at several would be computed several times, so it
becomes a root unless it is cheap; otherwise a chain of stencils would grow exponentially.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from emitters.hlo.module import Computation, Instruction
from emitters.hlo.shapes import ArrayShape, TupleShape
from emitters.indexing import index_maps
from emitters.indexing.algebra import Index, Indices, linearize, variables_for
from emitters.indexing.index_maps import VIEWS, Read
from emitters.planning.costs import COSTS

CONTROL_FLOW = frozenset({"while", "conditional"})
TAKES_BUFFERS = CONTROL_FLOW | {"opt-barrier"}
"""Operations that take each operand as a whole buffer, so that nothing is inlined into them."""
IN_PLACE = frozenset({"dynamic-update-slice", "scatter"})
SOLITARY = TAKES_BUFFERS | IN_PLACE | {"prefix-scan", "sort", "topk"}
"""Operations with a schedule of their own, whose users cannot join their kernel."""

_OTHER_COSTS = {"concatenate": 2, "gather": 2, "pad": 3, "map": 8}
_GUARDS = frozenset({"concatenate", "pad", "reduce-window"})
_WINDOWS = frozenset({"reduce", "reduce-window"})
_CHEAP = 3
_MOST_COPIES = 8
# These three bound the emitter's recursion, the size of a function, and the size of an index.
_DEEPEST = 48
_MOST_INLINED = 400
_MOST_COMPLEX = 48


@dataclass(eq=False)
class Root:
    instruction: Instruction
    domain: tuple[int, ...]
    """The space that its loops walk: its own shape, or for a reduction its operand's."""
    index: Indices
    reads: list[tuple[Instruction, Index]] = field(default_factory=list)
    """The stored values that it reads at `index`, each with the position."""
    inlined: int = 0
    cost: int = 0


class _Use(NamedTuple):
    root: Root
    guard: Instruction | None
    """The condition or loop that the use is inside; values are not shared across one."""
    at: Indices
    repeats: float
    """How often the root asks for each element."""
    depth: int
    in_window: bool


def find_roots(computation: Computation) -> list[Root]:
    """The roots, with producers before their users."""
    body = computation.instructions()
    finder = _Finder(body)
    finder.stored.update(producer(storage(result)) for result in computation.root.operands)
    for instruction in reversed(body[:-1]):
        if instruction.opcode != "get-tuple-element":
            finder.decide(instruction)
    return finder.roots[::-1]


def producer(value: Instruction) -> Instruction:
    return value.operands[0] if value.opcode == "get-tuple-element" else value


def storage(value: Instruction) -> Instruction:
    """The value whose bytes `value` is."""
    while value.opcode == "reshape":
        value = value.operands[0]
    return value


def owner(value: Instruction) -> Instruction:
    """Return the value whose buffer the stored `value` is in.

    A barrier's result is its operand's buffer under another name, and so is state that a loop never changes.
    """
    while value.opcode == "get-tuple-element":
        source, index = value.operands[0], value.attributes["index"]
        if source.opcode != "opt-barrier" and not (source.opcode == "while" and is_invariant(source, index)):
            break
        value = storage(source.operands[index])
    return value


def is_invariant(loop: Instruction, index: int) -> bool:
    """Return whether a loop's body returns one array of its state unchanged, perhaps through barriers."""
    body = loop.calls[1]
    return owner(storage(body.root.operands[index])) is body.parameters[index]


def targets(instruction: Instruction) -> tuple[Instruction, ...]:
    """The operands that an instruction's results start out as."""
    count = len(instruction.shape.elements) if isinstance(instruction.shape, TupleShape) else 1
    return instruction.operands[:count] if instruction.opcode in IN_PLACE else ()


def is_reduction(instruction: Instruction) -> bool:
    return instruction.opcode == "reduce" and not instruction.attributes["inline"]


def first_result(instruction: Instruction) -> ArrayShape:
    shape = instruction.shape
    if isinstance(shape, TupleShape):
        shape = shape.elements[0]
    assert isinstance(shape, ArrayShape)
    return shape


def _is_given(instruction: Instruction) -> bool:
    if instruction.opcode == "constant":
        return bool(instruction.array.dims) or "stored" in instruction.attributes
    return instruction.opcode == "parameter"


def _is_always_stored(instruction: Instruction) -> bool:
    opcode = instruction.opcode
    return opcode in SOLITARY or opcode == "matmul" or _is_given(instruction) or is_reduction(instruction)


def _own_cost(instruction: Instruction) -> int:
    if instruction.opcode in _WINDOWS:
        return 4 * math.prod(index_maps.window_extents(instruction))
    return COSTS.get(instruction.opcode) or _OTHER_COSTS.get(instruction.opcode, 0)


class _Finder:
    def __init__(self, body: list[Instruction]) -> None:
        self.roots: list[Root] = []
        self.stored: set[Instruction] = set()
        self._uses: defaultdict[Instruction, list[tuple[Instruction, _Use]]] = defaultdict(list)
        self._cheap = _cheap_instructions(body)

    def decide(self, instruction: Instruction) -> None:
        uses = self._uses.pop(instruction, [])
        if instruction.opcode == "constant" and not _is_given(instruction):
            return
        if instruction not in self.stored and not _is_always_stored(instruction):
            distinct = _distinct(uses)
            if self._may_inline(instruction, distinct):
                for use in distinct:
                    self._inline(instruction, use)
                return
        for value, use in uses:
            use.root.reads.append((value, linearize(use.at, value.array.dims)))
        if not _is_given(instruction):
            self._add_root(instruction)

    def _may_inline(self, instruction: Instruction, uses: list[_Use]) -> bool:
        if instruction.opcode == "iota":
            return True
        if instruction.opcode in VIEWS:
            return all(
                use.depth < 2 * _DEEPEST
                and (instruction.opcode != "reshape" or sum(part.complexity() for part in use.at) <= _MOST_COMPLEX)
                for use in uses
            )
        if any(use.depth > _DEEPEST or use.root.inlined > _MOST_INLINED for use in uses):
            return False
        if instruction in self._cheap:
            return len(uses) <= _MOST_COPIES
        if len(uses) != 1:
            return False
        if isinstance(instruction.shape, TupleShape):
            return uses[0].repeats < 2 and not uses[0].in_window
        return uses[0].repeats < 2 or instruction.array.size == 1  # A scalar is hoisted out of the loops.

    def _inline(self, instruction: Instruction, use: _Use) -> None:
        opcode, (root, guard, index, repeats, depth, in_window) = instruction.opcode, use
        root.inlined += 1
        root.cost += _own_cost(instruction)
        if opcode in COSTS:
            inner = _Use(root, guard, index, repeats, depth + 1, in_window)
            for operand in instruction.operands:
                self._uses[producer(operand)].append((operand, inner))
            return
        is_window = opcode in _WINDOWS
        visits = first_result(instruction).size
        if is_window:
            visits *= math.prod(index_maps.window_extents(instruction))
        guard = instruction if opcode in _GUARDS else guard
        for operand, at in index_maps.reads(instruction, index):
            reuse = 1 if opcode in ("pad", "concatenate") else max(1, visits / max(1, operand.array.size))
            inner = _Use(root, guard, at, repeats * reuse, depth + 1, in_window or is_window)
            self._uses[producer(operand)].append((operand, inner))

    def _add_root(self, instruction: Instruction) -> None:
        opcode = instruction.opcode
        if opcode in SOLITARY:
            domain: tuple[int, ...] = ()
        else:
            domain = instruction.operands[0].array.dims if is_reduction(instruction) else first_result(instruction).dims
        root = Root(instruction, domain, variables_for(domain))
        self.roots.append(root)
        if opcode in TAKES_BUFFERS:
            self.stored.update(producer(storage(operand)) for operand in instruction.operands)
        elif not _is_always_stored(instruction):
            self._inline(instruction, _Use(root, None, root.index, 1, 0, False))
        else:
            root.cost += 2 * len(instruction.operands)
            repeats = 2 if opcode in ("sort", "topk") else 1
            for operand, at in self._own_reads(root):
                self._uses[producer(operand)].append((operand, _Use(root, None, at, repeats, 0, False)))

    def _own_reads(self, root: Root) -> Iterator[Read]:
        instruction = root.instruction
        updated = {storage(target) for target in targets(instruction)}
        self.stored.update(map(producer, updated))
        if instruction.opcode == "matmul":
            self.stored.add(producer(strided_source(instruction)))
        shared = {root.domain: root.index} if is_reduction(instruction) else {}
        for operand in instruction.operands[len(targets(instruction)) :]:
            # What is computed from the old contents has to be complete before they are overwritten.
            if updated and _may_read(operand, set(map(owner, updated))):
                self.stored.add(producer(storage(operand)))
            dims = operand.array.dims
            if dims not in shared or instruction.opcode == "matmul":
                shared[dims] = variables_for(dims)
            yield operand, shared[dims]


def strided_source(matmul: Instruction) -> Instruction:
    """The deepest value of which a `matmul`'s left operand is a view with a constant stride along each k."""
    source = value = matmul.operands[0]
    index = variables_for(value.array.dims)
    summed = [at.as_atom() for at in index[len(index) - matmul.attributes["depth"] :]]
    for _ in range(_DEEPEST):
        if value.opcode not in VIEWS or not value.operands[0].array.dims:
            break
        value, index = value.operands[0], VIEWS[value.opcode](value, index)
        position = linearize(index, value.array.dims)
        if position.complexity() > _MOST_COMPLEX // 2 or any(position.stride(k) is None for k in summed if k):
            break
        source = value
    return source


def _may_read(value: Instruction, sought: set[Instruction]) -> bool:
    """Whether computing `value` in line would read any of `sought`. Past a limit on the search, it is assumed to."""
    pending, seen = [value], {value}
    while pending and len(seen) <= 2 * _MOST_INLINED:
        value = pending.pop()
        if owner(value) in sought:
            return True
        if not _is_always_stored(producer(value)):
            pending += [operand for operand in value.operands if operand not in seen]
            seen.update(value.operands)
    return bool(pending)


def _distinct(uses: list[tuple[Instruction, _Use]]) -> list[_Use]:
    if len(uses) == 1:
        return [uses[0][1]]
    deepest: dict[tuple[object, ...], _Use] = {}
    for _, use in uses:
        place = use.root, use.guard, use.at
        if deepest.setdefault(place, use).depth < use.depth:
            deepest[place] = use
    return list(deepest.values())


def _cheap_instructions(body: list[Instruction]) -> set[Instruction]:
    """Those that are quicker to compute again than to store: a few operations on at most one full-sized array."""
    users = Counter(operand for instruction in body for operand in set(instruction.operands))
    work: dict[Instruction, tuple[int, int]] = {}  # Operations, and arrays streamed, for each element.
    cheap: set[Instruction] = set()
    for instruction in body:
        if isinstance(instruction.shape, TupleShape) or _is_always_stored(producer(instruction)):
            # What follows a matmul is free in its epilogue.
            work[instruction] = 0, 2 if instruction.opcode == "matmul" else 1
            continue
        cost, streams = _own_cost(instruction), 0
        expands = instruction.opcode == "broadcast" or instruction.array.size == 1
        for operand in dict.fromkeys(instruction.operands):
            is_inlined = operand in cheap or (users[operand] == 1 and instruction.opcode != "broadcast")
            operand_cost, operand_streams = work[operand] if is_inlined or not work[operand][0] else (0, 1)
            cost, streams = cost + operand_cost, streams + (0 if expands else operand_streams)
        work[instruction] = cost, streams
        if cost <= _CHEAP and streams <= 1:
            cheap.add(instruction)
    return cheap
