"""PyTorch's element types in HLO: which is which, how they are promoted, and in which type they are computed."""

import functools
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

from emitters.hlo.builder import HloArray, constant, operation
from emitters.hlo.shapes import ELEMENT_TYPES, F32, PRED, ElementType, Kind

Value: TypeAlias = "HloArray | complex"
"""A tensor, or a Python number in its place."""

_NAMES = {
    torch.bool: "pred",
    **{getattr(torch, f"int{bits}"): f"s{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"u{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"float{bits}"): f"f{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"float8_{form}"): f"f8{form}" for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")},
    torch.bfloat16: "bf16",
    torch.complex64: "c64",
    torch.complex128: "c128",
}
ELEMENTS: Mapping[torch.dtype, ElementType] = {dtype: ELEMENT_TYPES[name] for dtype, name in _NAMES.items()}
DTYPES: Mapping[ElementType, torch.dtype] = {element: dtype for dtype, element in ELEMENTS.items()}


def opmath(element: ElementType) -> ElementType:
    """Return the type in which PyTorch computes a result of this type. That is f32 for the narrower floats."""
    return F32 if element.is_float and element.bits < 32 else element


def cast(value: Value, element: ElementType) -> HloArray:
    """Convert an array or a number as PyTorch does. An integer that is too large wraps around."""
    if isinstance(value, HloArray):
        if value.element.is_complex and not element.is_complex:
            return value.ne(0) if element is PRED else value.real.convert(element)
        return value.convert(element)
    if element.is_integer:
        least = int(limits(element)[0])
        whole = int(value.real) if math.isfinite(value.real) else least
        return constant(element, (whole - least) % (1 << element.bits) + least)
    return constant(element, value if element.is_complex or element is PRED else value.real)


def common_type(*values: Value) -> ElementType:
    """Return the type to which PyTorch promotes two operands. Numbers and scalar arrays count for less than arrays."""
    kinds: list[Any] = [(x.element, min(x.rank, 1)) if isinstance(x, HloArray) else type(x) for x in values]
    return _promoted(*kinds)


@functools.cache
def _promoted(*operands: Any) -> ElementType:
    samples = [torch.empty((0,) * x[1], dtype=DTYPES[x[0]]) if isinstance(x, tuple) else x() for x in operands]
    return ELEMENTS[torch.result_type(*samples)]


def limits(element: ElementType) -> tuple[float, float]:
    """Return the least and the greatest value of a type, which for a float are the infinities."""
    if element is PRED:
        return False, True
    if element.is_float:
        return -math.inf, math.inf
    least = -(1 << (element.bits - 1)) if element.kind is Kind.SIGNED else 0
    return least, least + (1 << element.bits) - 1


def literal(tensor: torch.Tensor) -> HloArray:
    """Return a constant that holds a copy of a real tensor."""
    element = ELEMENTS[tensor.dtype]
    data = tensor.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    array = np.frombuffer(data.view(-1).view(torch.uint8).numpy().tobytes() if data.numel() else b"", element.dtype)
    return operation("constant", element, tensor.shape, literal=array.reshape(tuple(tensor.shape)))
