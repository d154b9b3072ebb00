"""The shape rules of tuples, tokens, control flow, and collectives that have a single participant."""

from emitters.hlo.module import Instruction
from emitters.hlo.refusals import SEVERAL_DEVICES, brief, counted
from emitters.hlo.rules import checks
from emitters.hlo.rules.checks import arrays, expect, require, signature
from emitters.hlo.shapes import PRED, S32, TOKEN, U32, ArrayShape, Shape, TupleShape, compatible
from hlokiln.errors import InvalidModule, UnsupportedModule


def operand_shapes(instruction: Instruction) -> tuple[Shape, ...]:
    return tuple(operand.shape for operand in instruction.operands)


def parameter(instruction: Instruction) -> Shape:
    return instruction.shape


def identity(instruction: Instruction) -> Shape:
    return instruction.operands[0].shape


def tuple_(instruction: Instruction) -> Shape:
    return TupleShape(operand_shapes(instruction))


def _elements(instruction: Instruction) -> tuple[Shape, ...]:
    shape = instruction.operands[0].shape
    if not isinstance(shape, TupleShape):
        raise InvalidModule(f"the operand must be a tuple, not {shape}")
    return shape.elements


def get_tuple_element(instruction: Instruction) -> Shape:
    elements, index = _elements(instruction), int(instruction.attributes["index"])
    require(0 <= index < len(elements), "index {} is out of range for a tuple of length {}", index, len(elements))
    return elements[index]


def after_all(instruction: Instruction) -> Shape:
    return ArrayShape(TOKEN)


def add_dependency(instruction: Instruction) -> Shape:
    expect(instruction.operands[1].shape, ArrayShape(TOKEN), "the second operand")
    return identity(instruction)


def copy_start(instruction: Instruction) -> Shape:
    return TupleShape((identity(instruction), identity(instruction), ArrayShape(U32)))


def copy_done(instruction: Instruction) -> Shape:
    require(instruction.operands[0].opcode == "copy-start", "the operand must be a copy-start")
    elements = _elements(instruction)
    require(len(elements) == 3, "a copy-start's tuple must have three elements, not {}", len(elements))
    return elements[0]


def call(instruction: Instruction) -> Shape:
    return signature(instruction.calls[0], operand_shapes(instruction))


def while_(instruction: Instruction) -> Shape:
    (condition, body), state = instruction.calls, identity(instruction)
    signature(condition, [state], ArrayShape(PRED))
    signature(body, [state], state)
    return state


def conditional(instruction: Instruction) -> Shape:
    (selector, *arguments), branches = operand_shapes(instruction), instruction.calls
    message = "it needs one operand for each branch after the selector, but has {} for {}"
    require(len(branches) == len(arguments), message, len(arguments), counted(len(branches), "branch", "branches"))
    if compatible(selector, ArrayShape(PRED)):
        require(len(branches) == 2, "a pred selector needs 2 branches, not {}", len(branches))
    else:
        expect(selector, ArrayShape(S32), "the branch index")
    for branch, argument in zip(branches, arguments):
        signature(branch, [argument], branches[0].root.shape)
    return branches[0].root.shape


def device_id(instruction: Instruction) -> Shape:
    return ArrayShape(U32)


def unchanged_on_one_device(instruction: Instruction) -> Shape:
    """The rule of an operation that returns its operands when there is only one device.

    A result that is written with another shape shows that other devices take part.
    """
    result = checks.one_or_tuple(operand_shapes(instruction))
    if instruction.shape is not None and not compatible(instruction.shape, result):
        raise UnsupportedModule(f"{SEVERAL_DEVICES}, and on one device the result would be {brief(result)}")
    return result


def collective(instruction: Instruction) -> Shape:
    for operand in arrays(instruction):
        if "dimensions" in instruction.attributes:
            checks.only_axis(instruction, operand.rank)
        for callee in instruction.calls:
            checks.reducer(callee, [operand])
    return unchanged_on_one_device(instruction)


def all_to_all(instruction: Instruction) -> Shape:
    """With `dimensions` the result is an array. Without, it is a tuple that has an element for each device."""
    if len(instruction.operands) > 1:
        devices = len(instruction.operands)
        raise UnsupportedModule(f"{SEVERAL_DEVICES}, but this instruction has operands for {devices} devices")
    if instruction.attributes["dimensions"]:
        return collective(instruction)
    return TupleShape(tuple(arrays(instruction)))


def collective_permute(instruction: Instruction) -> Shape:
    if instruction.attributes["source_target_pairs"] not in ((), ((0, 0),)):
        raise UnsupportedModule(f"{SEVERAL_DEVICES}, so source_target_pairs must be {{}} or {{{{0,0}}}}")
    return collective(instruction)
