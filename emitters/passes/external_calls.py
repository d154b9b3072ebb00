"""Turns a custom call through the FFI into the internal `external-call`, whose arrays are the callee's own memory."""

from collections.abc import Sequence

from emitters.hlo import external_calls
from emitters.hlo.builder import HloArray, instructions, make_complex, operation, stack, unpack, unsigned_type
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import TOKEN, U8, ArrayShape, ElementType, TupleShape, component_type, leaves
from emitters.passes.expand.conversions import bitcast_convert
from emitters.passes.layouts import from_stored, stored_shape, to_stored
from hlokiln.format.imports import elements_per_byte


def flatten_external_call(
    call: Instruction, arrays: Sequence[Instruction], effects: Instruction | None
) -> list[Instruction]:
    """Return the arrays that `call` gives for the operands `arrays`, which leave out its tokens.

    A call with a side effect is also given the `effects` so far, and returns their successor after its own results.
    """
    operand_shapes, result_shapes = external_calls.operand_shapes(call), list(leaves(call.shape))
    operand_numbers, result_numbers = _array_numbers(operand_shapes), _array_numbers(result_shapes)
    operands = [_as_memory(HloArray(array), operand_shapes[n]) for n, array in zip(operand_numbers, arrays)]
    shapes = [_memory_shape(result_shapes[number]) for number in result_numbers]
    callee = external_calls.import_of(call)
    aliases = [(result_numbers.index(r), operand_numbers.index(o)) for r, o in callee.aliases if r in result_numbers]
    if effects is not None:
        aliases.append((len(shapes), len(operands)))
        operands.append(HloArray(effects))
        shapes.append(effects.array)
    attributes = {"callee": callee, "aliases": tuple(aliases)}
    stored = unpack(Instruction("external-call", TupleShape(tuple(shapes)), instructions(operands), attributes))
    results = [_from_memory(array, result_shapes[number]) for array, number in zip(stored, result_numbers)]
    return list(instructions([*results, *stored[len(results) :]]))


def _array_numbers(shapes: Sequence[ArrayShape]) -> list[int]:
    return [number for number, shape in enumerate(shapes) if shape.element is not TOKEN]


# The callee's complex numbers are pairs in memory. Spelling that out here keeps `split_complex` from parting them.
# Its elements of 2 or 4 bits are packed. The FFI reports a byte for each as the size, so the buffer has that much room.


def _memory_shape(shape: ArrayShape) -> ArrayShape:
    stored = stored_shape(shape)
    if elements_per_byte(shape.element.name):
        return ArrayShape(U8, (shape.size,))
    return ArrayShape(component_type(shape.element), (*stored.dims, 2)) if shape.element.is_complex else stored


def _as_memory(logical: HloArray, shape: ArrayShape) -> HloArray:
    stored = to_stored(logical, shape)
    if count := elements_per_byte(shape.element.name):
        size = -(-shape.size // count)
        rows = stored.bitcast(unsigned_type(8 // count)).reshape([shape.size]).pad_to([size * count])
        return _bitcast(rows.reshape([size, count]), U8, [size]).pad_to([shape.size])
    return stack([stored.real, stored.imag], stored.rank) if shape.element.is_complex else stored


def _from_memory(memory: HloArray, shape: ArrayShape) -> HloArray:
    if count := elements_per_byte(shape.element.name):
        size = -(-shape.size // count)
        flat = _bitcast(memory[:size], shape.element, [size, count]).reshape([size * count])
        return from_stored(flat[: shape.size].reshape(stored_shape(shape).dims), shape)
    return from_stored(make_complex(memory[..., 0], memory[..., 1]) if shape.element.is_complex else memory, shape)


def _bitcast(array: HloArray, element: ElementType, dims: Sequence[int]) -> HloArray:
    """Return a bitcast between two widths, already expanded, since the result of this pass is flat HLO."""
    return HloArray(bitcast_convert(operation("bitcast-convert", element, dims, array).instruction))
