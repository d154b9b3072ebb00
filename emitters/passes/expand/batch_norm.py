"""Expands batch normalisation and its gradient into reductions and elementwise operations.

Each feature is normalised by its mean and variance over all the other dimensions. Types narrower than f32 are computed
in f32 and rounded once at the end.
"""

import math

from emitters.hlo.builder import HloArray, elementwise, operands_of, pack
from emitters.hlo.module import Instruction
from emitters.hlo.shapes import leaves


def training(instruction: Instruction) -> Instruction:
    """Return the normalised data, and the mean and variance of each feature."""
    (x, scale, offset), axes = _operands(instruction)
    mean = _mean(x, axes)
    centred = x - mean
    # The variance takes a second pass over the data. The one-pass formula, the mean square minus the squared mean,
    # would cancel when the data are far from zero.
    variance = _mean(centred * centred, axes)
    output = centred * (scale * _inverse_deviation(instruction, variance)) + offset
    return pack(_results(instruction, output, mean, variance))


def inference(instruction: Instruction) -> Instruction:
    """Return the data normalised by a given mean and variance."""
    (x, scale, offset, mean, variance), _ = _operands(instruction)
    output = (x - mean) * (scale * _inverse_deviation(instruction, variance)) + offset
    return output.convert(instruction.array.element).instruction


def grad(instruction: Instruction) -> Instruction:
    """Return the gradients of `training` with respect to the data, the scale and the offset."""
    (x, scale, mean, variance, output_grad), axes = _operands(instruction)
    inverse_deviation = _inverse_deviation(instruction, variance)
    normalised = (x - mean) * inverse_deviation
    scale_grad, offset_grad = (output_grad * normalised).sum(*axes), output_grad.sum(*axes)
    count = _count(x, axes)
    x_grad = scale * inverse_deviation * (output_grad - offset_grad / count - normalised * (scale_grad / count))
    return pack(_results(instruction, x_grad, scale_grad, offset_grad))


def _operands(instruction: Instruction) -> tuple[list[HloArray], list[int]]:
    """Return the widened operands and the axes to average over. The per-feature operands are shaped to broadcast."""
    operands = operands_of(instruction)
    data = operands[0].widen()
    axes = [axis for axis in range(data.rank) if axis != instruction.attributes["feature_index"]]
    per_feature = [1 if axis in axes else size for axis, size in enumerate(data.dims)]
    return [(x.reshape(per_feature) if x.rank == 1 else x).convert(data.element) for x in operands], axes


def _results(instruction: Instruction, *values: HloArray) -> list[HloArray]:
    """Return `values` in the shapes and types of the instruction's results."""
    return [x.reshape(shape.dims).convert(shape.element) for x, shape in zip(values, leaves(instruction.shape))]


def _inverse_deviation(instruction: Instruction, variance: HloArray) -> HloArray:
    return elementwise("rsqrt", variance + instruction.attributes["epsilon"])


def _count(x: HloArray, axes: list[int]) -> float:
    return float(math.prod(x.dims[axis] for axis in axes))


def _mean(x: HloArray, axes: list[int]) -> HloArray:
    return x.sum(*axes) / _count(x, axes)
