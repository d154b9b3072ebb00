"""Expands `scan`, which walks along an axis of its inputs and passes carries from each step to the next.

Its computation maps (a slice of each input, the carries) to (a slice of each output, the next carries). In general that
is a loop. But an associative computation that works element by element, and whose outputs are its carries, is a
cumulative reduction. That becomes the `reduce-window` which later turns into a `prefix-scan`.
"""

from collections.abc import Sequence

from emitters.hlo import builder
from emitters.hlo.builder import HloArray, for_loop, full, iota, operands_of, pack, unpack, where
from emitters.hlo.module import Computation, Instruction, WindowDimension
from emitters.hlo.opcodes import ELEMENTWISE
from emitters.hlo.reducers import identity, operator_of
from emitters.hlo.rules.checks import without
from emitters.hlo.shapes import PRED, S32, S64, ArrayShape, without_layout


def scan(instruction: Instruction) -> Instruction:
    operands, (axis,) = operands_of(instruction), instruction.attributes["dimensions"]
    count, (body,) = len(operands) - instruction.attributes["num_carries"], instruction.calls
    inputs, carries = operands[:count], operands[count:]
    declared = unpack(instruction)
    outputs = [full(each.element, each.dims, 0) for each in declared[: len(declared) - len(carries)]]
    if inputs[0].dims[axis] == 0:
        return pack([*outputs, *carries])
    is_reverse = instruction.attributes["is_reverse"]
    if not (instruction.attributes["is_associative"] and _is_cumulative(body, count)):
        return pack(_loop(body, inputs, carries, outputs, axis, is_reverse))
    outputs = _cumulative(body, [x.reverse(axis) if is_reverse else x for x in inputs], carries, axis)
    last = [output[(*[slice(None)] * axis, -1)] for output in outputs]
    return pack([*(output.reverse(axis) if is_reverse else output for output in outputs), *last])


def _loop(
    body: Computation,
    inputs: Sequence[HloArray],
    carries: Sequence[HloArray],
    outputs: Sequence[HloArray],
    axis: int,
    is_reverse: bool,
) -> list[HloArray]:
    length, written, changed = inputs[0].dims[axis], len(outputs), len(outputs) + len(carries)

    def turn(step: HloArray, *state: HloArray) -> list[HloArray]:
        at = length - 1 - step if is_reverse else step
        slices = [x.read(axis, at).reshape(without(x.dims, [axis])) for x in state[changed:]]
        arguments = builder.instructions([*slices, *state[written:changed]])
        results = unpack(Instruction("call", without_layout(body.root.shape), arguments, calls=(body,)))
        updated = [old.write(axis, at, builder.stack([new], axis)) for old, new in zip(state[:written], results)]
        return [*updated, *results[written:]]

    return for_loop(range(length), turn, [*outputs, *carries], inputs)


def _is_cumulative(body: Computation, inputs: int) -> bool:
    """Return whether `body` combines inputs and carries of one shape element by element, and outputs its carries."""
    shapes, results = [without_layout(each.shape) for each in body.parameters], body.root.operands
    if body.root.opcode != "tuple" or shapes[:inputs] != shapes[inputs:] or results[:inputs] != results[inputs:]:
        return False
    return len({each.array.dims for each in body.parameters}) == 1 and all(
        each.opcode in ELEMENTWISE
        or (each.opcode == "constant" and not each.array.dims)
        or (each.opcode == "broadcast" and not each.operands[0].array.dims)
        for each in body.instructions()[len(shapes) :]
        if each is not body.root
    )


def _applied(body: Computation, arguments: Sequence[HloArray]) -> list[HloArray]:
    """Return the carries that a cumulative `body` gives for arguments of other dimensions than its own."""
    dims, new = arguments[0].dims, dict(zip(body.parameters, arguments))
    for old in body.instructions()[len(arguments) :]:
        if old.opcode == "constant":
            new[old] = HloArray(Instruction("constant", ArrayShape(old.array.element), (), old.attributes))
            new[old] = new[old].broadcast_to(dims)
        elif old.opcode == "broadcast":
            new[old] = new[old.operands[0]]
        elif old is not body.root:
            operands = (new[operand] for operand in old.operands)
            new[old] = builder.operation(old.opcode, old.array.element, dims, *operands, **old.attributes)
    return [new[result] for result in body.root.operands[len(arguments) // 2 :]]


def _cumulative(
    body: Computation, inputs: Sequence[HloArray], carries: Sequence[HloArray], axis: int
) -> list[HloArray]:
    """Return the outputs of a forward scan. A window starts from scalars, so the carries join the first slice."""
    dims, count = inputs[0].dims, len(inputs)
    spread = [carry.broadcast(dims, without(range(len(dims)), [axis])) for carry in carries]
    is_first = iota(S32 if dims[axis] < 2**31 else S64, dims, axis).eq(0)
    seeded = [where(is_first, first, x) for first, x in zip(_applied(body, [*inputs, *spread]), inputs)]
    window = [WindowDimension(1)] * len(dims)
    window[axis] = WindowDimension(dims[axis], low=dims[axis] - 1)

    def combine(*scalars: HloArray) -> list[HloArray]:
        return _applied(body, [*scalars[count:], *scalars[:count]])

    element = inputs[0].element
    operator = operator_of(builder.computation(combine, [x.element for x in inputs] * 2))
    if operator and not element.is_complex and (neutral := identity(operator, element)) is not None:
        return builder.reduce_window(seeded, [neutral], window, lambda a, b: builder.elementwise(operator, a, b))

    # The computation has no known identity, so a flag tells real values from the window's initial ones.
    def combine_flagged(*scalars: HloArray) -> list[HloArray]:
        (*earlier, has_earlier), (*later, has_later) = scalars[: count + 1], scalars[count + 1 :]
        choices = zip(combine(*earlier, *later), earlier, later)
        return [*(where(has_later, where(has_earlier, both, b), a) for both, a, b in choices), has_earlier | has_later]

    return builder.reduce_window([*seeded, full(PRED, dims, True)], [0] * (count + 1), window, combine_flagged)[:count]
