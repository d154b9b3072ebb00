"""Operators that give a size or assert something, and have no tensor as their result."""

import math
from typing import Any

from emitters.aten.table import Call, aten, lowers
from emitters.hlo.builder import HloArray


@lowers(aten.sym_size.int)
def sym_size(call: Call, x: HloArray, dim: int) -> int:
    return x.dims[dim]


@lowers(aten.sym_numel)
def sym_numel(call: Call, x: HloArray) -> int:
    return math.prod(x.dims)


@lowers(aten.sym_stride.int, aten.sym_storage_offset)
def sym_stride(call: Call, x: HloArray, dim: int = 0) -> int:
    return call.evaluation.concrete(call.fake)


@lowers(aten._assert_async)
def assert_async(call: Call, condition: HloArray, message: str = "Expected Tensor with single nonzero value") -> None:
    call.check(condition.eq(0), RuntimeError, message)


@lowers(aten._assert_scalar)
def assert_scalar(call: Call, condition: bool, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


@lowers(aten._assert_tensor_metadata, aten.sym_constrain_range, aten.sym_constrain_range_for_size)
def checked_by_tracing(call: Call, *args: Any, **kwargs: Any) -> None:
    return None
