"""Expands the operations that become trivial on one device with static shapes, such as collectives and annotations."""

from emitters.hlo.builder import constant, full, tuple_element
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import U32, TupleShape


def forward(instruction: Instruction) -> Instruction:
    """Return the operand unchanged, or the tuple of the operands. An annotation with no result gives an empty tuple."""
    operands = instruction.operands
    if len(operands) == 1 and operands[0].shape == instruction.shape:
        return operands[0]
    has_no_result = instruction.shape == TupleShape(())
    return Instruction("tuple", instruction.shape, () if has_no_result else operands)


def collective_permute(instruction: Instruction) -> Instruction:
    """Return the operand if the device sends to itself. A device that nothing is sent to receives zeros."""
    if instruction.attributes["source_target_pairs"]:
        return forward(instruction)
    return full(instruction.array.element, instruction.array.dims, 0).instruction


def allocate_buffer(instruction: Instruction) -> Instruction:
    """Return zeros. XLA leaves the contents undefined, but a result must not show what the memory held before."""
    return full(instruction.array.element, instruction.array.dims, 0).instruction


def device_id(instruction: Instruction) -> Instruction:
    return constant(instruction.array.element, 0).instruction


def get_dimension_size(instruction: Instruction) -> Instruction:
    (axis,) = instruction.attributes["dimensions"]
    return constant(instruction.array.element, instruction.operands[0].array.dims[axis]).instruction


def set_dimension_size(instruction: Instruction) -> Instruction:
    return instruction.operands[0]


def copy_start(instruction: Instruction) -> Instruction:
    """Return the tuple that `copy-start` defines: the destination, the source, and a context that nothing reads."""
    (source,) = instruction.operands
    return Instruction("tuple", instruction.shape, (source, source, constant(U32, 0).instruction))


def copy_done(instruction: Instruction) -> Instruction:
    return tuple_element(instruction.operands[0], 0)
