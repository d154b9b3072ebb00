"""Simplifications that hold on every target. None of them changes a result, down to a NaN or the sign of a zero."""

import math

import numpy as np

from emitters.hlo.builder import HloArray, concatenate, full, operands_of, operation, pack
from emitters.hlo.module import Instruction
from emitters.hlo.reducers import is_repeatable, operator_of, scalar_of
from emitters.hlo.shapes import F32, F64, ArrayShape
from emitters.indexing.index_maps import concatenated_operands
from emitters.passes.rewrite import ANY, Replacement, Rules


def _empty_result(instruction: Instruction) -> Replacement:
    """Turn any array with no elements into a constant, so that no later pass meets an empty loop."""
    shape = instruction.shape
    if isinstance(shape, ArrayShape) and 0 in shape.dims and instruction.opcode != "constant":
        return operation("constant", shape.element, shape.dims, literal=np.empty(shape.dims, shape.element.dtype))
    return None


def _same_shape(instruction: Instruction) -> Replacement:
    return instruction.operands[0] if instruction.operands[0].shape == instruction.shape else None


def _uniform_constant(instruction: Instruction) -> Replacement:
    """Turn a constant whose elements are all the same into a broadcast scalar, which takes no memory."""
    shape, literal = instruction.array, instruction.attributes["literal"]
    if not shape.dims or not shape.size:
        return None
    first, last = literal.reshape(-1)[:1], literal.reshape(-1)[-1:]
    if first.tobytes() != last.tobytes() or literal.tobytes() != first.tobytes() * shape.size:
        return None
    return operation("constant", shape.element, (), literal=first.reshape(())).broadcast(shape.dims, ())


def _view_of_scalar(instruction: Instruction) -> Replacement:
    """Drop a rearrangement of a broadcast scalar, which is the same scalar everywhere."""
    source = instruction.operands[0]
    if source.opcode == "broadcast" and not source.operands[0].array.dims:
        return HloArray(source.operands[0]).broadcast_to(instruction.array.dims)
    return None


def _reshape(instruction: Instruction) -> Replacement:
    (source,) = instruction.operands
    return HloArray(source.operands[0]).reshape(instruction.array.dims) if source.opcode == "reshape" else None


def _broadcast(instruction: Instruction) -> Replacement:
    (source,), dims, axes = instruction.operands, instruction.array.dims, instruction.attributes["dimensions"]
    if source.opcode == "broadcast":
        return HloArray(source.operands[0]).broadcast(dims, (axes[axis] for axis in source.attributes["dimensions"]))
    if source.array.size == instruction.array.size and list(axes) == sorted(axes):
        return HloArray(source).reshape(dims)
    return None


def _transpose(instruction: Instruction) -> Replacement:
    (source,), order = instruction.operands, instruction.attributes["dimensions"]
    if source.opcode == "transpose":
        return HloArray(source.operands[0]).transpose(source.attributes["dimensions"][axis] for axis in order)
    moved = [axis for axis in order if source.array.dims[axis] != 1]
    return HloArray(source).reshape(instruction.array.dims) if moved == sorted(moved) else None


def _slice(instruction: Instruction) -> Replacement:
    """Look through a slice, and through a concatenation if one of its pieces holds the whole slice."""
    (source,), window = instruction.operands, [slice(*bounds) for bounds in instruction.attributes["slice"]]
    if source.opcode == "slice":
        picked = [range(*bounds)[part] for bounds, part in zip(source.attributes["slice"], window)]
        return HloArray(source.operands[0])[tuple(slice(at[0], at[-1] + 1, at.step) for at in picked)]
    if source.opcode == "concatenate":
        (axis,) = source.attributes["dimensions"]
        for piece, start in concatenated_operands(source):
            first, end = window[axis].start - start, window[axis].stop - start
            if first >= 0 and end <= piece.array.dims[axis]:
                window[axis] = slice(first, end, window[axis].step)
                return HloArray(piece)[tuple(window)]
    return None


def _reduce_repeats(instruction: Instruction) -> Replacement:
    """Sum copies of the same elements by multiplying, which is what a sum in a wider type would give."""
    source, axes = instruction.operands[0], instruction.attributes["dimensions"]
    if source.opcode != "broadcast" or len(instruction.operands) != 2 or operator_of(instruction.calls[0]) != "add":
        return None
    if source.array.element not in (F32, F64) or not set(axes).isdisjoint(source.attributes["dimensions"]):
        return None
    count = math.prod(source.array.dims[axis] for axis in axes)
    if not 1 < count <= 1 << 24:
        return None
    kept = [axis for axis in range(source.array.rank) if axis not in axes]
    repeated = HloArray(source.operands[0]) * count
    total = repeated.broadcast(
        [source.array.dims[axis] for axis in kept], map(kept.index, source.attributes["dimensions"])
    )
    return pack([total + HloArray(instruction.operands[1])])


def _reduce_padding(instruction: Instruction) -> Replacement:
    """Leave out the padding along the reduced axes, if it is the initial value and repeating that changes nothing."""
    (pad, *initial), axes = instruction.operands, instruction.attributes["dimensions"]
    if pad.opcode != "pad" or initial != [pad.operands[1]]:
        return None
    if not is_repeatable(operator_of(instruction.calls[0]), initial[0]):
        return None
    padding = pad.attributes["padding"]
    if any(min(edges) < 0 or (any(edges) and axis not in axes) for axis, edges in enumerate(padding)):
        return None
    return Instruction("reduce", instruction.shape, pad.operands, instruction.attributes, instruction.calls)


def _involution(instruction: Instruction) -> Replacement:
    """Cancel two negations. Each flips only the sign, even of a NaN."""
    (inner,) = instruction.operands
    is_exact = instruction.array.element in (F32, F64) or not instruction.array.element.is_float
    return inner.operands[0] if inner.opcode == instruction.opcode and is_exact else None


def _pad(instruction: Instruction) -> Replacement:
    source, filler = operands_of(instruction)
    if 0 in source.dims:
        return filler.broadcast_to(instruction.array.dims)
    return None if any(map(any, instruction.attributes["padding"])) else source


def _concatenate(instruction: Instruction) -> Replacement:
    pieces = [piece for piece in operands_of(instruction) if 0 not in piece.dims]
    if len(pieces) == 1:
        return pieces[0]
    if len(pieces) < len(instruction.operands):
        return concatenate(pieces, *instruction.attributes["dimensions"])
    return None


def _gather(instruction: Instruction) -> Replacement:
    shape = instruction.array
    return None if instruction.operands[0].array.size else full(shape.element, shape.dims, 0)


def _update(instruction: Instruction) -> Replacement:
    target, update = instruction.operands[:2]
    if update.shape == target.shape:
        return update
    return None if update.array.size else target


def _tuple_element(instruction: Instruction) -> Replacement:
    """Look through a tuple, loop state that never changes, and a scatter or a reduction of no elements."""
    (source,), index = instruction.operands, int(instruction.attributes["index"])
    if source.opcode == "tuple":
        return source.operands[index]
    if source.opcode == "while" and source.calls[1].root.operands[index] is source.calls[1].parameters[index]:
        return source.operands[index]
    if source.opcode == "scatter" and not source.operands[-1].array.size:
        return source.operands[index]
    if source.opcode in ("reduce", "reduce-window") and not source.operands[0].array.size:
        return HloArray(source.operands[len(source.operands) // 2 + index]).broadcast_to(instruction.array.dims)
    return None


def _scalars_broadcast(instruction: Instruction) -> Replacement:
    """Broadcast the scalars that `clamp` and `select` may take, so that all of their operands have one shape."""
    shape, operands = instruction.array, operands_of(instruction)
    if all(operand.dims == shape.dims for operand in operands):
        return None
    return operation(instruction.opcode, shape.element, shape.dims, *(x.broadcast_to(shape.dims) for x in operands))


def _divide(instruction: Instruction) -> Replacement:
    """Turn a division by a power of two into a multiplication by its reciprocal, which is exact."""
    dividend, divisor = operands_of(instruction)
    number = scalar_of(divisor)
    if dividend.element not in (F32, F64) or not number:
        return None
    is_power_of_two = abs(math.frexp(number)[0]) == 0.5
    return dividend * (1 / number) if is_power_of_two and 2.0**-126 <= abs(number) <= 2.0**126 else None


def _times_one(instruction: Instruction) -> Replacement:
    """Drop a multiplication by one, as LLVM would later. An array of a loop's state may then be seen not to change."""
    for factor, other in (instruction.operands, instruction.operands[::-1]):
        if instruction.array.element in (F32, F64) and scalar_of(factor) == 1:
            return other
    return None


def _power(instruction: Instruction) -> Replacement:
    base, exponent = operands_of(instruction)
    return base * base if scalar_of(exponent) == 2 else None


SIMPLIFICATIONS: Rules = {
    ANY: [_empty_result],
    "bitcast-convert": [_same_shape],
    "broadcast": [_broadcast],
    "clamp": [_scalars_broadcast],
    "concatenate": [_concatenate],
    "constant": [_uniform_constant],
    "convert": [_same_shape],
    "divide": [_divide],
    "dynamic-slice": [_same_shape, _view_of_scalar],
    "dynamic-update-slice": [_update],
    "gather": [_gather, _view_of_scalar],
    "get-tuple-element": [_tuple_element],
    "multiply": [_times_one],
    "negate": [_involution],
    "not": [_involution],
    "pad": [_pad],
    "power": [_power],
    "reduce": [_reduce_repeats, _reduce_padding],
    "reshape": [_same_shape, _view_of_scalar, _reshape],
    "reverse": [_view_of_scalar],
    "select": [_scalars_broadcast],
    "slice": [_same_shape, _view_of_scalar, _slice],
    "transpose": [_view_of_scalar, _transpose],
}
