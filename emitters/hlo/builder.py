"""Builds HLO graphs in NumPy's notation, for the passes that replace one instruction with many.

An `HloArray` wraps an instruction, and each operator or method returns a new one, so `(x - mean) * scale` builds a
subtraction, a multiplication and the broadcasts that they need. Nothing here checks HLO's rules, because the callers
start from verified instructions. A Python function that becomes a computation, such as a loop's body or a reducer, must
use only its own arguments, because HLO has no closures.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np

from emitters.hlo.module import Computation, Instruction, WindowDimension
from emitters.hlo.shapes import (
    COMPLEX_OF,
    ELEMENT_TYPES,
    F32,
    PRED,
    S32,
    ArrayShape,
    ElementType,
    Shape,
    TupleShape,
    component_type,
)

Operand: TypeAlias = "HloArray | complex"
"""An array, or a Python number, which becomes a constant of the type of the array that it is combined with."""
_Subscript: TypeAlias = int | slice | EllipsisType | None


def unsigned_type(bits: int) -> ElementType:
    return ELEMENT_TYPES[f"u{bits}"]


def _operator(opcode: str) -> Callable[["HloArray", Operand], "HloArray"]:
    return lambda self, other: elementwise(opcode, self, other)


def _reflected(opcode: str) -> Callable[["HloArray", Operand], "HloArray"]:
    return lambda self, other: elementwise(opcode, other, self)


def _comparison(direction: str) -> Callable[["HloArray", Operand], "HloArray"]:
    return lambda self, other: compare(self, other, direction)


class HloArray:
    """An instruction with an array shape. Operators broadcast as NumPy's do, and `>>` is the logical shift.

    `==` keeps its Python meaning; the methods `eq` and `ne` compare elements.
    """

    __slots__ = ("dims", "element", "instruction", "rank")

    def __init__(self, instruction: Instruction) -> None:
        self.instruction = instruction
        self.element, self.dims, self.rank = instruction.array.element, instruction.array.dims, instruction.array.rank

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _operator("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _operator("divide"), _reflected("divide")
    __mod__ = _operator("remainder")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shift-left"), _operator("shift-right-logical")
    __lt__, __le__, __gt__, __ge__ = _comparison("LT"), _comparison("LE"), _comparison("GT"), _comparison("GE")
    eq, ne = _comparison("EQ"), _comparison("NE")

    def __neg__(self) -> "HloArray":
        return elementwise("negate", self)

    def __invert__(self) -> "HloArray":
        return elementwise("not", self)

    def __abs__(self) -> "HloArray":
        return operation("abs", component_type(self.element), self.dims, self)

    def __matmul__(self, other: "HloArray") -> "HloArray":
        """Return the product of two matrices, or of two stacks of matrices with the same batch dimensions."""
        return dot(self, other, (self.rank - 1, other.rank - 2), batch=self.rank - 2)

    def __getitem__(self, key: _Subscript | tuple[_Subscript, ...]) -> "HloArray":
        """Return the slice that NumPy's basic indexing would. Steps must be positive."""
        subscripts = list(key) if isinstance(key, tuple) else [key]
        if ... not in subscripts:
            subscripts.append(...)
        gap = subscripts.index(...)
        indexed_axes = sum(isinstance(subscript, int | slice) for subscript in subscripts)
        subscripts[gap : gap + 1] = [slice(None)] * (self.rank - indexed_axes)
        ranges: list[range] = []
        dims: list[int] = []
        for subscript in subscripts:
            if isinstance(subscript, slice):
                ranges.append(range(self.dims[len(ranges)])[subscript])
                dims.append(len(ranges[-1]))
            elif isinstance(subscript, int):
                position = range(self.dims[len(ranges)])[subscript]
                ranges.append(range(position, position + 1))
            else:
                dims.append(1)
        sizes = tuple(map(len, ranges))
        if sizes == self.dims:
            return self.reshape(dims)
        bounds = tuple((r.start, max(r.start, r.stop), r.step) for r in ranges)
        return operation("slice", self.element, sizes, self, slice=bounds).reshape(dims)

    @property
    def real(self) -> "HloArray":
        return operation("real", component_type(self.element), self.dims, self) if self.element.is_complex else self

    @property
    def imag(self) -> "HloArray":
        if not self.element.is_complex:
            return full(self.element, self.dims, 0)
        return operation("imag", component_type(self.element), self.dims, self)

    def conj(self) -> "HloArray":
        return make_complex(self.real, -self.imag) if self.element.is_complex else self

    def convert(self, element: ElementType) -> "HloArray":
        return self if element is self.element else operation("convert", element, self.dims, self)

    def widen(self) -> "HloArray":
        """Convert a float type narrower than f32 to f32, so that a long calculation rounds to it only at the end."""
        return self.convert(F32) if self.element.is_float and self.element.bits < 32 else self

    def bitcast(self, element: ElementType) -> "HloArray":
        """Return the same bits as another type of the same width."""
        return self if element is self.element else operation("bitcast-convert", element, self.dims, self)

    def reshape(self, dims: Iterable[int]) -> "HloArray":
        dims = tuple(dims)
        return self if dims == self.dims else operation("reshape", self.element, dims, self)

    def transpose(self, order: Iterable[int]) -> "HloArray":
        order = tuple(order)
        if order == tuple(range(self.rank)):
            return self
        return operation("transpose", self.element, (self.dims[axis] for axis in order), self, dimensions=order)

    def move_axis(self, source: int, destination: int) -> "HloArray":
        order = list(range(self.rank))
        order.insert(destination % self.rank, order.pop(source))
        return self.transpose(order)

    def reverse(self, *axes: int) -> "HloArray":
        return operation("reverse", self.element, self.dims, self, dimensions=axes)

    def broadcast(self, dims: Sequence[int], axes: Iterable[int]) -> "HloArray":
        """Broadcast as HLO does: this array's dimensions become the `axes` of the result."""
        return operation("broadcast", self.element, dims, self, dimensions=tuple(axes))

    def broadcast_to(self, dims: Sequence[int]) -> "HloArray":
        """Broadcast as NumPy does: the last dimensions are aligned, and those of size 1 are stretched."""
        if tuple(dims) == self.dims:
            return self
        kept = [axis for axis, size in enumerate(self.dims, len(dims) - self.rank) if size == dims[axis]]
        return self.reshape(dims[axis] for axis in kept).broadcast(dims, kept)

    def pad_to(self, dims: Sequence[int]) -> "HloArray":
        """Return this array extended to `dims` with zeros at the end of each dimension."""
        if tuple(dims) == self.dims:
            return self
        return self.pad([(0, new - old, 0) for old, new in zip(self.dims, dims)], constant(self.element, 0))

    def pad(self, padding: Sequence[tuple[int, int, int]], filler: "HloArray") -> "HloArray":
        """Return this array with so many of `filler` before, after and between the elements of each dimension."""
        dims = (low + size + high + max(size - 1, 0) * gap for size, (low, high, gap) in zip(self.dims, padding))
        return operation("pad", self.element, dims, self, filler, padding=tuple(padding))

    def read(self, axis: int, start: "HloArray", size: int = 1) -> "HloArray":
        """Return a dynamic slice of `size` positions along `axis`, from a `start` that is known only at run time."""
        dims = (*self.dims[:axis], size, *self.dims[axis + 1 :])
        return operation(
            "dynamic-slice", self.element, dims, self, *self._start_indices(axis, start), dynamic_slice_sizes=dims
        )

    def write(self, axis: int, start: "HloArray", update: "HloArray") -> "HloArray":
        """Return this array with `update` in place of the positions from `start` along `axis`."""
        return operation(
            "dynamic-update-slice", self.element, self.dims, self, update, *self._start_indices(axis, start)
        )

    def _start_indices(self, axis: int, start: "HloArray") -> list["HloArray"]:
        return [start if other == axis else constant(start.element, 0) for other in range(self.rank)]

    def reduce(self, opcode: str, initial: complex, axes: Sequence[int]) -> "HloArray":
        """Reduce by the binary `opcode`. The `axes` are kept with size 1, so that the result broadcasts back."""
        reducer = computation(lambda a, b: elementwise(opcode, a, b), [self.element] * 2)
        dims = [size for axis, size in enumerate(self.dims) if axis not in axes]
        start = constant(self.element, initial)
        result = operation("reduce", self.element, dims, self, start, calls=(reducer,), dimensions=tuple(axes))
        return result.reshape(1 if axis in axes else size for axis, size in enumerate(self.dims))

    def sum(self, *axes: int) -> "HloArray":
        return self.reduce("add", 0, axes)


def operation(
    opcode: str,
    element: ElementType,
    dims: Iterable[int],
    *operands: HloArray,
    calls: tuple[Computation, ...] = (),
    **attributes: Any,
) -> HloArray:
    """Return a new instruction of any opcode that has an array shape."""
    return HloArray(Instruction(opcode, ArrayShape(element, tuple(dims)), instructions(operands), attributes, calls))


def instructions(arrays: Iterable[HloArray]) -> tuple[Instruction, ...]:
    return tuple(array.instruction for array in arrays)


def operands_of(instruction: Instruction) -> list[HloArray]:
    return [HloArray(operand) for operand in instruction.operands]


def constant(element: ElementType, value: complex) -> HloArray:
    return operation("constant", element, (), literal=np.array(value, element.dtype))


def full(element: ElementType, dims: Sequence[int], value: complex) -> HloArray:
    return constant(element, value).broadcast_to(dims)


def iota(element: ElementType, dims: Sequence[int], axis: int = 0) -> HloArray:
    return operation("iota", element, dims, iota_dimension=axis)


@functools.lru_cache(maxsize=1024)
def broadcast_dims(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    """Return the dimensions to which NumPy would broadcast arrays of these shapes."""
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(sizes)) + sizes for sizes in shapes]
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*padded))


def _aligned(operands: Sequence[Operand], dims: tuple[int, ...] = ()) -> list[HloArray]:
    """Return the operands broadcast against each other and `dims`. Python numbers take the first array's type."""
    arrays = [operand for operand in operands if isinstance(operand, HloArray)]
    if any(array.dims != dims for array in arrays):
        dims = broadcast_dims(dims, *(array.dims for array in arrays))
    return [(x if isinstance(x, HloArray) else constant(arrays[0].element, x)).broadcast_to(dims) for x in operands]


def elementwise(opcode: str, *operands: Operand) -> HloArray:
    """Return an elementwise operation whose result has the type of its operands."""
    arrays = _aligned(operands)
    return operation(opcode, arrays[0].element, arrays[0].dims, *arrays)


def compare(lhs: Operand, rhs: Operand, direction: str, total_order: bool = False) -> HloArray:
    arrays = _aligned((lhs, rhs))
    return operation("compare", PRED, arrays[0].dims, *arrays, direction=direction, total_order=total_order)


def where(condition: HloArray, on_true: Operand, on_false: Operand) -> HloArray:
    yes, no = _aligned((on_true, on_false), condition.dims)
    return operation("select", yes.element, yes.dims, condition.broadcast_to(yes.dims), yes, no)


def make_complex(real: Operand, imag: Operand) -> HloArray:
    parts = _aligned((real, imag))
    return operation("complex", COMPLEX_OF[parts[0].element], parts[0].dims, *parts)


def concatenate(arrays: Sequence[HloArray], axis: int) -> HloArray:
    dims = list(arrays[0].dims)
    dims[axis] = sum(array.dims[axis] for array in arrays)
    return operation("concatenate", arrays[0].element, dims, *arrays, dimensions=(axis,))


def stack(arrays: Sequence[HloArray], axis: int) -> HloArray:
    """Return the arrays joined along a new `axis`."""
    return concatenate([array.reshape((*array.dims[:axis], 1, *array.dims[axis:])) for array in arrays], axis)


def in_parts(array: HloArray, axis: int, parts: int) -> tuple[HloArray, HloArray]:
    """Cut `axis` into equal `parts`. Return those stacked along a new first axis, and the remainder of the array."""
    size, before = array.dims[axis] // parts, (slice(None),) * axis
    head = array[(*before, slice(parts * size))].reshape((*array.dims[:axis], parts, size, *array.dims[axis + 1 :]))
    return head.move_axis(axis, 0), array[(*before, slice(parts * size, None))]


def dot(
    lhs: HloArray, rhs: HloArray, contracting: tuple[int, int], batch: int = 0, element: ElementType | None = None
) -> HloArray:
    """Contract one axis of each operand. The first `batch` axes of both are batch dimensions.

    The result has the type `element`, or else that of `lhs`.
    """
    left, right = contracting
    return operation(
        "dot",
        element or lhs.element,
        (*lhs.dims[:left], *lhs.dims[left + 1 :], *rhs.dims[batch:right], *rhs.dims[right + 1 :]),
        lhs,
        rhs,
        lhs_batch_dims=tuple(range(batch)),
        rhs_batch_dims=tuple(range(batch)),
        lhs_contracting_dims=(left,),
        rhs_contracting_dims=(right,),
        algorithm="unset",
    )


def tuple_shape(arrays: Iterable[HloArray]) -> TupleShape:
    return TupleShape(tuple(array.instruction.shape for array in arrays))


def tuple_of(elements: Sequence[Instruction]) -> Instruction:
    return Instruction("tuple", TupleShape(tuple(element.shape for element in elements)), tuple(elements))


def pack(arrays: Sequence[HloArray]) -> Instruction:
    """Return a `tuple` instruction of the arrays."""
    return tuple_of(instructions(arrays))


def tuple_element(source: Instruction, index: int) -> Instruction:
    assert isinstance(source.shape, TupleShape), source
    return Instruction("get-tuple-element", source.shape.elements[index], (source,), {"index": index})


def unpack(source: Instruction) -> list[HloArray]:
    """Return the elements of a tuple of arrays."""
    assert isinstance(source.shape, TupleShape), source
    return [HloArray(tuple_element(source, index)) for index in range(len(source.shape.elements))]


def sort(arrays: Sequence[HloArray], axis: int, precedes: Callable[[HloArray, HloArray], HloArray]) -> list[HloArray]:
    """Sort the first array along `axis` by `precedes`, and return all the arrays permuted in that way."""
    elements = [array.element for array in arrays for _ in range(2)]
    calls = (computation(lambda a, b, *_: [precedes(a, b)], elements),)
    return unpack(Instruction("sort", tuple_shape(arrays), instructions(arrays), {"dimensions": (axis,)}, calls))


def windows_along(size: int, w: WindowDimension) -> int:
    """Return the number of places that a window takes along a dimension of `size` elements."""
    padded = w.low + max((size - 1) * w.base_dilation + 1, 0) + w.high
    return max((padded - (w.size - 1) * w.window_dilation - 1) // w.stride + 1, 0)


def reduce_window(
    arrays: Sequence[HloArray],
    initial: Sequence[complex],
    window: Sequence[WindowDimension],
    reducer: Callable[..., HloArray | Sequence[HloArray]],
) -> list[HloArray]:
    """Reduce each window of some arrays of one shape. `reducer` takes a scalar of each array, and then another."""
    elements, dims = [array.element for array in arrays], tuple(map(windows_along, arrays[0].dims, window))
    shapes = tuple(ArrayShape(element, dims) for element in elements)
    operands, calls = instructions([*arrays, *map(constant, elements, initial)]), (computation(reducer, elements * 2),)
    shape = TupleShape(shapes) if len(arrays) > 1 else shapes[0]
    result = Instruction("reduce-window", shape, operands, {"window": tuple(window)}, calls)
    return unpack(result) if len(arrays) > 1 else [HloArray(result)]


def parameter(number: int, shape: Shape) -> Instruction:
    return Instruction("parameter", shape, attributes={"number": number})


def computation(function: Callable[..., HloArray | Sequence[HloArray]], elements: Sequence[ElementType]) -> Computation:
    """Return a reducer or a comparator, built by calling `function` on one scalar parameter for each of `elements`."""
    parameters = tuple(parameter(number, ArrayShape(element)) for number, element in enumerate(elements))
    result = function(*map(HloArray, parameters))
    return Computation(parameters, result.instruction if isinstance(result, HloArray) else pack(result))


def while_loop(
    condition: Callable[..., HloArray],
    body: Callable[..., Sequence[HloArray]],
    state: Sequence[HloArray],
    fixed: Sequence[HloArray] = (),
) -> list[HloArray]:
    """Build a loop that replaces `state` by `body(*state, *fixed)` while `condition(*state, *fixed)` holds.

    Return the final state. `fixed` passes in the arrays that the loop reads but does not change.
    """
    initial = pack([*state, *fixed])
    tested, carried = parameter(0, initial.shape), parameter(0, initial.shape)
    values = unpack(carried)
    calls = (
        Computation((tested,), condition(*unpack(tested)).instruction),
        Computation((carried,), pack([*body(*values), *values[len(state) :]])),
    )
    return unpack(Instruction("while", initial.shape, (initial,), calls=calls))[: len(state)]


def for_loop(
    steps: range, body: Callable[..., Sequence[HloArray]], state: Sequence[HloArray], fixed: Sequence[HloArray] = ()
) -> list[HloArray]:
    """Build a loop that replaces `state` by `body(step, *state, *fixed)` for each of the ascending `steps`.

    Return the final state. A single step is built in line, with no loop.
    """
    first = constant(S32, steps.start)
    if len(steps) == 1:
        return list(body(first, *state, *fixed))
    return while_loop(
        lambda step, *_: step < steps.stop,
        lambda step, *values: [step + steps.step, *body(step, *values)],
        [first, *state],
        fixed,
    )[1:]
