"""Hashable summaries of instructions, by which equal instructions, computations and kernels are found."""

from collections.abc import Hashable, Iterable, Sequence

from emitters.hlo.module import Instruction

_LARGEST_COMPARED_LITERAL = 1 << 16


def operation_summary(instruction: Instruction) -> Hashable:
    """All that an instruction is, apart from its operands."""
    attributes = instruction.attributes
    if "literal" in attributes:
        literal = attributes["literal"]
        contents = literal.tobytes() if literal.nbytes <= _LARGEST_COMPARED_LITERAL else instruction
        return instruction.shape, contents, attributes.get("stored")
    return instruction.opcode, instruction.shape, frozenset(attributes.items()), instruction.calls


def graph_summary(inputs: Sequence[Instruction], body: Iterable[Instruction]) -> tuple[Hashable, ...]:
    """Equal for two runs of instructions that compute the same from their inputs."""
    numbers = {value: number for number, value in enumerate(inputs)}
    result: list[Hashable] = [value.shape for value in inputs]
    for instruction in body:
        result.append((operation_summary(instruction), *[numbers[operand] for operand in instruction.operands]))
        numbers[instruction] = len(result) - 1
    return tuple(result)
