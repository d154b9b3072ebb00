"""Holds shapes and instruction counts to the limits. The readers check as they go, before a module grows costly."""

import math

from emitters import limits
from emitters.hlo.rules.checks import require
from emitters.hlo.shapes import TOKEN, ArrayShape, Shape, TupleShape
from hlokiln.errors import ModuleTooLarge


def check_instruction_count(count: int) -> None:
    if count > limits.INSTRUCTIONS:
        raise ModuleTooLarge(f"the module is past the limit of {limits.INSTRUCTIONS} instructions")


class ShapeChecker:
    """Checks shapes, each object once: a tuple's elements are often shared."""

    def __init__(self) -> None:
        # Holding the shape keeps its id from being reused.
        self._checked: dict[int, tuple[int, int, Shape]] = {}

    def check(self, shape: Shape, depth: int = 0) -> tuple[int, int]:
        """Returns how deep the tuples in `shape` nest, and how many elements they hold."""
        if id(shape) not in self._checked:
            height = count = 0
            if isinstance(shape, TupleShape):
                check_tuple_depth(depth + 1)
                inner = [self.check(element, depth + 1) for element in shape.elements]
                height = 1 + max((height for height, _ in inner), default=0)
                count = sum(1 + count for _, count in inner)
                check_tuple_depth(height)
                if count > limits.TUPLE_ELEMENTS:
                    raise ModuleTooLarge(f"a tuple of {count} elements is past the limit of {limits.TUPLE_ELEMENTS}")
            else:
                check_array(shape)
            self._checked[id(shape)] = (height, count, shape)
        return self._checked[id(shape)][:2]


def check_tuple_depth(depth: int) -> None:
    if depth > limits.TUPLE_DEPTH:
        raise tuples_too_deep()


def tuples_too_deep() -> ModuleTooLarge:
    return ModuleTooLarge(f"tuples nest deeper than the limit of {limits.TUPLE_DEPTH}")


def check_array(shape: ArrayShape) -> None:
    if shape.rank > limits.RANK:
        raise ModuleTooLarge(f"a rank of {shape.rank} is past the limit of {limits.RANK}")
    require(shape.element is not TOKEN or not shape.dims, "a token has no dimensions")
    require(min(shape.dims, default=0) >= 0, "{} has a negative dimension", shape)
    if shape.layout is not None:
        require(sorted(shape.layout) == list(range(shape.rank)), "the layout of {} must name each dimension", shape)
    # An empty array still has strides, and they must not overflow either.
    if math.prod(filter(None, shape.dims)) * shape.element.size > limits.ARRAY_BYTES:
        raise ModuleTooLarge(f"{shape} is past the limit of {limits.ARRAY_BYTES} bytes for one array")
