"""Reductions, norms and running totals."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from emitters.aten.elements import cast, limits
from emitters.aten.operators.pointwise import promoted
from emitters.aten.table import Call, aten, axes_of, lowers, prims, replaced
from emitters.hlo import builder
from emitters.hlo.builder import HloArray, computation, constant, elementwise, instructions, iota, unpack, where
from emitters.hlo.module import Instruction, WindowDimension
from emitters.hlo.shapes import COMPLEX_OF, PRED, S32, S64, ArrayShape, TupleShape

Dims: TypeAlias = int | Sequence[int] | None
Pair: TypeAlias = tuple[HloArray, HloArray]


def kept(x: HloArray, axes: Sequence[int], keepdim: bool) -> HloArray:
    """Drop the reduced axes, which have size 1, unless they are to be kept."""
    return x if keepdim else x.reshape(size for axis, size in enumerate(x.dims) if axis not in axes)


def mean_over(x: HloArray, axes: Sequence[int]) -> HloArray:
    return x.sum(*axes) / math.prod(x.dims[axis] for axis in axes)


def _reduction(opcode: str) -> Callable[..., HloArray]:
    def lower(call: Call, x: HloArray, dims: Dims = None, keepdim: bool = False) -> HloArray:
        x, axes = promoted(call, x), axes_of(x, dims)
        initial = int(opcode == "multiply") if opcode in ("add", "multiply") else limits(x.element)[opcode == "minimum"]
        return kept(x.reduce(opcode, initial, axes), axes, keepdim)

    return lower


lowers(aten.sum, prims.sum)(_reduction("add"))
lowers(aten.prod, prims.prod)(_reduction("multiply"))
lowers(aten.amax, aten.max.default)(_reduction("maximum"))
lowers(aten.amin, aten.min.default)(_reduction("minimum"))


@lowers(aten.any, aten.all)
def any_or_all(call: Call, x: HloArray, dims: Dims = None, keepdim: bool = False) -> HloArray:
    axes, is_all = () if dims in ([], ()) else axes_of(x, dims), call.node.target.overloadpacket is aten.all
    return kept(cast(x, PRED).reduce("and" if is_all else "or", is_all, axes), axes, keepdim)


@lowers(aten.mean)
def mean(call: Call, x: HloArray, dims: Dims = None, keepdim: bool = False) -> HloArray:
    axes = axes_of(x, dims)
    return kept(mean_over(promoted(call, x), axes), axes, keepdim)


@lowers(aten.var_mean.correction)
def var_mean(
    call: Call, x: HloArray, dims: Dims = None, *, correction: float | None = 1, keepdim: bool = False
) -> Pair:
    x, axes = x.widen(), axes_of(x, dims)
    average = mean_over(x, axes)
    deviation = abs(x - average) if x.element.is_complex else x - average
    freedom = math.prod(x.dims[axis] for axis in axes) - (1 if correction is None else correction)
    return kept((deviation * deviation).sum(*axes) / max(freedom, 0), axes, keepdim), kept(average, axes, keepdim)


@lowers(aten.var.correction)
def var(call: Call, x: HloArray, dims: Dims = None, *, correction: float | None = 1, keepdim: bool = False) -> HloArray:
    return var_mean(call, x, dims, correction=correction, keepdim=keepdim)[0]


def norm_over(x: HloArray, order: float, axes: Sequence[int]) -> HloArray:
    size = abs(x.widen())
    if math.isinf(order):
        return size.reduce("maximum", 0, axes) if order > 0 else size.reduce("minimum", math.inf, axes)
    if order in (0, 1):
        return (size if order else size.ne(0).convert(size.element)).sum(*axes)
    if order == 2:
        return elementwise("sqrt", (size * size).sum(*axes))
    return elementwise("power", elementwise("power", size, order).sum(*axes), 1 / order)


@lowers(aten.linalg_vector_norm)
def vector_norm(call: Call, x: HloArray, order: float = 2, dims: Dims = None, keepdim: bool = False) -> HloArray:
    axes, wide = axes_of(x, dims), COMPLEX_OF[call.opmath] if x.element.is_complex else call.opmath
    return kept(norm_over(x.convert(wide), order, axes), axes, keepdim)


@lowers(aten._cdist_forward)
def cdist(call: Call, a: HloArray, b: HloArray, order: float, mode: int | None) -> HloArray:
    differences = a.widen()[..., None, :] - b.widen()[..., None, :, :]
    return norm_over(differences, order, [differences.rank - 1])[..., 0]


@lowers(aten._pdist_forward)
def pdist(call: Call, x: HloArray, order: float = 2) -> HloArray:
    square = cdist(call, x, x, order, None)
    rows = [square[row, row + 1 :] for row in range(x.dims[0])]
    return builder.concatenate(rows, 0) if rows else square.reshape([0])


def keep_extreme(direction: str, tie: str = "LT") -> Callable[..., Pair]:
    """Return a reducer of values and their positions. NaN beats every number, and `tie` compares tied positions."""

    def reducer(a: HloArray, at_a: HloArray, b: HloArray, at_b: HloArray) -> Pair:
        wins, ties = builder.compare(a, b, direction) | a.ne(a) & b.eq(b), a.eq(b) | a.ne(a) & b.ne(b)
        keeps_a = wins | ties & builder.compare(at_a, at_b, tie)
        return where(keeps_a, a, b), where(keeps_a, at_a, at_b)

    return reducer


def _extreme(x: HloArray, dim: int | None, keepdim: bool, is_max: bool) -> Pair:
    """Return the greatest or least elements along `dim`, or in the whole array, and where each first occurs."""
    axes = axes_of(x, dim)
    kept_dims = [1 if axis in axes else size for axis, size in enumerate(x.dims)]
    x, axis = (x.reshape([math.prod(x.dims)]), 0) if dim is None or not x.rank else (x, axes[0])
    position = iota(S32 if x.dims[axis] < 1 << 31 else S64, x.dims, axis)
    initial = constant(x.element, limits(x.element)[not is_max]), constant(position.element, x.dims[axis])
    reducer = computation(keep_extreme("GT" if is_max else "LT"), [x.element, position.element] * 2)
    shape = TupleShape(tuple(ArrayShape(each.element, replaced(x.dims, axis)) for each in initial))
    reduced = Instruction("reduce", shape, instructions([x, position, *initial]), {"dimensions": (axis,)}, (reducer,))
    value, index = (kept(each.reshape(kept_dims), axes, keepdim) for each in unpack(reduced))
    return value, index


@lowers(aten.max.dim, aten.min.dim)
def max_or_min(call: Call, x: HloArray, dim: int, keepdim: bool = False) -> Pair:
    is_max = call.node.target is aten.max.dim
    value, index = _extreme(x, dim, keepdim, is_max)
    return value if call.is_used(1) else _reduction("maximum" if is_max else "minimum")(call, x, dim, keepdim), index


@lowers(aten.argmax, aten.argmin)
def argmax_or_argmin(call: Call, x: HloArray, dim: int | None = None, keepdim: bool = False) -> HloArray:
    return _extreme(x, dim, keepdim, call.node.target is aten.argmax.default)[1]


def running(
    arrays: Sequence[HloArray], dim: int, reducer: Callable[..., HloArray | Pair], initial: Sequence[float]
) -> list[HloArray]:
    """Return the running results of a reducer along an axis."""
    first = arrays[0]
    if not first.rank or 0 in first.dims:
        return list(arrays)
    window = [WindowDimension(1)] * first.rank
    window[dim] = WindowDimension(first.dims[dim], low=first.dims[dim] - 1)
    return builder.reduce_window(arrays, initial, window, reducer)


def running_sum(x: HloArray, dim: int) -> HloArray:
    return running([x], dim, lambda a, b: a + b, [0])[0]


@lowers(aten.cumsum)
def cumsum(call: Call, x: HloArray, dim: int) -> HloArray:
    return running_sum(promoted(call, x), dim)


@lowers(aten.cumprod)
def cumprod(call: Call, x: HloArray, dim: int) -> HloArray:
    return running([promoted(call, x)], dim, lambda a, b: a * b, [1])[0]


@lowers(aten.cummax, aten.cummin)
def cummax_or_cummin(call: Call, x: HloArray, dim: int) -> list[HloArray]:
    is_max = call.node.target is aten.cummax.default
    position = iota(S64, x.dims, dim % x.rank) if x.rank else constant(S64, 0)
    return running(
        [x, position], dim, keep_extreme("GT" if is_max else "LT", "GT"), [limits(x.element)[not is_max], -1]
    )


@lowers(aten.logcumsumexp, aten._logcumsumexp, unless=lambda x, dim: "for complex types" if x.is_complex() else None)
def logcumsumexp(call: Call, x: HloArray, dim: int) -> HloArray:
    def log_add_exp(a: HloArray, b: HloArray) -> HloArray:
        excess = elementwise("log-plus-one", elementwise("exponential", -abs(a - b)))
        return where(a.eq(b), a + math.log(2), elementwise("maximum", a, b) + excess)

    return running([x.widen()], dim, log_add_exp, [-math.inf])[0]
