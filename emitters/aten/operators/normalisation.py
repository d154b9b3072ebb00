"""Softmax, and the layer, group and batch norms, with their gradients.

A variance is the mean square of the deviations. The shorter formula, E[x²] - E[x]², loses its digits to a large mean.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from emitters.aten.operators.reductions import mean_over
from emitters.aten.table import Call, aten, axes_of, lowers
from emitters.hlo.builder import HloArray, elementwise, full, where
from emitters.hlo.shapes import U8

Optional: TypeAlias = HloArray | None


def softmax_parts(x: HloArray, axes: Sequence[int], may_be_masked: bool = False) -> tuple[HloArray, HloArray, HloArray]:
    """Return the softmax, each row's maximum, and the sum of each row's exponentials.

    If a row `may_be_masked` entirely, so that it holds only minus infinity, its softmax is zero rather than NaN.
    """
    peak = x.reduce("maximum", -math.inf, axes)
    peak = where(peak.eq(-math.inf), 0, peak) if may_be_masked else peak
    weights = elementwise("exponential", x - peak)
    total = weights.sum(*axes)
    total = where(total.eq(0), 1, total) if may_be_masked else total
    return weights / total, peak, total


@lowers(aten._softmax)
def softmax(call: Call, x: HloArray, dim: int, half_to_float: bool) -> HloArray:
    return softmax_parts(x.widen(), axes_of(x, dim))[0]


@lowers(aten._safe_softmax)
def safe_softmax(call: Call, x: HloArray, dim: int, dtype: Any = None) -> HloArray:
    return softmax_parts(x.convert(call.element).widen(), axes_of(x, dim), may_be_masked=True)[0]


@lowers(aten._log_softmax)
def log_softmax(call: Call, x: HloArray, dim: int, half_to_float: bool) -> HloArray:
    x = x.widen()
    _, peak, total = softmax_parts(x, axes_of(x, dim))
    return x - peak - elementwise("log", total)


@lowers(aten._softmax_backward_data)
def softmax_backward(call: Call, grad: HloArray, y: HloArray, dim: int, input_dtype: Any) -> HloArray:
    grad, y = grad.widen(), y.widen()
    return y * (grad - (grad * y).sum(*axes_of(y, dim)))


def _moments(x: HloArray, axes: Sequence[int]) -> tuple[HloArray, HloArray, HloArray]:
    """Return the mean, the deviations from it, and the variance."""
    mean = mean_over(x, axes)
    deviation = x - mean
    return mean, deviation, mean_over(deviation * deviation, axes)


def _affine(x: HloArray, weight: Optional, bias: Optional) -> HloArray:
    x = x if weight is None else x * weight.convert(x.element)
    return x if bias is None else x + bias.convert(x.element)


def _wanted(results: Sequence[HloArray], mask: Sequence[bool]) -> list[Optional]:
    return [result if is_wanted else None for result, is_wanted in zip(results, mask)]


@lowers(aten.native_layer_norm)
def layer_norm(
    call: Call, x: HloArray, shape: Sequence[int], weight: Optional, bias: Optional, eps: float
) -> list[HloArray]:
    mean, deviation, variance = _moments(x.widen(), range(x.rank - len(shape), x.rank))
    rstd = elementwise("rsqrt", variance + eps)
    return [_affine(deviation * rstd, weight, bias), mean, rstd]


@lowers(aten.native_layer_norm_backward)
def layer_norm_backward(
    call: Call,
    grad: HloArray,
    x: HloArray,
    shape: Sequence[int],
    mean: HloArray,
    rstd: HloArray,
    weight: Optional,
    bias: Optional,
    mask: Sequence[bool],
) -> list[Optional]:
    outer, inner = range(x.rank - len(shape)), range(x.rank - len(shape), x.rank)
    grad, rstd = grad.widen(), rstd.widen()
    normal = (x.widen() - mean.widen()) * rstd
    of_parameters = [each.sum(*outer).reshape(shape) for each in (grad * normal, grad)]
    grad = _affine(grad, weight, None)
    of_input = (grad - mean_over(grad, inner) - normal * mean_over(grad * normal, inner)) * rstd
    return _wanted([of_input, *of_parameters], mask)


def _by_channel(vector: HloArray, x: HloArray) -> HloArray:
    """Return a vector with an element for each channel in a shape that broadcasts against `x`."""
    return vector.widen().reshape((1, x.dims[1], *[1] * (x.rank - 2)))


def _channel_affine(x: HloArray, weight: Optional, bias: Optional) -> HloArray:
    return _affine(x, weight and _by_channel(weight, x), bias and _by_channel(bias, x))


def _across_channels(x: HloArray) -> tuple[int, ...]:
    return (0, *range(2, x.rank))


def _by_group(x: HloArray, groups: int) -> HloArray:
    """Return the mean of each group of channels, as [batch, group].

    It is taken in two steps, because merging the channels with the pixels would rule out a channels-last layout.
    """
    by_channel = mean_over(x, range(2, x.rank)).reshape((x.dims[0], groups, x.dims[1] // groups))
    return mean_over(by_channel, [2])[..., 0]


def _for_each_channel(by_group: HloArray, x: HloArray) -> HloArray:
    """Return a [batch, group] array in a shape that broadcasts against `x`."""
    repeated = by_group.widen().broadcast((*by_group.dims, x.dims[1] // by_group.dims[1]), [0, 1])
    return repeated.reshape((*x.dims[:2], *[1] * (x.rank - 2)))


@lowers(aten.native_group_norm)
def group_norm(call: Call, x: HloArray, weight: Optional, bias: Optional, *sizes: Any) -> list[HloArray]:
    x, (groups, eps) = x.widen(), sizes[-2:]
    mean = _by_group(x, groups)
    deviation = x - _for_each_channel(mean, x)
    rstd = elementwise("rsqrt", _by_group(deviation * deviation, groups) + eps)
    return [_channel_affine(deviation * _for_each_channel(rstd, x), weight, bias), mean, rstd]


@lowers(aten.native_group_norm_backward)
def group_norm_backward(
    call: Call, grad: HloArray, x: HloArray, mean: HloArray, rstd: HloArray, weight: Optional, *sizes: Any
) -> list[Optional]:
    """Two sums over each channel's pixels give everything else, so the large arrays are read only twice."""
    grad, rstd, (pixels, groups, mask) = grad.widen(), _for_each_channel(rstd, x), sizes[-3:]
    normal = (x.widen() - _for_each_channel(mean, x)) * rstd
    sums = [each.sum(*range(2, x.rank)) for each in (grad * normal, grad)]
    slope, offset = (_for_each_channel(_by_group(_channel_affine(s, weight, None), groups) / pixels, x) for s in sums)
    of_input = (_channel_affine(grad, weight, None) - offset - normal * slope) * rstd
    return _wanted([of_input, *(each.sum(0).reshape(x.dims[1:2]) for each in sums)], mask)


@lowers(aten._native_batch_norm_legit_no_training)
def batch_norm_inference(
    call: Call, x: HloArray, weight: Optional, bias: Optional, mean: HloArray, variance: HloArray, _: float, eps: float
) -> list[HloArray]:
    scale = _affine(elementwise("rsqrt", variance.widen() + eps), weight, None)
    shift = _affine(-mean.widen() * scale, None, bias)
    nothing = full(scale.element, [0], 0)
    return [_channel_affine(x.widen(), scale, shift), nothing, nothing]


@lowers(aten._native_batch_norm_legit_functional)
def batch_norm(
    call: Call, x: HloArray, weight: Optional, bias: Optional, old_mean: HloArray, old_variance: HloArray, *rest: Any
) -> list[HloArray]:
    """Return the result, the batch's mean and reciprocal deviation, and the new running mean and variance."""
    is_training, momentum, eps = rest
    if not is_training:
        return [*batch_norm_inference(call, x, weight, bias, old_mean, old_variance, 0, eps), old_mean, old_variance]
    y, mean, rstd, variance = _batch_norm_training(x, weight, bias, eps)
    count = math.prod(x.dims[axis] for axis in _across_channels(x))
    pairs = (old_mean, mean), (old_variance, variance * count / (count - 1))
    return [y, mean, rstd, *(new * momentum + old.convert(new.element) * (1 - momentum) for old, new in pairs)]


@lowers(aten._batch_norm_with_update_functional)
def batch_norm_with_update(call: Call, *arguments: Any) -> list[HloArray]:
    y, mean, rstd, *running = batch_norm(call, *arguments[:5], True, *arguments[5:])
    return [y, mean, rstd, full(U8, [0], 0), *running]


@lowers(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(call: Call, x: HloArray, weight: Optional, bias: Optional, *rest: Any) -> Any:
    return _batch_norm_training(x, weight, bias, eps=rest[-1])[:3]


def _batch_norm_training(x: HloArray, weight: Optional, bias: Optional, eps: float) -> list[HloArray]:
    mean, deviation, variance = _moments(x.widen(), _across_channels(x))
    mean, variance = mean.reshape(x.dims[1:2]), variance.reshape(x.dims[1:2])
    rstd = elementwise("rsqrt", variance + eps)
    return [_channel_affine(deviation, _affine(rstd, weight, None), bias), mean, rstd, variance]


@lowers(aten.native_batch_norm_backward, aten.batch_norm_backward)
def batch_norm_backward(call: Call, grad: HloArray, x: HloArray, weight: Optional, *rest: Any) -> list[Optional]:
    running_mean, running_variance, mean, rstd, is_training, eps, mask = rest[:7]
    if not is_training:
        mean, rstd = running_mean, elementwise("rsqrt", running_variance.widen() + eps)
    grad, rstd, axes = grad.widen(), rstd.widen(), _across_channels(x)
    deviation, count = x.widen() - _by_channel(mean, x), math.prod(x.dims[axis] for axis in axes)
    of_bias = grad.sum(*axes).reshape(rstd.dims)
    of_weight = (grad * deviation).sum(*axes).reshape(rstd.dims) * rstd
    if is_training:
        grad -= _channel_affine(deviation, of_weight * rstd / count, of_bias / count)
    return _wanted([_channel_affine(grad, _affine(rstd, weight, None), None), of_weight, of_bias], mask)


@lowers(aten._weight_norm_interface_backward)
def weight_norm_backward(call: Call, grad: HloArray, v: HloArray, g: HloArray, norm: HloArray, dim: int) -> Any:
    grad, v, norm = grad.widen(), v.widen(), norm.widen()
    of_g = (grad * v).sum(*(axis for axis in range(v.rank) if axis != dim)) / norm
    return [g.widen() / norm * (grad - v * (of_g / norm)), of_g]
