"""Operators that address a tensor's memory by strides, and so can see beyond the view that they are given."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from torch import fx

from emitters.aten.elements import cast
from emitters.aten.gathers import scatter
from emitters.aten.strides import positions, strided
from emitters.aten.table import Call, aten, lowers
from emitters.hlo.builder import (
    HloArray,
    full,
)


@lowers(aten.as_strided)
def as_strided(call: Call, x: HloArray, size: Sequence[int], stride: Sequence[int], offset: Any = None) -> HloArray:
    memory, start = _memory(call, offset)
    return strided(memory, size, stride, start)


@lowers(aten.resize)
def resize(call: Call, x: HloArray, size: Sequence[int]) -> HloArray:
    memory, start = _memory(call, None)
    return memory[start : start + math.prod(size)].pad_to([math.prod(size)]).reshape(size)


@lowers(aten.as_strided_scatter)
def as_strided_scatter(
    call: Call, x: HloArray, source: HloArray, size: Sequence[int], stride: Sequence[int], offset: Any = None
) -> HloArray:
    memory, start = _memory(call, offset)
    updated = scatter(memory, [0], [positions(size, stride, start)], 0, cast(source, x.element), None)
    own_strides = [call.evaluation.concrete(each) for each in call.node.args[0].meta["val"].stride()]
    return strided(updated, x.dims, own_strides, _memory(call, None)[1])


def _memory(call: Call, offset: int | None) -> tuple[HloArray, int]:
    """Return the memory that the first argument is a view of, and the place in it of a storage offset."""
    concrete, viewed = call.evaluation.concrete, call.node.args[0]
    offset = concrete(viewed.meta["val"].storage_offset()) if offset is None else offset
    base = _base(viewed)
    array, fake = call.evaluation.values[base], base.meta["val"]
    strides, count = [concrete(stride) for stride in fake.stride()], math.prod(array.dims)
    order = sorted(range(array.rank), key=lambda axis: -strides[axis])
    span = 1 + sum((size - 1) * stride for size, stride in zip(array.dims, strides))
    if span == count or not count:
        memory = array.transpose(order).reshape([count])
    else:  # Only the tensor's own elements are known, so the gaps between them read as zeros.
        memory = scatter(full(array.element, [span], 0), [0], [positions(array.dims, strides, 0)], 0, array, None)
    return memory, offset - concrete(fake.storage_offset())


def _base(node: fx.Node) -> fx.Node:
    """Return the node that owns the memory which `node` is a view of, or the furthest view of the same type."""
    while True:
        view = node.args[0] if node.target is operator.getitem else node
        if not getattr(view.target, "is_view", False) or view.args[0].meta["val"].dtype != node.meta["val"].dtype:
            return node
        node = view.args[0]
