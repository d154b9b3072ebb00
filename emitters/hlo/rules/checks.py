"""The checks that many shape rules share. An argument `what` is how a refusal names the thing that was checked."""

from collections.abc import Iterable, Sequence

from emitters import limits
from emitters.hlo.module import Computation, Instruction
from emitters.hlo.refusals import brief, counted
from emitters.hlo.shapes import TOKEN, ArrayShape, ElementType, Shape, TupleShape, compatible, without_layout
from hlokiln.errors import InvalidModule, ModuleTooLarge


def require(condition: object, message: str, *values: object) -> None:
    """Refuse the module unless `condition` holds. The message is formatted with `values` only if it is needed."""
    if not condition:
        raise InvalidModule(message.format(*map(brief, values)))


def as_array(shape: Shape, what: str) -> ArrayShape:
    """Return `shape`, refusing a tuple or a token."""
    if not isinstance(shape, ArrayShape) or shape.element is TOKEN:
        raise InvalidModule(f"{what} must be an array, not {brief(shape)}")
    return shape


def arrays(instruction: Instruction) -> list[ArrayShape]:
    """Return the operands' shapes, refusing a tuple or a token."""
    return [as_array(operand.shape, "each operand") for operand in instruction.operands]


def declared(instruction: Instruction) -> ArrayShape:
    """Return the result's shape as written, for the operations whose operands do not decide it."""
    return as_array(instruction.shape, "the result")


def expect(shape: Shape, expected: Shape, what: str) -> None:
    """Refuse `shape` unless it equals `expected` apart from layouts."""
    if not compatible(shape, expected):
        raise InvalidModule(f"{what} must be {brief(without_layout(expected))}, not {brief(without_layout(shape))}")


def same_dims(shapes: Sequence[ArrayShape], what: str) -> tuple[int, ...]:
    """Return the dimensions that all of `shapes` must share."""
    for shape in shapes:
        require(shape.dims == shapes[0].dims, "{} have different dimensions: {} and {}", what, shapes[0], shape)
    return shapes[0].dims


def axes(listed: Sequence[int], rank: int, what: str) -> None:
    """Check that `listed` names dimensions of an array of `rank`, each at most once."""
    for axis in listed:
        require(0 <= axis < rank, "{} must be in [0, {}), not {}", what, rank, axis)
    require(len(set(listed)) == len(listed), "{} must not repeat a dimension, but {} does", what, list(listed))


def sorted_axes(listed: Sequence[int], rank: int, what: str) -> None:
    axes(listed, rank, what)
    require(list(listed) == sorted(listed), "{} must be in ascending order, not {}", what, list(listed))


def only_axis(instruction: Instruction, rank: int) -> int:
    """Return the single dimension that the attribute `dimensions` must name."""
    listed: tuple[int, ...] = instruction.attributes["dimensions"]
    require(len(listed) == 1, "the attribute dimensions must name one dimension, not {}", len(listed))
    axes(listed, rank, "dimensions")
    return listed[0]


def one_per_dimension(values: Sequence[object], rank: int, what: str) -> None:
    if len(values) != rank:
        entries = counted(rank, "entry", "entries")
        raise InvalidModule(f"{what} must have {entries}, one for each dimension, not {len(values)}")


def bounded(values: Iterable[int], what: str) -> None:
    """Refuse strides, paddings or window sizes so large that index arithmetic on them could overflow."""
    if any(abs(value) > limits.ARRAY_BYTES for value in values):
        raise ModuleTooLarge(f"{what} exceeds the limit of {limits.ARRAY_BYTES}")


def without(dims: Sequence[int], dropped: Sequence[int]) -> tuple[int, ...]:
    """Return `dims` without the dimensions at the positions `dropped`."""
    return tuple(size for axis, size in enumerate(dims) if axis not in dropped)


def scalars(shapes: Iterable[ArrayShape]) -> list[ArrayShape]:
    """Return a scalar shape for the element type of each of `shapes`."""
    return [ArrayShape(shape.element) for shape in shapes]


def one_or_tuple(shapes: Sequence[Shape]) -> Shape:
    """Return the result shape of a variadic operation: a single shape as it is, and several as a tuple."""
    return shapes[0] if len(shapes) == 1 else TupleShape(tuple(shapes))


def signature(callee: Computation, parameters: Sequence[Shape], result: Shape | None = None) -> Shape:
    """Check the shapes of a computation's parameters and, if `result` is given, of its root. Return the root's."""
    name = f"computation '{brief(callee.name)}'"
    count = len(callee.parameters)
    require(count == len(parameters), "{} must have {}, not {}", name, counted(len(parameters), "parameter"), count)
    for number, (parameter, shape) in enumerate(zip(callee.parameters, parameters)):
        expect(parameter.shape, shape, f"parameter {number} of {name}")
    if result is not None:
        expect(callee.root.shape, result, f"the result of {name}")
    return callee.root.shape


def reducer(callee: Computation, inputs: Sequence[ArrayShape]) -> None:
    """Check that `callee` takes two sets of scalars of the types of `inputs`, and returns one such set."""
    accumulators = scalars(inputs)
    signature(callee, accumulators * 2, one_or_tuple(accumulators))


def integer(element: ElementType, what: str) -> None:
    require(element.is_integer, "{} must be of an integer type, not {}", what, element)
