"""Hashable summaries of instructions and graphs, by which equal instructions, computations and kernels are found."""

from collections.abc import Hashable, Iterable, Sequence

from emitters.hlo.module import Instruction

_LARGEST_COMPARED_LITERAL = 1 << 16
"""A constant of more bytes than this equals only itself, which saves copying and hashing a model's weights."""


def operation_summary(instruction: Instruction) -> Hashable:
    """Return a value that is equal for two instructions that would compute the same from the same operands."""
    attributes = instruction.attributes
    if "literal" in attributes:
        literal = attributes["literal"]
        contents = literal.tobytes() if literal.nbytes <= _LARGEST_COMPARED_LITERAL else instruction
        return instruction.shape, contents, attributes.get("stored")
    return instruction.opcode, instruction.shape, frozenset(attributes.items()), instruction.calls


def graph_summary(inputs: Sequence[Instruction], body: Iterable[Instruction]) -> tuple[Hashable, ...]:
    """Return a value that is equal for two graphs that apply the same operations to inputs of the same shapes.

    `body` lists the instructions other than the `inputs`, with operands before their users.
    """
    numbers = {value: number for number, value in enumerate(inputs)}
    result: list[Hashable] = [value.shape for value in inputs]
    for instruction in body:
        result.append((operation_summary(instruction), *[numbers[operand] for operand in instruction.operands]))
        numbers[instruction] = len(result) - 1
    return tuple(result)
