"""The logarithm of the gamma function, and its derivative, the digamma function.

From 8 on, both follow Stirling's series. A smaller x is moved by whole steps to a y in [0.75, 2.25), by the recurrence
Gamma(x + 1) = x Gamma(x). There each function is a polynomial times the factors that make its zeros, so it keeps its
relative accuracy near them. A negative x is reflected on the slow path, where the terms may cancel near a zero.

The work is done in f64 for both types. For f32 the polynomials are shorter.
"""

import math
from collections.abc import Mapping, Sequence

from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import F64, I64, Type
from emitters.kernel.maths import coefficients, trigonometry
from emitters.kernel.maths.floats import fabs, polynomial
from emitters.kernel.maths.logarithms import log
from emitters.kernel.maths.slow_path import patch_lanes

_ASYMPTOTIC = 8
_LOW, _CENTRE, _HIGH = 0.75, 1.5, 2.25


def lgamma(x: Value) -> Value:
    """Return log |Gamma(x)|."""
    b, size = x.builder, fabs(x.to(F64))
    is_small, is_large, steps = size < _LOW, size >= _ASYMPTOTIC, _steps_down(size)
    product = b.constant(F64, 1)
    for step in _possible_steps():
        product = b.select(steps >= step, product * (size - step), product)
    logarithm = log(b.select(is_small | is_large, size, product))
    series = _fitted(size - (steps + _CENTRE), coefficients.LGAMMA, x.type)
    near = b.muladd((size - (steps + 1)) * (size - (steps + 2)), series, b.select(is_small, -logarithm, logarithm))
    inverse = 1 / size
    correction = inverse * _fitted(inverse * inverse, coefficients.LGAMMA_TAIL, x.type) + (math.log(math.tau) - 1) / 2
    result = b.select(is_large, b.muladd(size - 0.5, logarithm - 1, correction), near + 0.0)
    return patch_lanes("reflect_lgamma", x < 0, _reflect_lgamma, [size, result], [result])[0].to(x.type)


def digamma(x: Value) -> Value:
    """Return the derivative of `lgamma`."""
    b, wide = x.builder, x.to(F64)
    size = fabs(wide)
    is_small, is_large, steps = size < _LOW, size >= _ASYMPTOTIC, _steps_down(size)
    # The reciprocals that the recurrence adds are kept as one fraction, so that they take a single division.
    numerator, denominator = b.constant(F64, 0), b.constant(F64, 1)
    for step in _possible_steps():
        numerator = b.select(steps >= step, b.muladd(numerator, size - step, denominator), numerator)
        denominator = b.select(steps >= step, denominator * (size - step), denominator)
    quotient = b.select(is_small | is_large, -1, numerator) / b.select(is_small | is_large, size, denominator)
    high, low = coefficients.DIGAMMA_ZERO
    from_zero = b.select(is_small, size - (high - 1), size - steps - high) - low
    near = b.muladd(from_zero, _fitted(size - (steps + _CENTRE), coefficients.DIGAMMA, x.type), quotient)
    square = quotient * quotient
    far = log(size) + b.muladd(square, _fitted(square, coefficients.DIGAMMA_TAIL, x.type), quotient * 0.5)
    result = b.select(is_large, far, near)
    return patch_lanes("reflect_digamma", wide.bitcast(I64) < 0, _reflect_digamma, [size, result], [result])[0].to(
        x.type
    )


def _steps_down(size: Value) -> Value:
    """Return the whole number to subtract from `size` to reach [0.75, 2.25). It is -1 for a small `size`."""
    b = size.builder
    return b.select(size < _LOW, -1, b.maximum(b.intrinsic("floor", size - (_HIGH - 1)), 0))


def _possible_steps() -> range:
    return range(1, math.floor(_ASYMPTOTIC - (_HIGH - 1)) + 1)


def _fitted(x: Value, table: Mapping[Type, Sequence[float]], type: Type) -> Value:
    """Evaluate in f64 the polynomial that is long enough for `type`. Its two halves are independent chains of work."""
    even, odd = (polynomial(x * x, {F64: table[type][start::2]}) for start in (1, 2))
    return x.builder.muladd(x, x.builder.muladd(odd, x, even), table[type][0])


def _reflect_lgamma(size: Value, positive: Value) -> list[Value]:
    """Return lgamma(-size), given lgamma(size), by Gamma(-s) Gamma(s) = -pi / (s sin(pi s))."""
    b, distance = size.builder, fabs(size - size.builder.intrinsic("roundeven", size))
    reflected = -log(size * trigonometry.small_sine(distance * math.pi) / math.pi) - positive
    # Near zero the function is even, and the product could underflow.
    return [b.select(size < 2.0**-60, positive, b.select(distance > 0, reflected, math.inf))]


def _reflect_digamma(size: Value, positive: Value) -> list[Value]:
    """Return digamma(-size), given digamma(size), by adding 1 / size + pi cot(pi size)."""
    b, offset = size.builder, size - size.builder.intrinsic("roundeven", size)
    cosine = trigonometry.small_sine((0.5 - fabs(offset)) * math.pi)
    reflected = positive + 1 / size + math.pi * cosine / trigonometry.small_sine(offset * math.pi)
    return [b.select(size < 2.0**-60, -positive, b.select(fabs(offset) > 0, reflected, math.nan))]
