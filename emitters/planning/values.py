"""What fusion and buffer assignment both need to know about an instruction: its kind, and whose memory it is in."""

from emitters.hlo.module import Instruction
from emitters.hlo.shapes import ArrayShape, TupleShape

CONTROL_FLOW = frozenset({"while", "conditional"})
TAKES_BUFFERS = CONTROL_FLOW | {"external-call", "fft-round", "fft-untangle", "matrix-routine", "opt-barrier"}
"""Operations that take each operand as a whole buffer, so that nothing is inlined into them."""
IN_PLACE = frozenset({"dynamic-update-slice", "factorize", "scatter"})
"""Operations whose results start out as some of their operands, which are their *targets*."""
ATTENTION = frozenset({"attention", "attention-gradient"})
SOLITARY = TAKES_BUFFERS | IN_PLACE | ATTENTION | {"prefix-scan", "sort", "topk"}
"""Operations with a schedule of their own, whose users cannot join their kernel."""


def producer(value: Instruction) -> Instruction:
    """Return the instruction that computes `value`, which for an element of a tuple is the one that makes the tuple."""
    return value.operands[0] if value.opcode == "get-tuple-element" else value


def storage(value: Instruction) -> Instruction:
    """Return the value that holds the bytes of `value`. A reshape changes no bytes, so it needs none of its own."""
    while value.opcode == "reshape":
        value = value.operands[0]
    return value


def owner(value: Instruction) -> Instruction:
    """Return the value whose buffer the stored `value` is in.

    A barrier's result is its operand's buffer under another name, and so is state that a loop never changes.
    """
    while value.opcode == "get-tuple-element":
        source, index = value.operands[0], value.attributes["index"]
        if source.opcode != "opt-barrier" and not (source.opcode == "while" and is_invariant(source, index)):
            break
        value = storage(source.operands[index])
    return value


def is_invariant(loop: Instruction, index: int) -> bool:
    """Return whether a loop's body returns one array of its state unchanged, perhaps through barriers."""
    body = loop.calls[1]
    return owner(storage(body.root.operands[index])) is body.parameters[index]


def targets(instruction: Instruction) -> tuple[Instruction, ...]:
    """Return the operands that an instruction updates in place, one for each of its results."""
    count = len(instruction.shape.elements) if isinstance(instruction.shape, TupleShape) else 1
    return (
        instruction.operands[:count] if instruction.opcode in IN_PLACE and "fills" not in instruction.attributes else ()
    )


def is_reduction(instruction: Instruction) -> bool:
    """Return whether `instruction` is a `reduce` that gets a loop of its own, and is not short enough to inline."""
    return instruction.opcode == "reduce" and not instruction.attributes["inline"]


def first_result(instruction: Instruction) -> ArrayShape:
    shape = instruction.shape
    if isinstance(shape, TupleShape):
        shape = shape.elements[0]
    assert isinstance(shape, ArrayShape)
    return shape
