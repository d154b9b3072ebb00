"""The activation functions that PyTorch does not decompose, or decomposes into slower arithmetic."""

import math

from emitters.aten.operators.pointwise import clamp, pointwise, scaled
from emitters.aten.table import Call, aten, lowers
from emitters.hlo.builder import HloArray, elementwise, where

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


@pointwise(aten.relu)
def relu(x: HloArray) -> HloArray:
    return elementwise("maximum", x, 0)


@lowers(aten.hardtanh)
def hardtanh(call: Call, x: HloArray, low: float = -1, high: float = 1) -> HloArray:
    return clamp(call, x, low, high)


@pointwise(aten.leaky_relu)
def leaky_relu(x: HloArray, slope: float = 0.01) -> HloArray:
    return where(x > 0, x, x * slope)


@pointwise(aten.elu)
def elu(x: HloArray, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> HloArray:
    below = elementwise("exponential-minus-one", scaled(x, input_scale))
    return where(x > 0, scaled(x, scale), scaled(below, alpha * scale))


@pointwise(aten.silu)
def silu(x: HloArray) -> HloArray:
    return x / (1 + elementwise("exponential", -x))


@pointwise(aten.gelu)
def gelu(x: HloArray, *, approximate: str = "none") -> HloArray:
    if approximate == "tanh":
        return 0.5 * x * (1 + elementwise("tanh", _GELU_SCALE * (x + _GELU_CUBIC * (x * x * x))))
    return 0.5 * x * (1 + elementwise("erf", x * math.sqrt(0.5)))
