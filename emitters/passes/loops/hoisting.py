"""Computes before a loop what is the same in every turn.

A value is *invariant* if it depends only on constants and on state that never changes. Hoisting one stores it, so it
is not always a gain: a cheap function of a large array is quicker to compute again than to load, and a pairwise array
that fuses away inside the loop might not even fit in memory.
"""

from collections import Counter

from emitters.hlo.builder import tuple_of
from emitters.hlo.module import Computation, Instruction, post_order
from emitters.hlo.shapes import ArrayShape, leaves
from emitters.indexing.index_maps import DYNAMIC_VIEWS, VIEWS
from emitters.passes.loops.counters import trip_count
from emitters.passes.loops.state import unchanged_state, with_state
from emitters.passes.rewrite import Replacement
from emitters.passes.substitution import substitute

_MAY_NOT_RETURN = frozenset({"conditional", "external-call", "while"})
"""These may fail or run for ever, so they are hoisted only from a loop that is known to make a turn."""
_CHEAP = frozenset({"abs", "add", "and", "compare", "convert", "multiply", "negate", "not", "or", "select", "subtract"})
_LEAST_HOISTED_WORK = 3
"""An array is worth storing if that saves this many cheap operations for each element, or one of another kind."""
_LIKELY_TURNS = 100
"""The number of turns that is assumed if it is not known."""
_SMALL = 64
"""An array of at most this many elements stays in the nearest cache, so any saving is worth storing it."""
_LARGEST_EXPANSION_BYTES = 1 << 22
"""A larger value is hoisted only if it is no larger than the arrays that it is computed from."""


def hoist_invariants(loop: Instruction) -> Replacement:
    """Move the invariant values that are worth storing out of a loop's condition and body."""
    turns = trip_count(loop)
    outside: dict[Instruction, Instruction] = {}
    for computation in loop.calls:
        given = unchanged_state(loop, computation)
        hoisted = _worth_hoisting(computation, _invariants(computation, given, bool(turns)), turns or _LIKELY_TURNS)
        outside.update(zip(hoisted, substitute(hoisted, given)))
    return tuple_of(with_state(loop, range(len(loop.operands)), outside)) if outside else None


class _Invariant:
    """What an invariant value costs inside the loop."""

    def __init__(self, value: Instruction, operands: list["_Invariant"]) -> None:
        opcode, shape = value.opcode, value.shape
        is_free = opcode in VIEWS or opcode in ("constant", "iota", "parameter", "unwritten")
        inherited = 0 if opcode == "broadcast" else max((operand.work for operand in operands), default=0)
        self.work: int = inherited + (0 if is_free else 1 if opcode in _CHEAP else _LEAST_HOISTED_WORK)
        """The length of the longest chain of operations that ends in each element."""
        self.is_stored: bool = opcode in ("dynamic-update-slice", "get-tuple-element", "matmul")
        """Whether all of it is computed, however little of it is read."""
        size = max(array.size for array in leaves(shape))
        is_source = opcode in ("constant", "external-call", "matmul", "parameter")
        self.source_size: int = size if is_source else max((operand.source_size for operand in operands), default=0)
        """The elements in the largest stored array that it is computed from."""


def _invariants(
    computation: Computation, given: dict[Instruction, Instruction], makes_a_turn: bool
) -> dict[Instruction, _Invariant]:
    found: dict[Instruction, _Invariant] = {}
    for value in computation.instructions()[:-1]:
        # Nothing moves across a barrier. A call with a side effect reads state that changes, so it stays too.
        is_pinned = value.opcode == "opt-barrier" or (value.opcode in _MAY_NOT_RETURN and not makes_a_turn)
        is_known = value in given if value.opcode == "parameter" else all(x in found for x in value.operands)
        if is_known and not is_pinned:
            found[value] = _Invariant(value, [found[operand] for operand in value.operands])
    return found


def _worth_hoisting(
    computation: Computation, invariants: dict[Instruction, _Invariant], turns: int
) -> list[Instruction]:
    """Return the last invariant values, on each path to the computation's results, that are worth storing."""
    asked = _elements_asked(computation, invariants)

    def is_hoisted(value: Instruction) -> bool:
        if value not in invariants or value.opcode in ("broadcast", "slice") or not isinstance(value.shape, ArrayShape):
            return False
        invariant, shape = invariants[value], value.shape
        if shape.nbytes > _LARGEST_EXPANSION_BYTES and shape.size > invariant.source_size:
            return False
        if asked[value] * turns < shape.size and not invariant.is_stored:
            return False
        return invariant.work >= (1 if shape.size <= _SMALL else _LEAST_HOISTED_WORK)

    reached = post_order([computation.root], lambda value: () if is_hoisted(value) else value.operands)
    return list(filter(is_hoisted, reached))


def _elements_asked(computation: Computation, invariants: dict[Instruction, _Invariant]) -> Counter[Instruction]:
    """Return how many elements of each invariant value one turn asks for, since fusion computes only those."""
    asked = Counter[Instruction]()
    for user in reversed(computation.instructions()):
        is_fused = user in invariants and not invariants[user].is_stored and isinstance(user.shape, ArrayShape)
        for operand in user.operands:
            if operand in invariants and isinstance(operand.shape, ArrayShape):
                is_picked = user.opcode in DYNAMIC_VIEWS and operand is user.operands[0]
                asked[operand] += asked[user] if is_fused else user.array.size if is_picked else operand.shape.size
    return asked
