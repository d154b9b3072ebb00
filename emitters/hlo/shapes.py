"""HLO's element types, and its shapes: arrays, tokens and tuples of them."""

import enum
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hlokiln.format.dtypes import DTYPES


class Kind(enum.Enum):
    """The family of an element type. The opcode table says by kind which types an operation takes."""

    PRED = "pred"
    SIGNED = "signed integer"
    UNSIGNED = "unsigned integer"
    FLOAT = "floating-point"
    COMPLEX = "complex"
    TOKEN = "token"


class ElementType:
    """One of HLO's primitive types. There is one instance of each, so `is` compares them.

    `bits` is the width of a value, and `size` the bytes that it takes in memory: a whole byte for the narrower types.
    """

    __slots__ = ("bits", "is_complex", "is_float", "is_integer", "kind", "name", "size")

    def __init__(self, name: str, kind: Kind, bits: int) -> None:
        self.name, self.kind, self.bits = name, kind, bits
        self.size = -(-bits // 8)
        self.is_integer = kind in (Kind.SIGNED, Kind.UNSIGNED)
        self.is_float = kind is Kind.FLOAT
        self.is_complex = kind is Kind.COMPLEX

    @property
    def dtype(self) -> np.dtype[Any]:
        """Return the NumPy dtype. It is looked up on demand, because that of a narrow type imports `ml_dtypes`."""
        return np.dtype("V0") if self.kind is Kind.TOKEN else DTYPES[self.name]

    def __repr__(self) -> str:
        return self.name


ELEMENT_TYPES: dict[str, ElementType] = {
    element.name: element
    for element in (
        ElementType("pred", Kind.PRED, 8),
        *(ElementType(f"s{bits}", Kind.SIGNED, bits) for bits in (2, 4, 8, 16, 32, 64)),
        *(ElementType(f"u{bits}", Kind.UNSIGNED, bits) for bits in (2, 4, 8, 16, 32, 64)),
        *(ElementType(name, Kind.FLOAT, bits) for bits in (4, 6, 8) for name in DTYPES if name.startswith(f"f{bits}e")),
        ElementType("bf16", Kind.FLOAT, 16),
        *(ElementType(f"f{bits}", Kind.FLOAT, bits) for bits in (16, 32, 64)),
        *(ElementType(f"c{bits}", Kind.COMPLEX, bits) for bits in (64, 128)),
        ElementType("token", Kind.TOKEN, 0),
    )
}

PRED, TOKEN = ELEMENT_TYPES["pred"], ELEMENT_TYPES["token"]
S8, S16, S32, S64 = (ELEMENT_TYPES[f"s{bits}"] for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (ELEMENT_TYPES[f"u{bits}"] for bits in (8, 16, 32, 64))
BF16, F16, F32, F64 = (ELEMENT_TYPES[name] for name in ("bf16", "f16", "f32", "f64"))
C64, C128 = ELEMENT_TYPES["c64"], ELEMENT_TYPES["c128"]
COMPLEX_OF = {F32: C64, F64: C128}
_COMPONENT_OF = {C64: F32, C128: F64}


def component_type(element: ElementType) -> ElementType:
    """Return the type of a complex type's real and imaginary parts. Any other type is returned unchanged."""
    return _COMPONENT_OF.get(element, element)


class ArrayShape(NamedTuple):
    """The shape of an array or a token.

    `layout` lists the dimensions from minor to major. Row-major is always stored as None, so equal shapes compare
    equal.
    """

    element: ElementType
    dims: tuple[int, ...] = ()
    layout: tuple[int, ...] | None = None

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def nbytes(self) -> int:
        return math.prod(self.dims) * self.element.size

    @property
    def major_to_minor(self) -> tuple[int, ...]:
        return tuple(range(len(self.dims))) if self.layout is None else self.layout[::-1]

    def __str__(self) -> str:
        return _array_text(self)


@functools.lru_cache(maxsize=4096)
def _array_text(shape: ArrayShape) -> str:
    """Return a shape as HLO writes it. The listings and the kernels' digests ask for the same few again and again."""
    layout = "" if shape.layout is None else "{" + ",".join(map(str, shape.layout)) + "}"
    return f"{shape.element.name}[{','.join(map(str, shape.dims))}]{layout}"


class TupleShape(NamedTuple):
    """The shape of a tuple, whose elements may be tuples too."""

    elements: tuple["Shape", ...]

    def __str__(self) -> str:
        return "(" + ", ".join(map(str, self.elements)) + ")"


Shape: TypeAlias = ArrayShape | TupleShape


def array_shape(element: ElementType, dims: Iterable[int], layout: Iterable[int] | None = None) -> ArrayShape:
    """Return an `ArrayShape` from any iterables, with a row-major layout turned into None."""
    dims = tuple(dims)
    order = None if layout is None else tuple(layout)
    return ArrayShape(element, dims, None if order == tuple(reversed(range(len(dims)))) else order)


def layout_of(shape: Shape) -> tuple[int, ...] | None:
    """Return an array's layout, which is None if it is row-major. A tuple has none."""
    return shape.layout if isinstance(shape, ArrayShape) else None


def leaves(shape: Shape) -> Iterator[ArrayShape]:
    """Yield the arrays and tokens in `shape`, depth first."""
    if isinstance(shape, ArrayShape):
        yield shape
    else:
        for element in shape.elements:
            yield from leaves(element)


def compatible(a: Shape, b: Shape) -> bool:
    """Return whether two shapes are equal apart from their layouts."""
    if a is b:
        return True
    if isinstance(a, ArrayShape):
        return isinstance(b, ArrayShape) and a.element is b.element and a.dims == b.dims
    if isinstance(b, ArrayShape) or len(a.elements) != len(b.elements):
        return False
    return all(map(compatible, a.elements, b.elements))


def without_layout(shape: Shape) -> Shape:
    if isinstance(shape, TupleShape):
        return TupleShape(tuple(map(without_layout, shape.elements)))
    return shape if shape.layout is None else ArrayShape(shape.element, shape.dims)
