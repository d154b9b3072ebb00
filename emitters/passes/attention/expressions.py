"""Scalar expressions for the elements of arrays. Equal expressions are one object, so they compare with `is`."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from emitters.hlo.builder import HloArray, constant, operation, parameter, tuple_of
from emitters.hlo.equality import operation_summary
from emitters.hlo.module import Computation, Instruction, post_order
from emitters.hlo.opcodes import ELEMENTWISE
from emitters.hlo.reducers import scalar_of
from emitters.hlo.shapes import ArrayShape, ElementType
from emitters.indexing.index_maps import VIEWS
from emitters.passes.attention.digits import Mismatch, Order, require
from emitters.passes.substitution import substitute

_LARGE = 1 << 16
"""A mask of this many elements is not stored if it can be computed from smaller arrays."""
_MOST_STEPS = 64
"""The most instructions, views included, in a mask that is computed again wherever it is used."""
_CHEAP = frozenset({"add", "and", "compare", "convert", "multiply", "negate", "not", "or", "select", "subtract", "xor"})


class Expressions:
    """Builds expressions. Their leaves are constants, and parameters that each stand for an element of some array."""

    def __init__(self) -> None:
        self.arrays: dict[Instruction, tuple[HloArray, Order]] = {}
        """The array behind each leaf that `element_of` has made, and the order that it is in."""
        self._equal: dict[Hashable, Instruction] = {}
        self._steps = 0

    def make(self, opcode: str, element: ElementType, *operands: Instruction, **attributes: Any) -> Instruction:
        return self._shared(Instruction(opcode, ArrayShape(element), operands, attributes))

    def like(self, instruction: Instruction, operands: Sequence[Instruction]) -> Instruction:
        """Return one element of an elementwise `instruction`, given an element of each of its operands."""
        if instruction.opcode == "convert" and operands[0].array.element is instruction.array.element:
            return operands[0]
        if instruction.opcode == "convert" and scalar_of(operands[0]) == 0 and operands[0].array.element.is_integer:
            return self._shared(constant(instruction.array.element, 0).instruction)
        if instruction.opcode == "select" and operands[1].opcode == "select" and operands[1].operands[0] is operands[0]:
            operands = [operands[0], operands[1].operands[1], operands[2]]
        return self.make(instruction.opcode, instruction.array.element, *operands, **instruction.attributes)

    def element_of(self, value: Instruction, order: Order) -> Instruction:
        """Return an element of an array that is not traced.

        A large mask that follows from positions and from smaller arrays is spelled out, so that it takes no memory.
        """
        self._steps, views = 0, tuple[Instruction, ...]()
        while value.opcode in VIEWS:
            value, views = value.operands[0], (value, *views)
        try:
            return self._spelled_out(value, views, order)
        except Mismatch:
            return self._leaf(value, views, order)

    def uniform(self, value: Instruction, depth: int = 4) -> Instruction | None:
        """Return the one value of an array that is computed from scalar constants, or None for any other array."""
        while value.opcode in VIEWS:
            value = value.operands[0]
        if value.opcode == "constant" and value.array.size == 1:
            return self.make("constant", value.array.element, literal=value.attributes["literal"].reshape(()))
        if value.opcode not in ELEMENTWISE or not depth:
            return None
        operands = [found for operand in value.operands if (found := self.uniform(operand, depth - 1))]
        return self.like(value, operands) if len(operands) == len(value.operands) else None

    def _spelled_out(self, value: Instruction, views: tuple[Instruction, ...], order: Order) -> Instruction:
        """Return an element of `value` as it is seen through the `views`, the innermost of which comes first."""
        self._steps += 1
        require(self._steps <= _MOST_STEPS)
        if number := self.uniform(value):
            return number
        if value.opcode in VIEWS:
            return self._spelled_out(value.operands[0], (value, *views), order)
        if value.array.size < _LARGE or value.opcode == "iota":
            return self._leaf(value, views, order)
        require(value.opcode in _CHEAP and all(operand.array.dims for operand in value.operands))
        return self.like(value, [self._spelled_out(operand, views, order) for operand in value.operands])

    def _leaf(self, value: Instruction, views: tuple[Instruction, ...], order: Order) -> Instruction:
        seen_as = tuple((view.opcode, view.array.dims, *view.attributes.values()) for view in views)
        leaf = self.make("parameter", value.array.element, number=(value, seen_as, order))
        array = HloArray(value)
        for view in views:
            array = operation(view.opcode, array.element, view.array.dims, array, **view.attributes)
        self.arrays.setdefault(leaf, (array, order))
        return leaf

    def _shared(self, expression: Instruction) -> Instruction:
        return self._equal.setdefault((operation_summary(expression), expression.operands), expression)


def parts_of(expressions: Iterable[Instruction], known: Iterable[Instruction] = ()) -> list[Instruction]:
    """Return the expressions and all of their parts, with operands first, but not the parts of the `known` ones."""
    stops = set(known)
    return post_order(expressions, lambda part: () if part in stops else part.operands)


def function_of(
    results: Sequence[Instruction], arguments: Sequence[Instruction], derived: Mapping[Instruction, Instruction] = {}
) -> Computation:
    """Return the computation of the `results` from the expressions `arguments`, which must be all that they need.

    `derived` gives another way to compute some of their parts.
    """
    new = {argument: parameter(number, argument.shape) for number, argument in enumerate(arguments)}
    parameters = tuple(new.values())
    for part in parts_of(results, [*arguments, *derived]):
        if part in derived and part not in new:
            (new[part],) = substitute([derived[part]], new)
        require(part in new or part.opcode not in ("parameter", "reduce"))
    return Computation(parameters, tuple_of(substitute(results, new)))
