"""Turns a custom call through the FFI into the internal `external-call`, whose arrays are the callee's own memory."""

from collections.abc import Sequence

from emitters.hlo import external_calls
from emitters.hlo.builder import HloArray, instructions, make_complex, stack, unpack
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import TOKEN, ArrayShape, TupleShape, component_type, leaves
from emitters.passes.layouts import from_stored, stored_shape, to_stored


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
    aliases = [
        (result_numbers.index(result), operand_numbers.index(operand))
        for path, operand in call.attributes["output_to_operand_aliasing"]
        if (result := path[0] if path else 0) in result_numbers
    ]
    if effects is not None:
        aliases.append((len(shapes), len(operands)))
        operands.append(HloArray(effects))
        shapes.append(effects.array)
    attributes = {"callee": external_calls.import_of(call), "aliases": tuple(aliases)}
    stored = unpack(Instruction("external-call", TupleShape(tuple(shapes)), instructions(operands), attributes))
    results = [_from_memory(array, result_shapes[number]) for array, number in zip(stored, result_numbers)]
    return list(instructions([*results, *stored[len(results) :]]))


def _array_numbers(shapes: Sequence[ArrayShape]) -> list[int]:
    return [number for number, shape in enumerate(shapes) if shape.element is not TOKEN]


# The callee's complex numbers are pairs in memory. Spelling that out here keeps `split_complex` from parting them.


def _memory_shape(shape: ArrayShape) -> ArrayShape:
    stored = stored_shape(shape)
    return ArrayShape(component_type(shape.element), (*stored.dims, 2)) if shape.element.is_complex else stored


def _as_memory(logical: HloArray, shape: ArrayShape) -> HloArray:
    stored = to_stored(logical, shape)
    return stack([stored.real, stored.imag], stored.rank) if shape.element.is_complex else stored


def _from_memory(memory: HloArray, shape: ArrayShape) -> HloArray:
    return from_stored(make_complex(memory[..., 0], memory[..., 1]) if shape.element.is_complex else memory, shape)
