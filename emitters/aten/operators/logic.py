"""Comparisons, logical operators and choices, element by element."""

import math
from collections.abc import Callable

from emitters.aten.elements import Value, cast, common_type
from emitters.aten.operators.pointwise import direct
from emitters.aten.table import Call, aten, lowers
from emitters.hlo.builder import HloArray, compare, where
from emitters.hlo.shapes import PRED


def _comparison(direction: str) -> Callable[..., HloArray]:
    def lower(call: Call, x: Value, y: Value) -> HloArray:
        element = common_type(x, y)
        return compare(cast(x, element), cast(y, element), direction)

    return lower


for _name in ("eq", "ge", "gt", "le", "lt", "ne"):
    lowers(getattr(aten, _name))(_comparison(_name.upper()))
for _name in ("and", "not", "or", "xor"):
    lowers(getattr(aten, f"logical_{_name}"))(direct(_name))


@lowers(aten.isnan)
def isnan(call: Call, x: HloArray) -> HloArray:
    return x.ne(x)


@lowers(aten.isinf)
def isinf(call: Call, x: HloArray) -> HloArray:
    if x.element.is_complex:
        return isinf(call, x.real) | isinf(call, x.imag)
    return abs(x).eq(math.inf) if x.element.is_float else x.ne(x)


@lowers(aten.where.self)
def select(call: Call, condition: HloArray, x: Value, y: Value) -> HloArray:
    return where(cast(condition, PRED), cast(x, call.element), cast(y, call.element))


@lowers(aten.masked_fill)
def masked_fill(call: Call, x: HloArray, mask: HloArray, value: Value) -> HloArray:
    return where(mask, cast(value, x.element), x)
