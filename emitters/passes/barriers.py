"""Keeps an `opt-barrier` from causing a copy.

Planning stores every operand of a barrier. An operand that is only a view of another array, such as a parameter in
another layout, the real part of a complex parameter or a broadcast, would be copied for that. A view computes nothing,
so the barrier can take the array itself, and its users can read the result through the same view.
"""

from collections import Counter

from emitters.hlo.builder import tuple_element, tuple_of
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import TupleShape
from emitters.indexing.index_maps import VIEWS
from emitters.passes.rewrite import Replacement, Rules

# The opcodes whose result is usually in memory, with or without a barrier.
_STORED = frozenset({"constant", "dynamic-update-slice", "get-tuple-element", "matmul", "parameter"})


def _views_after_barrier(barrier: Instruction) -> Replacement:
    """Give the barrier the arrays that its operands view, wherever that keeps no more memory alive."""
    chains = [_view_chain(operand) for operand in barrier.operands]
    viewed = Counter[Instruction]()
    for chain in chains:
        viewed[chain[-1]] += chain[0].array.size

    def is_worth_holding(source: Instruction) -> bool:
        # A source that has to be computed anyway is as cheap to store in the view's order as in its own.
        return source.array.size < viewed[source] or (source.array.size == viewed[source] and source.opcode in _STORED)

    chains = [chain if is_worth_holding(chain[-1]) else chain[:1] for chain in chains]
    sources = tuple(chain[-1] for chain in chains)
    if sources == barrier.operands:
        return None
    moved = Instruction("opt-barrier", TupleShape(tuple(source.shape for source in sources)), sources)
    results = []
    for index, chain in enumerate(chains):
        result = tuple_element(moved, index)
        for view in reversed(chain[:-1]):
            result = Instruction(view.opcode, view.shape, (result,), view.attributes)
        results.append(result)
    return tuple_of(results)


def _view_chain(value: Instruction) -> list[Instruction]:
    """Return `value` and the values that it is a view of, down to the first that is not a view."""
    chain = [value]
    while chain[-1].opcode in VIEWS:
        chain.append(chain[-1].operands[0])
    return chain


BARRIERS: Rules = {"opt-barrier": [_views_after_barrier]}
