"""Refuses shapes and instruction counts that exceed the bounds in `emitters/limits.py`.

The readers call these checks as they go, so a huge module is refused before it has used much time or memory.
"""

import math

from emitters import limits
from emitters.hlo.rules.checks import require
from emitters.hlo.shapes import TOKEN, ArrayShape, Shape, TupleShape
from hlokiln.errors import ModuleTooLarge


def check_instruction_count(count: int) -> None:
    if count > limits.INSTRUCTIONS:
        raise ModuleTooLarge(f"the module exceeds the limit of {limits.INSTRUCTIONS} instructions")


class ShapeChecker:
    """Checks shapes against the limits, and visits each shape object once.

    Tuples often share their elements, so a walk that did not remember them could take exponential time.
    """

    def __init__(self) -> None:
        # Maps a shape's id to what `check` returns. Each entry also holds the shape, so that the id is not reused.
        self._checked: dict[int, tuple[int, int, Shape]] = {}

    def check(self, shape: Shape, depth: int = 0) -> tuple[int, int]:
        """Check a shape inside `depth` tuples. Return how deep its own tuples nest, and how many elements they hold."""
        if id(shape) not in self._checked:
            height = count = 0
            if isinstance(shape, TupleShape):
                check_tuple_depth(depth + 1)
                inner = [self.check(element, depth + 1) for element in shape.elements]
                height = 1 + max((height for height, _ in inner), default=0)
                count = sum(1 + count for _, count in inner)
                check_tuple_depth(height)
                if count > limits.TUPLE_ELEMENTS:
                    raise ModuleTooLarge(f"a tuple of {count} elements exceeds the limit of {limits.TUPLE_ELEMENTS}")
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
    """Refuse an array shape that is ill-formed or too large."""
    if shape.rank > limits.RANK:
        raise ModuleTooLarge(f"an array's rank of {shape.rank} exceeds the limit of {limits.RANK}")
    require(shape.element is not TOKEN or not shape.dims, "a token cannot have dimensions")
    require(min(shape.dims, default=0) >= 0, "{} has a negative dimension", shape)
    if shape.layout is not None:
        is_permutation = sorted(shape.layout) == list(range(shape.rank))
        require(is_permutation, "the layout of {} must name each dimension exactly once", shape)
    # Dimensions of size 0 are left out of the product, because an empty array's strides must not overflow either.
    if math.prod(filter(None, shape.dims)) * shape.element.size > limits.ARRAY_BYTES:
        raise ModuleTooLarge(f"{shape} exceeds the limit of {limits.ARRAY_BYTES} bytes for one array")
