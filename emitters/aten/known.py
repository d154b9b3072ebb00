"""Works out the indices that depend on no input, such as positions and the source pixels of an upsampling.

Such an index needs no check at run time, and a regular one needs no gather.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from emitters.hlo.builder import HloArray
from emitters.hlo.module import Instruction

_LARGEST = 1 << 16
_DEEPEST = 12

_ELEMENTWISE: Mapping[str, Callable[..., Any]] = {
    "add": np.add,
    "convert": np.asarray,
    "floor": np.floor,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "multiply": np.multiply,
    "subtract": np.subtract,
}


def known_values(x: HloArray) -> NDArray[Any] | None:
    """Return the values of a small array that is simple arithmetic on counters and constants, or else None."""
    return _values(x.instruction, _DEEPEST)


def _values(instruction: Instruction, depth: int) -> NDArray[Any] | None:
    opcode = instruction.opcode
    is_simple = opcode in _ELEMENTWISE or opcode in ("broadcast", "constant", "iota", "reshape", "slice")
    if not depth or not is_simple or instruction.array.size > _LARGEST:
        return None
    operands = []
    for operand in instruction.operands:
        if (values := _values(operand, depth - 1)) is None:
            return None
        operands.append(values)
    return np.asarray(_apply(instruction, operands)).astype(instruction.array.element.dtype, copy=False)


def _apply(instruction: Instruction, operands: list[NDArray[Any]]) -> Any:
    dims, attributes = instruction.array.dims, instruction.attributes

    def spread(values: NDArray[Any], axes: tuple[int, ...]) -> NDArray[Any]:
        return np.broadcast_to(np.expand_dims(values, [axis for axis in range(len(dims)) if axis not in axes]), dims)

    match instruction.opcode:
        case "constant":
            return attributes["literal"]
        case "iota":
            return spread(np.arange(dims[attributes["iota_dimension"]]), (attributes["iota_dimension"],))
        case "broadcast":
            return spread(operands[0], attributes["dimensions"])
        case "reshape":
            return operands[0].reshape(dims)
        case "slice":
            return operands[0][tuple(slice(*bounds) for bounds in attributes["slice"])]
    return _ELEMENTWISE[instruction.opcode](*operands)


def as_progression(index: HloArray, size: int) -> tuple[range, int] | None:
    """If an index steps evenly through `size` positions, return those that it takes and how often it repeats each."""
    values = known_values(index)
    if values is None or not values.size or values.min() < 0 or values.max() >= size:
        return None
    flat = values.ravel()
    repeats = int(np.argmax(flat != flat[0])) or flat.size
    step = int(flat[repeats] - flat[0]) if repeats < flat.size else 1
    places = range(int(flat[0]), int(flat[-1]) + 1, max(step, 1))
    return (places, repeats) if np.array_equal(flat, np.repeat(places, repeats)) else None
