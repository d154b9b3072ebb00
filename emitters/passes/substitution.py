"""Rebuilds a graph with some of its values replaced, for the passes that move code into or out of a computation."""

from collections.abc import Mapping, Sequence

from emitters.hlo.module import Computation, Instruction, post_order


def with_operands(
    instruction: Instruction, new: Mapping[Instruction, Instruction], calls: tuple[Computation, ...] | None = None
) -> Instruction:
    """Return `instruction` on the `new` versions of its operands, and with other `calls` if those are given."""
    operands = tuple([new.get(operand, operand) for operand in instruction.operands])
    calls = instruction.calls if calls is None else calls
    if operands == instruction.operands and calls == instruction.calls:
        return instruction
    return Instruction(instruction.opcode, instruction.shape, operands, instruction.attributes, calls)


def substitute(values: Sequence[Instruction], replacements: Mapping[Instruction, Instruction]) -> list[Instruction]:
    """Return a copy of the graph that computes `values`, in which each key of `replacements` is replaced.

    The copy shares no instruction with the original, so that it can become part of another computation.
    """
    new = dict(replacements)
    for old in post_order(values, lambda value: () if value in replacements else value.operands):
        if old not in new:
            operands = tuple([new[operand] for operand in old.operands])
            new[old] = Instruction(old.opcode, old.shape, operands, old.attributes, old.calls)
    return [new[value] for value in values]


def applied(computation: Computation, arguments: Sequence[Instruction]) -> list[Instruction]:
    """Return the results of a flat computation, inlined on `arguments`."""
    return substitute(computation.root.operands, dict(zip(computation.parameters, arguments)))
