"""Operations that have nothing left to do on one device with static shapes."""

from emitters.hlo.builder import constant, full, tuple_element
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import U32, TupleShape


def forward(instruction: Instruction) -> Instruction:
    """The operand, or the tuple of the operands: a collective with one participant, or an annotation."""
    operands = instruction.operands
    if len(operands) == 1 and operands[0].shape == instruction.shape:
        return operands[0]
    is_mark = instruction.shape == TupleShape(())
    return Instruction("tuple", instruction.shape, () if is_mark else operands)


def collective_permute(instruction: Instruction) -> Instruction:
    """A device that is nobody's target receives zeros."""
    if instruction.attributes["source_target_pairs"]:
        return forward(instruction)
    return full(instruction.array.element, instruction.array.dims, 0).instruction


def device_id(instruction: Instruction) -> Instruction:
    return constant(instruction.array.element, 0).instruction


def get_dimension_size(instruction: Instruction) -> Instruction:
    (axis,) = instruction.attributes["dimensions"]
    return constant(instruction.array.element, instruction.operands[0].array.dims[axis]).instruction


def set_dimension_size(instruction: Instruction) -> Instruction:
    return instruction.operands[0]


def copy_start(instruction: Instruction) -> Instruction:
    """The destination, the source, and a context that nothing reads."""
    (source,) = instruction.operands
    return Instruction("tuple", instruction.shape, (source, source, constant(U32, 0).instruction))


def copy_done(instruction: Instruction) -> Instruction:
    return tuple_element(instruction.operands[0], 0)
