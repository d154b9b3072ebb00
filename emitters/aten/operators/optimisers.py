"""The operators of an optimiser's step, which work on lists of tensors. The compiler fuses each tensor's update."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from emitters.aten.elements import Value, cast
from emitters.aten.operators import creation, pointwise, reductions, special  # noqa: F401  Its rules are used.
from emitters.aten.table import RULES, Call, aten, lowers
from emitters.hlo.builder import HloArray, elementwise
from emitters.hlo.shapes import F64

Arrays: TypeAlias = Sequence[HloArray]


def _for_each(lower: Callable[..., HloArray]) -> Callable[..., list[HloArray]]:
    """Return a rule that applies `lower` to each element of the lists among its arguments."""

    def lower_each(call: Call, *args: Any, **kwargs: Any) -> list[HloArray]:
        lists = [each if isinstance(each, list | tuple) else [each] * len(call.fake) for each in args]
        return [lower(call._replace(fake=fake), *row, **kwargs) for fake, *row in zip(call.fake, *lists)]

    return lower_each


_FOREACH = """
    abs acos add asin atan ceil clamp_max clamp_min clone copy cos cosh div erf erfc exp expm1 floor lerp lgamma log
    log10 log1p log2 maximum minimum mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc
"""
for _name in _FOREACH.split():
    _operator = getattr(aten, _name)
    lowers(getattr(aten, f"_foreach_{_name}"))(_for_each((RULES.get(_operator) or RULES[_operator.default]).lower))
lowers(aten._foreach_zero)(_for_each(creation.zeros_like))
lowers(aten._foreach_max)(_for_each(RULES[aten.amax].lower))


@lowers(aten._foreach_addcmul, aten._foreach_addcdiv)
def foreach_addcmul(call: Call, xs: Arrays, ys: Arrays, zs: Arrays, values: Any = 1) -> list[HloArray]:
    is_product = call.node.target.overloadpacket is aten._foreach_addcmul
    lower = RULES[aten.addcmul if is_product else aten.addcdiv].lower
    values = [values[at] for at in range(len(xs))] if isinstance(values, HloArray) and values.rank else values
    return _for_each(lambda call, x, y, z, value: lower(call, x, y, z, value=value))(call, xs, ys, zs, values)


@lowers(aten._foreach_norm)
def foreach_norm(call: Call, xs: Arrays, order: float = 2, dtype: torch.dtype | None = None) -> list[HloArray]:
    return _for_each(reductions.vector_norm)(call, xs, order)


def _is_scaled(*lists: Any, grad_scale: Any = None, found_inf: Any = None, **settings: Any) -> str | None:
    return None if grad_scale is None and found_inf is None else "with a gradient scaler"


@lowers(aten._fused_adam, aten._fused_adamw, unless=_is_scaled)
def fused_adam(call: Call, *lists: Arrays, lr: Value, beta1: float, beta2: float, **settings: Any) -> list[Arrays]:
    weights, grads, means, squares, peaks, steps = lists
    decay, is_decoupled = settings["weight_decay"], call.node.target.overloadpacket is aten._fused_adamw
    rate, results = cast(lr, F64).reshape(()), []
    for at, step in enumerate(steps):
        weight, grad, mean, square = (each[at].widen() for each in (weights, grads, means, squares))
        grad = -grad if settings["maximize"] else grad
        if decay and is_decoupled:
            weight *= (1 - rate * decay).convert(weight.element)
        elif decay:
            grad += weight * decay
        mean, square = mean + (grad - mean) * (1 - beta1), square * beta2 + grad * grad * (1 - beta2)
        peak = elementwise("maximum", peaks[at].widen(), square) if settings["amsgrad"] else square
        first, second = (1 - elementwise("power", beta, step.convert(F64).reshape(())) for beta in (beta1, beta2))
        spread = elementwise("sqrt", peak) / elementwise("sqrt", second).convert(peak.element) + settings["eps"]
        results.append((weight - (rate / first).convert(mean.element) * mean / spread, grads[at], mean, square, peak))
    return list(zip(*results))


@lowers(aten._fused_sgd, unless=_is_scaled)
def fused_sgd(call: Call, weights: Arrays, grads: Arrays, velocities: Arrays, **settings: Any) -> list[Arrays]:
    momentum, results = settings["momentum"], []
    for at, (weight, grad) in enumerate(zip(map(HloArray.widen, weights), map(HloArray.widen, grads))):
        grad = -grad if settings["maximize"] else grad
        velocity = grad = grad + weight * settings["weight_decay"] if settings["weight_decay"] else grad
        if momentum and not settings["is_first_step"]:
            velocity = velocities[at].widen() * momentum + pointwise.scaled(grad, 1 - settings["dampening"])
        change = grad + velocity * momentum if settings["nesterov"] else velocity
        results.append((weight - change * cast(settings["lr"], change.element).reshape(()), grads[at], velocity))
    return list(zip(*results))
