"""Operators that make a tensor from numbers, or copy one. An uninitialised tensor holds zeros."""

import math
from collections.abc import Sequence
from typing import Any

from emitters.aten.elements import Value, cast
from emitters.aten.operators.pointwise import scaled
from emitters.aten.table import Call, aten, lowers, prims
from emitters.hlo.builder import HloArray, iota
from emitters.hlo.shapes import F64, S64


@lowers(aten.full.default)
def full(call: Call, size: Sequence[int], value: Value) -> HloArray:
    return cast(value, call.element).broadcast_to(size)


@lowers(aten.full_like, aten.fill)
def full_like(call: Call, x: HloArray, value: Value) -> HloArray:
    return full(call, x.dims, value)


@lowers(aten.scalar_tensor)
def scalar_tensor(call: Call, value: Value) -> HloArray:
    return full(call, (), value)


@lowers(aten.empty, aten.empty_strided, aten.empty_permuted, aten.zeros, aten._efficientzerotensor)
def zeros(call: Call, size: Sequence[int], *layout: Any) -> HloArray:
    return full(call, size, 0)


@lowers(aten.empty_like, aten.zeros_like)
def zeros_like(call: Call, x: HloArray) -> HloArray:
    return full(call, x.dims, 0)


@lowers(aten.arange)
def arange(call: Call, *bounds: float) -> HloArray:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if all(isinstance(bound, int) for bound in bounds) or call.element is S64:
        start, end, step = int(start), int(end), int(step)
        return _progression(iota(S64, [len(range(start, end, step))]), start, step)
    return _progression(iota(F64, [math.ceil((end - start) / step)]), start, step)


@lowers(prims.iota)
def prims_iota(call: Call, length: int, *, start: int, step: int, requires_grad: bool) -> HloArray:
    return _progression(iota(call.element, [length]), start, step)


def _progression(count: HloArray, start: float, step: float) -> HloArray:
    return scaled(count, step) + start if start else scaled(count, step)


@lowers(aten.alias, aten.clone, aten.detach, aten.lift_fresh, aten.lift_fresh_copy, aten._to_copy)
@lowers(prims.convert_element_type, prims.view_of, aten._lazy_clone)
def same(call: Call, x: HloArray, *dtype: Any) -> HloArray:
    return x


@lowers(aten.copy)
def copy(call: Call, x: HloArray, source: Value, non_blocking: bool = False) -> HloArray:
    value = cast(source, x.element)
    return value.reshape(value.dims[max(value.rank - x.rank, 0) :]).broadcast_to(x.dims)
