"""Random operators. They follow `torch.manual_seed`, but do not give the numbers that eager PyTorch gives.

Each element's bits are a hash of its position and of its operator's key, so they fuse into the kernel that uses them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from emitters.aten.elements import DTYPES, Value, cast
from emitters.aten.operators.sorting import sort
from emitters.aten.table import Call, Function, aten, lowers
from emitters.hlo.builder import HloArray, broadcast_dims, elementwise, full, iota, make_complex, operation
from emitters.hlo.shapes import F32, F64, PRED, S64, U32, U64, ElementType, component_type


def draws(*operators: Any) -> Callable[[Function], Function]:
    """Enter the rule of an operator that needs a seed."""

    def refusal(*args: Any, generator: Any = None, **kwargs: Any) -> str | None:
        return "with a generator of its own" if generator is not None else None

    return lowers(*operators, unless=refusal, draws=True)


def _key(call: Call) -> HloArray:
    """Return the next output of SplitMix64.

    The barrier stores each state. Equal layers then have equal kernels, which a constant for each would prevent.
    """
    assert call.evaluation.seed is not None, "the graph draws random numbers, so it needs a seed"
    key = call.evaluation.seed = operation("opt-barrier", U64, (), call.evaluation.seed + 0x9E3779B97F4A7C15)
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9
    key = (key ^ key >> 27) * 0x94D049BB133111EB
    return key ^ key >> 31


def _bits(call: Call, dims: Sequence[int]) -> HloArray:
    """Return random u32s. All the arithmetic is in 32 bits, for which every target has vector instructions."""
    key, count = _key(call), math.prod(dims)
    low, high = key.convert(U32), (key >> 32).convert(U32)
    if count >> 32:
        high ^= (iota(U64, [count]) >> 32).convert(U32).reshape(dims)
    bits = iota(U32, [count]).reshape(dims) * 0x9E3779B1 + low
    bits = (bits ^ bits >> 16) * 0x21F0AAAD + high
    bits = (bits ^ bits >> 15) * 0x735A2D97
    return bits ^ bits >> 15


def _wide_bits(call: Call, dims: Sequence[int]) -> HloArray:
    return _bits(call, dims).convert(U64) << 32 | _bits(call, dims).convert(U64)


def unit(call: Call, dims: Sequence[int], element: ElementType) -> HloArray:
    """Return uniform numbers in [0, 1) that are exact in `element`, so that rounding cannot make one of them 1."""
    digits = 1 - round(math.log2(torch.finfo(DTYPES[element]).eps))
    bits = _wide_bits(call, dims) if element is F64 else _bits(call, dims)
    return (bits >> (bits.element.bits - digits)).convert(F64 if element is F64 else F32) * 2.0**-digits


def _dims(like: HloArray | Sequence[int]) -> Sequence[int]:
    return like.dims if isinstance(like, HloArray) else like


@draws(aten.rand.default, aten.rand_like.default)
def rand(call: Call, like: HloArray | Sequence[int]) -> HloArray:
    if call.element.is_complex:
        return make_complex(*(unit(call, _dims(like), component_type(call.element)) for _ in range(2)))
    return unit(call, _dims(like), call.element)


@draws(aten.uniform)
def uniform(call: Call, x: HloArray, low: float = 0, high: float = 1, *, generator: None = None) -> HloArray:
    return rand(call, x) * (high - low) + low


@draws(aten.randn.default, aten.randn_like.default)
def randn(call: Call, like: HloArray | Sequence[int]) -> HloArray:
    """Return normal numbers by the Box-Muller transform."""
    length, turn = (unit(call, _dims(like), component_type(call.opmath)) for _ in range(2))
    square, angle = -elementwise("log", 1 - length), turn * math.tau
    if call.element.is_complex:
        return make_complex(*(elementwise("sqrt", square) * elementwise(part, angle) for part in ("cosine", "sine")))
    return elementwise("sqrt", 2 * square) * elementwise("cosine", angle)


@draws(aten.normal_functional)
def normal_like(call: Call, x: HloArray, mean: float = 0, std: float = 1, *, generator: None = None) -> HloArray:
    return randn(call, x) * std + mean


@draws(aten.normal)
def normal(call: Call, mean: Value, std: Value = 1, size: Sequence[int] = (), *, generator: None = None) -> HloArray:
    mean, std = cast(mean, call.opmath), cast(std, call.opmath)
    return randn(call, broadcast_dims(mean.dims, std.dims, tuple(size))) * std + mean


@draws(aten.exponential)
def exponential(call: Call, x: HloArray, rate: float = 1, *, generator: None = None) -> HloArray:
    return unit_exponential(call, x.dims, call.opmath) / rate


def unit_exponential(call: Call, dims: Sequence[int], element: ElementType) -> HloArray:
    """Return exponential numbers with a mean of 1. Sampling divides by them, so none is zero or infinite."""
    least = 2.0**-54 if element is F64 else 2.0**-25
    return -elementwise("log", elementwise("maximum", unit(call, dims, element), least))


@draws(aten.randint.default, aten.randint.low)
def randint(call: Call, *arguments: Any) -> HloArray:
    *bounds, size = arguments
    low, high = (0, *bounds)[-2:]
    return (_wide_bits(call, size) % (high - low)).convert(S64) + low


@draws(aten.randint_like.default, aten.randint_like.low_dtype)
def randint_like(call: Call, x: HloArray, *bounds: int) -> HloArray:
    return randint(call, *bounds, x.dims)


@draws(aten.randperm.default)
def randperm(call: Call, count: int) -> HloArray:
    return sort(call, _wide_bits(call, [count]))[1]


@draws(aten.bernoulli)
def bernoulli(call: Call, x: HloArray, p: "HloArray | float | None" = None, *, generator: None = None) -> HloArray:
    p = x if p is None else p
    if isinstance(p, HloArray):
        return unit(call, x.dims, p.widen().element) < p.widen()
    return _bits(call, x.dims) < int(p * 2**32) if p < 1 else full(PRED, x.dims, True)


@draws(aten.native_dropout)
def dropout(call: Call, x: HloArray, p: float, is_training: bool | None) -> tuple[HloArray, HloArray]:
    if is_training is False or p == 0:
        return x, full(PRED, x.dims, True)
    is_kept = bernoulli(call, x, 1 - p)
    return x.widen() * is_kept.convert(call.opmath) * (1 / (1 - p) if p < 1 else 0), is_kept
