"""The first half of fusion, which picks the *roots*: the instructions that get a loop of their own.

Every other instruction is inlined into the roots that use it. The walk goes from users to producers, and carries the
index at which each root reads each instruction. A producer that is read at one index is inlined. A producer that is
read at several would be computed several times, so it becomes a root unless it is cheap. Without that rule, a chain of
stencils would grow exponentially.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from emitters.hlo.module import Computation, Instruction
from emitters.hlo.shapes import TupleShape, leaves
from emitters.indexing import index_maps
from emitters.indexing.algebra import Index, Indices, linearize, variables_for
from emitters.indexing.index_maps import VIEWS, Read
from emitters.planning.costs import COSTS
from emitters.planning.values import (
    ATTENTION,
    SOLITARY,
    TAKES_BUFFERS,
    first_result,
    is_reduction,
    owner,
    producer,
    storage,
    targets,
)

_OTHER_COSTS = {"concatenate": 2, "gather": 2, "pad": 3}
_LEAST_MAP_COST = 8
_GUARDS = frozenset({"concatenate", "pad", "reduce-window"})
"""Operations that read their operands under a condition or inside a loop."""
_WINDOWS = frozenset({"reduce", "reduce-window"})
_CHEAP = 3
"""The most machine operations that are quicker to repeat than to store and load."""
_MOST_COPIES = 8
"""The most places that a cheap instruction is repeated in."""
_DEEPEST = 48
"""The longest chain of inlined instructions, which bounds the elemental emitter's recursion."""
_MOST_INLINED = 400
"""The most instructions that are inlined into one root, which bounds the size of a function."""
_LONGEST_RUN_OF_UPDATES = 16
"""How far back a run of updates in place is followed, which keeps planning linear in the length of the run."""
_MOST_COMPLEX = 48
"""The most terms in an index, which a chain of reshapes and transposes could otherwise grow without end."""


@dataclass(eq=False)
class Root:
    """An instruction that is computed in a loop of its own, together with all that is inlined into it."""

    instruction: Instruction
    domain: tuple[int, ...]
    """The space that its loops walk: its own shape, or for a reduction the shape of its operand."""
    index: Indices
    """A variable for each dimension of the domain."""
    why_stored: str
    """Why the instruction is not inlined into its users."""
    reads: list[tuple[Instruction, Index]] = field(default_factory=list)
    """The stored values that it reads at `index`, each with the row-major position that it reads."""
    inlined: int = 0
    """How many instructions are inlined into it."""
    cost: int = 0
    """Roughly how many machine operations it takes at each point."""


class _Use(NamedTuple):
    """One place at which a root needs an element of some instruction."""

    root: Root
    guard: Instruction | None
    """The instruction whose condition or loop the use is inside. Values are not shared across such a boundary."""
    at: Indices
    repeats: float
    """How often the root asks for each element."""
    depth: int
    """How many inlined instructions lie between the use and the root."""
    in_window: bool


def find_roots(computation: Computation) -> list[Root]:
    """Return the roots of a computation, with producers before their users."""
    body = computation.instructions()
    finder = _Finder(body)
    finder.require_stored(computation.root.operands, "it is a result of its computation")
    for instruction in reversed(body[:-1]):
        if instruction.opcode != "get-tuple-element":
            finder.decide(instruction)
    return finder.roots[::-1]


def _is_given(instruction: Instruction) -> bool:
    """Return whether an instruction is in memory from the start. An ordinary scalar constant is in the code."""
    if instruction.opcode == "constant":
        return bool(instruction.array.dims) or "stored" in instruction.attributes
    return instruction.opcode in ("parameter", "unwritten")


def _is_always_stored(instruction: Instruction) -> bool:
    opcode = instruction.opcode
    return opcode in SOLITARY or opcode == "matmul" or _is_given(instruction) or is_reduction(instruction)


def _own_cost(instruction: Instruction) -> int:
    if instruction.opcode in _WINDOWS:
        return 4 * math.prod(index_maps.window_extents(instruction))
    if instruction.opcode == "map":
        return max(_LEAST_MAP_COST, sum(COSTS.get(inner.opcode, 0) for inner in instruction.calls[0].instructions()))
    return COSTS.get(instruction.opcode) or _OTHER_COSTS.get(instruction.opcode, 0)


class _Finder:
    def __init__(self, body: list[Instruction]) -> None:
        self.roots: list[Root] = []
        self._required: dict[Instruction, str] = {}
        self._uses: defaultdict[Instruction, list[tuple[Instruction, _Use]]] = defaultdict(list)
        self._cheap = _cheap_instructions(body)

    def require_stored(self, values: Iterable[Instruction], reason: str) -> None:
        self._required.update((producer(storage(value)), reason) for value in values)

    def decide(self, instruction: Instruction) -> None:
        """Inline `instruction` or make it a root. All of its users must have been decided."""
        uses = self._uses.pop(instruction, [])
        if instruction.opcode == "constant" and not _is_given(instruction):
            return
        why_stored = "it needs loops of its own" if _is_always_stored(instruction) else self._required.get(instruction)
        if why_stored is None:
            distinct = _distinct(uses)
            if (why_stored := self._why_not_inline(instruction, distinct)) is None:
                for use in distinct:
                    self._inline(instruction, use)
                return
        for value, use in uses:
            use.root.reads.append((value, linearize(use.at, value.array.dims)))
        if not _is_given(instruction):
            self._add_root(instruction, why_stored)

    def _why_not_inline(self, instruction: Instruction, uses: list[_Use]) -> str | None:
        if instruction.opcode == "iota":
            return None
        if instruction.opcode == "materialize":
            return "a matmul reads it in this layout"
        if instruction.opcode in VIEWS:
            if any(use.depth >= 2 * _DEEPEST for use in uses):
                return "the chain of inlined operations would be too long"
            is_reshape = instruction.opcode == "reshape"
            if is_reshape and any(sum(part.complexity() for part in use.at) > _MOST_COMPLEX for use in uses):
                return "its index would be too complicated"
            return None
        if any(use.depth > _DEEPEST for use in uses):
            return "the chain of inlined operations would be too long"
        if any(use.root.inlined > _MOST_INLINED for use in uses):
            return "its user has too many inlined operations already"
        if instruction.opcode == "map" and len(tuple(leaves(instruction.shape))) > 1 and any(use.guard for use in uses):
            return "it gives several results at once, and would run again under the condition that selects each"
        if any("is_lanewise" in use.root.instruction.attributes for use in uses):
            # Testing each position takes a depthwise convolution less time than a padded copy would.
            return None if instruction.opcode in ("convert", "pad") else "a depthwise convolution reads it many times"
        if instruction in self._cheap:
            return None if len(uses) <= _MOST_COPIES else "it is read in too many places, even though it is cheap"
        if len(uses) != 1:
            return "it is read in several places, and is too costly to compute again in each"
        is_tuple = isinstance(instruction.shape, TupleShape)
        if uses[0].repeats >= 2 and (is_tuple or instruction.array.size != 1):  # A scalar is hoisted out of the loops.
            return "its user reads each element several times, and it is too costly to compute again each time"
        return "its own loop would run inside the window of another" if is_tuple and uses[0].in_window else None

    def _inline(self, instruction: Instruction, use: _Use) -> None:
        """Add the instruction's cost to its root, and pass the use on to its operands."""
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

    def _add_root(self, instruction: Instruction, why_stored: str) -> None:
        opcode = instruction.opcode
        if opcode in SOLITARY:
            domain: tuple[int, ...] = ()
        else:
            domain = instruction.operands[0].array.dims if is_reduction(instruction) else first_result(instruction).dims
        root = Root(instruction, domain, variables_for(domain), why_stored)
        self.roots.append(root)
        if opcode in TAKES_BUFFERS:
            self.require_stored(instruction.operands, "a user takes whole buffers")
        elif not _is_always_stored(instruction):
            self._inline(instruction, _Use(root, None, root.index, 1, 0, False))
        else:
            root.cost += 2 * len(instruction.operands)
            # A sort compares each element many times, so its operands count as read repeatedly.
            repeats = 2 if opcode in ("sort", "topk") else 1
            for operand, at in self._own_reads(root):
                self._uses[producer(operand)].append((operand, _Use(root, None, at, repeats, 0, False)))

    def _own_reads(self, root: Root) -> Iterator[Read]:
        """Yield what an operation with its own schedule reads, and note which of its operands must be in memory."""
        instruction = root.instruction
        updated = {storage(target) for target in targets(instruction)}
        self.require_stored(updated, "a user updates it in place")
        if instruction.opcode == "matmul":
            self._required[producer(strided_source(instruction))] = "a matmul reads its left operand from memory"
        for number in instruction.attributes.get("stored_operands", ()):
            source = instruction.operands[number]
            while source.opcode in VIEWS or source.opcode == "dynamic-slice":
                source = source.operands[0]
            self.require_stored([source], "many blocks of a GPU read it")
        overwritten = _earlier_contents(updated)
        shared = {root.domain: root.index} if is_reduction(instruction) else {}
        for operand in instruction.operands[len(targets(instruction)) :]:
            # An operand that depends on the old contents must be complete before they are overwritten.
            if updated and _may_read(operand, overwritten):
                self.require_stored([operand], "it reads an array that its user overwrites")
            dims = operand.array.dims
            if dims not in shared or instruction.opcode in (*ATTENTION, "matmul"):
                shared[dims] = variables_for(dims)
            yield operand, shared[dims]


def strided_source(matmul: Instruction) -> Instruction:
    """Return the array that a `matmul` reads as its left operand.

    That is the deepest value of which the operand is a view, such that the view has a constant stride along each k.
    """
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


def _earlier_contents(updated: set[Instruction]) -> set[Instruction]:
    """Return the arrays that are about to be updated, and what they were before the updates in place that made them.

    The second update of a swap reads the array from before the first. If that read waited, the first would need a copy.
    """
    found = latest = set(map(owner, updated))
    for _ in range(_LONGEST_RUN_OF_UPDATES if updated else 0):
        latest = {owner(storage(target)) for value in latest for target in targets(producer(value))}
        found = found | latest
    return found


def _may_read(value: Instruction, sought: set[Instruction]) -> bool:
    """Return whether inlining `value` would read any of `sought`. If the search grows too long, the answer is yes."""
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
    """Return one use for each place that is read. Uses by one root at one index share their value."""
    if len(uses) == 1:
        return [uses[0][1]]
    deepest: dict[tuple[object, ...], _Use] = {}
    for _, use in uses:
        place = use.root, use.guard, use.at
        if deepest.setdefault(place, use).depth < use.depth:
            deepest[place] = use
    return list(deepest.values())


def _cheap_instructions(body: list[Instruction]) -> set[Instruction]:
    """Return the instructions that are quicker to compute again than to store.

    Those take a few operations, counting all that would be inlined into them, and read at most one full-sized array.
    """
    users = Counter(operand for instruction in body for operand in set(instruction.operands))
    work: dict[Instruction, tuple[int, int]] = {}  # For each element: the operations, and the arrays that are read.
    cheap: set[Instruction] = set()
    for instruction in body:
        if isinstance(instruction.shape, TupleShape) or _is_always_stored(producer(instruction)):
            # A matmul counts twice, so that its users become roots and join its epilogue, where they cost nothing.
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
