"""The pass that replaces each softmax between two products with an `attention`, and its gradient too."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeAlias

from emitters.hlo.module import Computation, Instruction, callees, post_order
from emitters.hlo.opcodes import ELEMENTWISE
from emitters.indexing.sizes import collapse_axes
from emitters.passes.attention.digits import Mismatch, require
from emitters.passes.attention.gradient import fused_gradient
from emitters.passes.attention.softmax import fused_softmax
from emitters.passes.attention.tracing import FARTHEST_PRODUCT, REARRANGEMENTS, Graph, Trace
from emitters.passes.substitution import with_operands

Suits: TypeAlias = Callable[[Sequence[Instruction]], bool]
"""A target's answer to whether it computes an attention, its gradient, or both, faster than their separate steps."""


def fuse_attention(entry: Computation, suits: Suits, shortest: int) -> Computation:
    """Return `entry` with every attention that `suits` the target fused, also in the computations that it calls.

    A product with fewer rows or columns than `shortest` cannot suit it, and is not even traced.
    """
    done: dict[Computation, Computation] = {}
    for computation in post_order([entry], callees):
        done[computation] = _rebuilt(computation, _replacements(computation, suits, shortest), done)
    return done[entry]


def _replacements(computation: Computation, suits: Suits, shortest: int) -> dict[Instruction, Instruction]:
    exponentials = [each for each in computation.instructions() if each.opcode == "exponential"]
    dots = dict.fromkeys(dot for exponential in exponentials for dot in _products_before(exponential))
    sources = [dot for dot in dots if _shorter_side(dot) >= shortest]
    if not sources:
        return {}
    graph, replacements = Graph(computation), dict[Instruction, Instruction]()
    fused_products: set[Instruction] = set()
    for source in sources:
        with suppress(Mismatch):
            require(source not in fused_products)  # An earlier attention ends in it, so it would be computed twice.
            trace = Trace(graph, source)
            fusion = fused_softmax(trace) if len(trace.products) == 1 else fused_gradient(trace)
            require(suits(fusion.operations) and replacements.keys().isdisjoint(fusion.replacements))
            if trace.has_other_users or len(trace.products) > 1:
                # An operation with several results in use must not need anything that is computed from one of them.
                operands = _operands_after(replacements | fusion.replacements)
                require(not any(each in post_order(each.operands, operands) for each in fusion.operations))
            replacements |= fusion.replacements
            fused_products.update(trace.products)
    return replacements


def _products_before(exponential: Instruction) -> Iterator[Instruction]:
    """Yield the dots that the first operand of a difference is computed from, if `exponential` is of a difference."""
    (difference,), size = exponential.operands, exponential.array.size
    found = [difference.operands[0]] if difference.opcode == "subtract" and size else []
    for value in found:
        if value.opcode == "dot" and all(operand.array.size for operand in value.operands):
            yield value
        elif (value.opcode in ELEMENTWISE or value.opcode in REARRANGEMENTS) and len(found) < FARTHEST_PRODUCT:
            found += [each for each in value.operands if each.array.size == size and each not in found]


def _shorter_side(dot: Instruction) -> int:
    sides = []
    for side, operand in zip(("lhs", "rhs"), dot.operands):
        paired = dot.attributes[f"{side}_batch_dims"] + dot.attributes[f"{side}_contracting_dims"]
        sides.append(math.prod(collapse_axes(operand.array.dims, paired)))
    return min(sides)


def _operands_after(replacements: dict[Instruction, Instruction]) -> Callable[[Instruction], tuple[Instruction, ...]]:
    return lambda value: (replacements[value],) if value in replacements else value.operands


def _rebuilt(
    computation: Computation, replacements: dict[Instruction, Instruction], done: dict[Computation, Computation]
) -> Computation:
    if not replacements and all(done[callee] is callee for callee in callees(computation)):
        return computation
    new: dict[Instruction, Instruction] = {}
    body = post_order([computation.root], _operands_after(replacements))
    elements = (each for each in body if each.opcode == "get-tuple-element")
    has_later_results_read = {each.operands[0] for each in elements if each.attributes["index"]}
    for old in body:
        calls = tuple(done.get(callee, callee) for callee in old.calls)
        new[old] = new[replacements[old]] if old in replacements else with_operands(old, new, calls)
        if old.opcode == "attention":
            attributes = {**old.attributes, "has_statistics": old in has_later_results_read}
            new[old] = Instruction(old.opcode, old.shape, new[old].operands, attributes, calls)
    return Computation(computation.parameters, new[computation.root])
