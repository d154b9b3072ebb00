"""Sorts, and the operators that pick elements by their rank."""

import math

from emitters.aten.elements import cast
from emitters.aten.gathers import gather_along
from emitters.aten.operators.reductions import Pair, kept
from emitters.aten.table import Call, along, aten, axis_of, lowers
from emitters.hlo import builder
from emitters.hlo.builder import HloArray, computation, constant, elementwise, instructions, iota, unpack, where
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import S32, S64, ArrayShape, TupleShape


def _sort_key(x: HloArray) -> HloArray:
    """Return a key whose total order is PyTorch's, in which every NaN comes last and the two zeros are equal."""
    return where(x.ne(x), math.nan, where(x.eq(0), 0, x)) if x.element.is_float else x


@lowers(aten.sort.default, aten.sort.stable)
def sort(call: Call, x: HloArray, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Pair:
    if not x.rank:
        return x, constant(S64, 0)

    def precedes(a: HloArray, b: HloArray, *positions: HloArray) -> HloArray:
        return builder.compare(_sort_key(a), _sort_key(b), "GT" if descending else "LT", a.element.is_float)

    axis = dim % x.rank
    arrays = x, iota(S32 if x.dims[axis] < 1 << 31 else S64, x.dims, axis)
    calls = (computation(precedes, [each.element for each in arrays for _ in range(2)]),)
    values, index = unpack(
        Instruction("sort", builder.tuple_shape(arrays), instructions(arrays), {"dimensions": (axis,)}, calls)
    )
    return values, index


@lowers(aten.topk)
def topk(call: Call, x: HloArray, k: int, dim: int = -1, largest: bool = True, is_sorted: bool = True) -> Pair:
    if not x.rank:
        return x, constant(S64, 0)
    rows = (where(x.ne(x), math.nan, x) if x.element.is_float else x).move_axis(dim, -1)
    shape = TupleShape(tuple(ArrayShape(element, (*rows.dims[:-1], k)) for element in (x.element, S32)))
    values, index = unpack(Instruction("topk", shape, (rows.instruction,), {"k": k, "largest": largest}))
    return values.move_axis(-1, dim), index.move_axis(-1, dim)


@lowers(aten.kthvalue)
def kthvalue(call: Call, x: HloArray, k: int, dim: int = -1, keepdim: bool = False) -> list[HloArray]:
    key = slice(k - 1, k) if keepdim else k - 1
    return [along(each, axis_of(x, dim), key) if x.rank else each for each in sort(call, x, dim)]


@lowers(aten.median.dim, aten.nanmedian.dim)
def median(call: Call, x: HloArray, dim: int, keepdim: bool = False) -> list[HloArray]:
    """Return the lower of the two middle elements. `median` gives the first NaN instead, if there is one."""
    rows, axis = x.reshape(x.dims or [1]), axis_of(x, dim)
    numbers = rows.eq(rows).convert(S64).sum(axis)
    middle = elementwise("maximum", numbers - 1, 0) / 2
    if call.node.target.overloadpacket is aten.median:
        middle = where(numbers < rows.dims[axis], numbers, middle)
    return [kept(gather_along(each, axis, middle), [axis], keepdim and x.rank > 0) for each in sort(call, rows, axis)]


@lowers(aten.median.default, aten.nanmedian.default)
def median_of_all(call: Call, x: HloArray) -> HloArray:
    count = math.prod(x.dims)
    return median(call, x.reshape([count]), 0)[0] if count else cast(math.nan, x.element)
