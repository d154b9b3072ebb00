"""Computes an instruction with its axes in another order, which is how a layout is given to an array.

Every array in the compiler is row-major, so an array in the *order* `p` is the array `transpose(logical, p)`. Most
operations work in any order once their attributes are permuted. For a `reduce`, the order is that of its operands.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from emitters.hlo.builder import HloArray, iota, tuple_element
from emitters.hlo.module import ConvolutionDimensions, Instruction, WindowDimension
from emitters.hlo.opcodes import ELEMENTWISE
from emitters.hlo.reducers import operator_of
from emitters.hlo.shapes import ArrayShape, Shape, TupleShape, leaves

Order: TypeAlias = tuple[int, ...]
"""An array's axes, from the outermost in memory to the innermost."""

_ANY_ORDER = frozenset({*ELEMENTWISE, "bitcast-convert", "concatenate", "map", "pad", "reverse", "slice"})
_BY_AXIS = ("padding", "slice", "window")
"""The attributes that have an entry for each axis."""


def operand_order(instruction: Instruction, order: Order) -> Order | None:
    """Return the order of the operands from which `instruction` is computed in `order` with no transpose, if any."""
    if instruction.opcode == "transpose":
        return tuple(instruction.attributes["dimensions"][axis] for axis in order)
    if instruction.opcode == "reshape":
        return _reshaped_order(order, instruction.array.dims, instruction.operands[0].array.dims)
    if instruction.opcode == "broadcast":
        # The order of a vector or a matrix that is broadcast hardly matters, unlike that of an upsampled image.
        axes = instruction.attributes["dimensions"]
        is_image = sum(size > 1 for size in instruction.operands[0].array.dims) > 2
        return tuple(axes.index(axis) for axis in order if axis in axes) if is_image else None
    return order if _keeps_order(instruction, order) else None


def result_order(instruction: Instruction, order: Order) -> Order | None:
    """Return the order in which `instruction` is computed with no transpose from operands in `order`, if any."""
    if instruction.opcode == "transpose":
        return tuple(map(instruction.attributes["dimensions"].index, order))
    if instruction.opcode == "reshape":
        return _reshaped_order(order, instruction.operands[0].array.dims, instruction.array.dims)
    return order if _keeps_order(instruction, order) else None


def _keeps_order(instruction: Instruction, order: Order) -> bool:
    opcode, attributes = instruction.opcode, instruction.attributes
    if opcode == "get-tuple-element":
        return instruction.operands[0].opcode in ("map", "reduce-window")
    if opcode == "reduce":
        combined = [axis for axis in order if axis in attributes["dimensions"]]
    elif opcode == "reduce-window":
        combined = [axis for axis in order if attributes["window"][axis] != WindowDimension(1)]
    else:
        return opcode in _ANY_ORDER
    # A reducer that is not one simple operator may rely on the order in which it meets the elements.
    return combined == sorted(combined) or operator_of(instruction.calls[0]) is not None


def _reshaped_order(order: Order, dims: Sequence[int], new_dims: Sequence[int]) -> Order | None:
    """Return the order in which `new_dims` has the same bytes as `dims` has in `order`, if there is one."""
    if 0 in dims or math.prod(dims) == 1:
        return None
    long_axes = [axis for axis in order if dims[axis] > 1]
    placed: list[tuple[int, list[int]]] = []
    for axes, new_axes in _equal_groups(dims, new_dims):
        start = long_axes.index(axes[0])
        if long_axes[start : start + len(axes)] != axes:
            return None
        placed.append((start, new_axes))
    moved = iter([axis for _, new_axes in sorted(placed) for axis in new_axes])
    return tuple(axis if size == 1 else next(moved) for axis, size in enumerate(new_dims))


def _equal_groups(dims: Sequence[int], new_dims: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the shortest runs of axes that have equal sizes in both shapes, leaving out the axes of size 1."""
    old, new = ((axis for axis, size in enumerate(sizes) if size > 1) for sizes in (dims, new_dims))
    for first in old:
        axes, new_axes = [first], [next(new)]
        while excess := math.prod(dims[axis] for axis in axes) - math.prod(new_dims[axis] for axis in new_axes):
            if excess > 0:
                new_axes.append(next(new))
            else:
                axes.append(next(old))
        yield axes, new_axes


class Reordering:
    """Rebuilds a computation's instructions, operands first, with those in `orders` computed in their orders."""

    def __init__(self, orders: Mapping[Instruction, Order]) -> None:
        self._orders = orders
        self.logical: dict[Instruction, Instruction] = {}
        """The replacement of each instruction, in the original order of its axes."""
        self._stored: dict[Instruction, tuple[Instruction, Order]] = {}

    def add(self, instruction: Instruction) -> bool:
        """Rebuild `instruction` if it has an order or is a convolution, and return whether that is so."""
        opcode, order = instruction.opcode, self._orders.get(instruction)
        if opcode == "get-tuple-element":
            if instruction.operands[0] not in self._stored:
                return False
            source, order = self._stored[instruction.operands[0]]
            stored = tuple_element(source, instruction.attributes["index"])
        elif opcode == "convolution":
            order = order or tuple(range(instruction.array.rank))
            stored = self._convolution(instruction, order)
        elif order is None:
            return False
        elif opcode == "reduce":
            kept = [axis for axis in range(len(order)) if axis not in instruction.attributes["dimensions"]]
            kept_order = tuple(kept.index(axis) for axis in order if axis in kept)
            stored, order = self._permuted(instruction, order, kept_order), kept_order
        elif opcode == "broadcast":
            stored = self._broadcast(instruction, order).instruction
        elif opcode in ("reshape", "transpose"):
            source_order = operand_order(instruction, order)
            assert source_order is not None
            dims = [instruction.array.dims[axis] for axis in order]
            stored = self._in_order(instruction.operands[0], source_order).reshape(dims).instruction
        else:
            stored = self._permuted(instruction, order, order)
        self._stored[instruction] = stored, order
        if isinstance(stored.shape, ArrayShape):
            self.logical[instruction] = HloArray(stored).transpose(map(order.index, range(len(order)))).instruction
        return True

    def _in_order(self, original: Instruction, order: Order) -> HloArray:
        """Return an operand in `order`. A scalar is returned as it is."""
        stored, its_order = self._stored.get(original, (original, None))
        if its_order == order:
            return HloArray(stored)
        value = HloArray(self.logical.get(original, original))
        if not value.rank:
            return value
        if original.opcode == "broadcast":
            return self._broadcast(original, order)
        if original.opcode == "iota":
            dims = [value.dims[axis] for axis in order]
            return iota(value.element, dims, order.index(original.attributes["iota_dimension"]))
        return value.transpose(order)

    def _broadcast(self, instruction: Instruction, order: Order) -> HloArray:
        (source,), axes = instruction.operands, map(order.index, instruction.attributes["dimensions"])
        return HloArray(self.logical.get(source, source)).broadcast([instruction.array.dims[at] for at in order], axes)

    def _permuted(self, instruction: Instruction, order: Order, own_order: Order) -> Instruction:
        """Return `instruction` on operands in `order`, giving results in `own_order`."""
        attributes: dict[str, Any] = dict(instruction.attributes)
        attributes |= {name: tuple(attributes[name][axis] for axis in order) for name in _BY_AXIS if name in attributes}
        if "dimensions" in attributes:
            attributes["dimensions"] = tuple(sorted(map(order.index, attributes["dimensions"])))
        operands = tuple(self._in_order(operand, order).instruction for operand in instruction.operands)
        shape = _shape_in_order(instruction.shape, own_order)
        return Instruction(instruction.opcode, shape, operands, attributes, instruction.calls)

    def _convolution(self, instruction: Instruction, order: Order) -> Instruction:
        """Return a convolution that takes its operands in whichever orders they have."""
        orders = [self._stored.get(x, (x, tuple(range(len(order)))))[1] for x in instruction.operands]
        labels: list[Any] = []
        for number, own in enumerate([*orders, order]):
            first, second, spatial = instruction.attributes["dim_labels"][3 * number : 3 * number + 3]
            labels += own.index(first), own.index(second), tuple(map(own.index, spatial))
        operands = tuple(self._in_order(*pair).instruction for pair in zip(instruction.operands, orders))
        attributes = {**instruction.attributes, "dim_labels": ConvolutionDimensions(*labels)}
        return Instruction("convolution", _shape_in_order(instruction.shape, order), operands, attributes)


def _shape_in_order(shape: Shape, order: Order) -> Shape:
    arrays = tuple(ArrayShape(array.element, tuple(array.dims[axis] for axis in order)) for array in leaves(shape))
    return TupleShape(arrays) if isinstance(shape, TupleShape) else arrays[0]
