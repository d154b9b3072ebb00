"""Convolutions and their gradients, in PyTorch's order of dimensions. The compiler chooses the layouts.

A transposed convolution is the gradient of a plain one with respect to its input, so three functions serve both.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from emitters.aten.elements import opmath
from emitters.aten.table import Call, aten, lowers, per_axis
from emitters.hlo.builder import HloArray, full, operation, windows_along
from emitters.hlo.module import ConvolutionDimensions, WindowDimension


class _Geometry(NamedTuple):
    strides: Sequence[int]
    paddings: Sequence[int]
    dilations: Sequence[int]
    groups: int


@lowers(aten.convolution)
def convolution(call: Call, x: HloArray, weight: HloArray, bias: HloArray | None, *settings: Any) -> HloArray:
    *steps, is_transposed, output_padding, groups = settings
    geometry = _geometry(x, steps, groups)
    if is_transposed:
        axes = zip(x.dims[2:], weight.dims[2:], *geometry[:3], per_axis(output_padding, x.rank - 2))
        sizes = [
            (n - 1) * stride - 2 * pad + dilation * (k - 1) + extra + 1 for n, k, stride, pad, dilation, extra in axes
        ]
        y = _input_gradient(x, weight, sizes, geometry)
    else:
        y = _forward(x, weight, geometry)
    return y if bias is None else y + bias.convert(y.element).broadcast(y.dims, [1])


@lowers(aten.convolution_backward)
def convolution_backward(
    call: Call, grad: HloArray, x: HloArray, weight: HloArray, bias_sizes: Any, *settings: Any
) -> list[HloArray | None]:
    *steps, is_transposed, _, groups, mask = settings
    geometry = _geometry(x, steps, groups)
    if is_transposed:
        of_input = _forward(grad, weight, geometry)[tuple(map(slice, x.dims))]
        of_weight = _weight_gradient(x, grad, weight.dims[2:], geometry)
    else:
        of_input = _input_gradient(grad, weight, x.dims[2:], geometry)
        of_weight = _weight_gradient(grad, x, weight.dims[2:], geometry)
    of_bias = grad.widen().sum(0, *range(2, grad.rank)).reshape(grad.dims[1:2])
    return [result if is_wanted else None for result, is_wanted in zip((of_input, of_weight, of_bias), mask)]


def _geometry(x: HloArray, steps: Sequence[Sequence[int]], groups: int) -> _Geometry:
    strides, paddings, dilations = (per_axis(each, x.rank - 2) for each in steps)
    return _Geometry(strides, paddings, dilations, groups)


def _forward(x: HloArray, weight: HloArray, geometry: _Geometry) -> HloArray:
    axes = zip(weight.dims[2:], *geometry[:3])
    window = [WindowDimension(k, stride, pad, pad, dilation) for k, stride, pad, dilation in axes]
    return _convolve(x, weight, window, (0, 1, 0), feature_groups=geometry.groups)


def _input_gradient(grad: HloArray, weight: HloArray, sizes: Sequence[int], geometry: _Geometry) -> HloArray:
    (outputs, inputs, *kernel), groups, window = weight.dims, geometry.groups, []
    for size, n, k, stride, pad, dilation in zip(sizes, grad.dims[2:], kernel, *geometry[:3]):
        low, high = dilation * (k - 1) - pad, size + pad - (n - 1) * stride - 1
        window.append(WindowDimension(k, 1, low, high, dilation, stride))
    by_group = weight.reshape((groups, outputs // groups, inputs, *kernel)).move_axis(0, 1) if groups > 1 else weight
    flipped = by_group.reshape((outputs // groups, groups * inputs, *kernel)).reverse(*range(2, weight.rank))
    return _convolve(grad, flipped, window, (0, 0, 0), feature_groups=groups)


def _weight_gradient(grad: HloArray, x: HloArray, kernel: Sequence[int], geometry: _Geometry) -> HloArray:
    window = [
        WindowDimension(n, dilation, pad, (k - 1) * dilation + (n - 1) * stride + 1 - size - pad, stride)
        for size, n, k, stride, pad, dilation in zip(x.dims[2:], grad.dims[2:], kernel, *geometry[:3])
    ]
    return _convolve(x, grad, window, (1, 0, 1), batch_groups=geometry.groups)


def _convolve(
    x: HloArray,
    kernel: HloArray,
    window: Sequence[WindowDimension],
    roles: tuple[int, int, int],
    feature_groups: int = 1,
    batch_groups: int = 1,
) -> HloArray:
    """Return a convolution. `roles` says which of the first two axes is x's batch, the kernel's input and y's batch."""
    (batch, kernel_input, output_batch), spatial = roles, tuple(range(2, x.rank))
    labels = ConvolutionDimensions(
        batch, 1 - batch, spatial, kernel_input, 1 - kernel_input, spatial, output_batch, 1 - output_batch, spatial
    )
    leading = (x.dims[batch] // batch_groups, kernel.dims[1 - kernel_input])
    dims = (*(leading[::-1] if output_batch else leading), *map(windows_along, x.dims[2:], window))
    if 0 in x.dims or 0 in kernel.dims:
        return full(opmath(x.element), dims, 0)
    return operation(
        "convolution",
        opmath(x.element),
        dims,
        x,
        kernel,
        window=tuple(window),
        dim_labels=labels,
        feature_group_count=feature_groups,
        batch_group_count=batch_groups,
    )
