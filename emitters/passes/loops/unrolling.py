"""Unrolls counted loops: a short one completely, and one that would copy its state in every turn by two."""

from collections.abc import Sequence

from emitters.hlo.builder import parameter, tuple_element, tuple_of
from emitters.hlo.module import Computation, Instruction, post_order
from emitters.hlo.shapes import TupleShape
from emitters.indexing.index_maps import VIEWS
from emitters.passes.loops.counters import is_unchanged, trip_count
from emitters.passes.rewrite import Replacement
from emitters.passes.substitution import applied

_MOST_UNROLLED_TURNS = 24
"""This covers a binary search in an array of any usual size."""
_MOST_UNROLLED_OPERATIONS = 320
_FREE = frozenset({*VIEWS, "constant", "parameter", "tuple"})
_NOT_FUSED = frozenset(
    {"dynamic-update-slice", "get-tuple-element", "matmul", "pad", "concatenate", "reverse", "transpose", "windows"}
)
"""With one of these in a loop, its turns would not fuse with each other, so unrolling would only make more code."""

_FEWEST_PAIRED_TURNS = 6
_LONGEST_PAIRED_BODY = 400
_SMALLEST_PAIRED_BYTES = 1 << 13
_MOVES_ELEMENTS = frozenset({*VIEWS, "dynamic-slice", "gather", "matmul", "reduce-window"}) - {"reshape"}


def unroll_short_loop(loop: Instruction) -> Replacement:
    """Replace a loop by copies of its body, if they fuse into one kernel that keeps the state in registers.

    JAX writes the rounds of its random number generator and the steps of `searchsorted` as such loops.
    """
    turns, body = trip_count(loop), loop.calls[1]
    if turns is None or turns > _MOST_UNROLLED_TURNS:
        return None
    if turns > 1:
        operations = sum(instruction.opcode not in _FREE for instruction in body.instructions())
        is_fusible = _NOT_FUSED.isdisjoint(instruction.opcode for instruction in body.instructions())
        if turns * operations > _MOST_UNROLLED_OPERATIONS or not is_fusible:
            return None
    state = list(loop.operands)
    for _ in range(turns):
        state = applied(body, state)
    return tuple_of(state)


def pair_turns(loop: Instruction) -> Replacement:
    """Make two turns at a time, if the new state of one turn cannot overwrite the old, as in a stencil.

    A single turn would compute the new state in a temporary and copy it back. Of a pair, the first turn writes the
    temporary and the second writes the state. Barriers keep the turns apart, so that both use the same kernels.
    """
    turns, (condition, body) = trip_count(loop), loop.calls
    if turns is None or turns < _FEWEST_PAIRED_TURNS or len(body.instructions()) > _LONGEST_PAIRED_BODY:
        return None
    if not any(_is_copied(body, n) for n in range(len(body.parameters))):
        return None
    changing = [n for n, value in enumerate(loop.operands) if not is_unchanged(loop, n)]

    def behind_barrier(state: Sequence[Instruction]) -> list[Instruction]:
        held = tuple(state[n] for n in changing)
        barrier = Instruction("opt-barrier", TupleShape(tuple(value.shape for value in held)), held)
        passed = {n: tuple_element(barrier, index) for index, n in enumerate(changing)}
        return [passed.get(n, value) for n, value in enumerate(state)]

    parameters = [parameter(n, operand.shape) for n, operand in enumerate(loop.operands)]
    pair = Computation(tuple(parameters), tuple_of(applied(body, behind_barrier(applied(body, parameters)))))
    first = applied(body, behind_barrier(loop.operands)) if turns % 2 else loop.operands
    return Instruction("while", loop.shape, tuple(first), loop.attributes, (condition, pair))


def _is_copied(body: Computation, number: int) -> bool:
    """Return whether one large array of the state is likely to be computed elsewhere and then copied into place."""
    old, new = body.parameters[number], body.root.operands[number]
    if old.array.nbytes < _SMALLEST_PAIRED_BYTES:
        return False
    while new.opcode in ("dynamic-update-slice", "reshape") or _is_result_of(new, "scatter"):
        new = new.operands[0].operands[new.attributes["index"]] if _is_result_of(new, "scatter") else new.operands[0]
    if new.opcode == "parameter":
        return new is not old

    def fused_operands(value: Instruction) -> Sequence[Instruction]:
        is_stored = value.opcode == "get-tuple-element" and not _is_result_of(value, "reduce-window")
        return () if is_stored else value.operands

    moved = [value for value in post_order([new], fused_operands) if value.opcode in _MOVES_ELEMENTS]
    return old in post_order(moved, fused_operands)


def _is_result_of(value: Instruction, opcode: str) -> bool:
    return value.opcode == "get-tuple-element" and value.operands[0].opcode == opcode
