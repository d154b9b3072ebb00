"""Sine, cosine and tangent.

Write |x| = n pi/2 + r, where n is an integer and |r| <= pi/4. The result is then a polynomial in r, and the *quadrant*,
n modulo 4, says which polynomial and which sign. The hard part is r, because the subtraction cancels. For moderate x,
pi/2 is subtracted in several pieces (Cody and Waite's reduction). The rare lanes with a larger x take Payne and Hanek's
reduction on the slow path, which also makes NaN of an infinity.
"""

import math
from itertools import pairwise

from emitters.kernel.ir.builder import Value
from emitters.kernel.ir.types import F32, F64, I64, I128, U64, U128
from emitters.kernel.maths import coefficients
from emitters.kernel.maths.floats import (
    bits_of,
    fabs,
    fast_two_sum,
    flip_sign,
    layout_of,
    nearest_integer,
    polynomial,
    two_product,
)
from emitters.kernel.maths.slow_path import patch_lanes

# The largest arguments for which subtracting a few pieces of pi/2 finds r accurately.
_LIMITS = {F32: 2.0**17, F64: 2.0**20}
_FMA_LIMIT = 2.0**40  # The same, in f64 with fused multiply-adds.


def sin(x: Value) -> Value:
    """Return sin r, cos r, -sin r or -cos r by quadrant, negated for a negative x."""
    quadrant, sine, cosine = _quadrant_sine_cosine(x)
    chosen = x.builder.select((quadrant & 1).eq(0), sine, cosine)
    return flip_sign(chosen, (quadrant << (x.type.bits - 2)) ^ bits_of(x))


def cos(x: Value) -> Value:
    """Return cos r, -sin r, -cos r or sin r by quadrant."""
    quadrant, sine, cosine = _quadrant_sine_cosine(x)
    return flip_sign(x.builder.select((quadrant & 1).eq(0), cosine, sine), (quadrant + 1) << (x.type.bits - 2))


def small_sine(x: Value) -> Value:
    """Return the sine of an x in [-pi/2, pi/2], which needs no slow path."""
    quadrant, r = _reduce_as_pair(fabs(x))[:2]
    sine, cosine = _sine_cosine(r)
    return flip_sign(x.builder.select((quadrant & 1).eq(0), sine, cosine), bits_of(x))


def tan(x: Value) -> Value:
    """Return tan r in the even quadrants and -1 / tan r in the odd ones, negated for a negative x.

    The derivative, 1 + tan^2 r, magnifies the rounding of r, so the error of r is carried along as `tail`. The
    reduction is always in f64, so the limit for f64 applies to both types.
    """
    b, size = x.builder, fabs(x)
    reduced = _reduce_as_pair(size)
    quadrant, r, tail = patch_lanes("reduce_angle", size > _LIMITS[F64], _reduce_huge, [size], reduced)
    square = r * r
    tangent = r + b.muladd(r * square, polynomial(square, coefficients.TAN), b.muladd(tail, square, tail))
    return flip_sign(b.select((quadrant & 1).eq(0), tangent, -1 / tangent), bits_of(x))


def _quadrant_sine_cosine(x: Value) -> tuple[Value, Value, Value]:
    """Return an integer whose low two bits are the quadrant, and the sine and cosine of r.

    A sine and a cosine of the same argument share one reduction.
    """
    b, size = x.builder, fabs(x)

    def reduce() -> list[Value]:
        if not b.machine.has_fma:
            return patch_lanes("reduce_angle", size > _LIMITS[x.type], _reduce_huge, [size], _reduce_as_pair(size)[:2])
        if x.type is F64:
            return patch_lanes("reduce_angle", size > _FMA_LIMIT, _reduce_huge, [size], _reduce_with_fma(size))
        reduced, is_large = [b.variable(value) for value in _reduce_with_fma(size)], size > _LIMITS[F32]
        with b.when(b.any(is_large), rarely=True):
            in_f64 = _rounded_to_f32(*_reduce_with_fma(size.to(F64)))[:2]
            for variable, value in zip(
                reduced, patch_lanes("reduce_angle", size > _FMA_LIMIT, _reduce_huge, [size], in_f64)
            ):
                variable.set(b.select(is_large, value, variable.get()))
        return [variable.get() for variable in reduced]

    quadrant, r = b.once(("reduce_angle", size), reduce)
    return quadrant, *_sine_cosine(r)


def _sine_cosine(r: Value) -> tuple[Value, Value]:
    b, square = r.builder, r * r
    sine = b.muladd(r * square, polynomial(square, coefficients.SIN), r)
    return sine, b.muladd(square, polynomial(square, coefficients.COS), 1)


def _reduce_with_fma(size: Value) -> list[Value]:
    """Return the quadrant and r. An fma does not round its product, so the pieces of pi/2 can be full length."""
    n, quadrant = nearest_integer(size, 2 / math.pi)
    r = size
    for piece in coefficients.HALF_PI[size.type]:
        r = size.builder.muladd(n, -piece, r)
    return [quadrant, r]


def _reduce_as_pair(size: Value) -> list[Value]:
    """Return the quadrant, r and the error of r. This works in f64, with pieces of pi/2 whose products are exact."""
    b, wide = size.builder, size.to(F64)
    n, quadrant = nearest_integer(wide, 2 / math.pi)
    first, second, third, fourth = coefficients.HALF_PI_SHORT
    r = b.muladd(n, -first, wide)
    if size.type is F32:
        return _rounded_to_f32(quadrant, b.muladd(n, -(second + third), r))
    r, second_error = fast_two_sum(r, n * -second)
    r, third_error = fast_two_sum(r, n * -third)
    return [quadrant, *fast_two_sum(r, b.muladd(n, -fourth, second_error + third_error))]


def _rounded_to_f32(quadrant: Value, r: Value) -> list[Value]:
    """Return a reduction that was done in f64 as the quadrant, r and the error of r for f32."""
    head = r.to(F32)
    return [quadrant.to(layout_of(F32).integer), head, (r - head.to(F64)).to(F32)]


def _reduce_huge(size: Value) -> list[Value]:
    """Return the quadrant, r and the error of r for a scalar of any size, by Payne and Hanek's reduction.

    Only size * 2/pi modulo 4 is needed. So the significand is multiplied, in integers, by a window of 192 bits of 2/pi
    that the exponent chooses. The top two bits of the product are the quadrant, and the rest is r in units of pi/2.
    """
    b, wide = size.builder, size.to(F64)
    bits = wide.bitcast(U64)
    significand = ((bits & ((1 << 52) - 1)) | (1 << 52)).to(U128)
    # The bits before the window only add multiples of 4. The table starts with 64 zeros before the binary point.
    start = (bits >> 52) - (1075 + 2 - 64)
    table = b.offset(b.table(U64, coefficients.TWO_OVER_PI_WORDS), start >> 6, U64)
    words = [b.load(b.offset(table, index, U64), U64) for index in range(4)]
    high, middle, low = (b.intrinsic("fshl", left, right, start).to(U128) for left, right in pairwise(words))
    turns = (significand * high << 64) + significand * middle + (significand * low >> 64)
    quadrant = ((turns + (1 << 125)) >> 126).to(I64)

    # The signed fraction is converted in three parts that f64 holds exactly, because up to 61 leading bits may cancel.
    fraction = (turns << 2).to(I128)
    top = (fraction >> 76).to(I64).to(F64) * 2.0**-52
    centre = ((fraction >> 24).to(I64) & ((1 << 52) - 1)).to(F64) * 2.0**-104
    bottom = (fraction.to(I64) & ((1 << 24) - 1)).to(F64) * 2.0**-128
    head, tail = fast_two_sum(top, centre)
    half_pi, half_pi_error, _ = coefficients.HALF_PI[F64]
    r, error = two_product(head, b.constant(F64, half_pi))
    r, error = fast_two_sum(r, error + head * half_pi_error + (tail + bottom) * half_pi)
    r += wide - wide  # This adds zero, or NaN if the argument is infinite.
    return _rounded_to_f32(quadrant, r) if size.type is F32 else [quadrant, r, error]
