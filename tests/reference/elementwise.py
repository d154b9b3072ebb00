"""Evaluates elementwise operations. Each is computed in 64 bits, and then rounded once or wrapped to its type."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import scipy.special

from emitters.hlo.shapes import ELEMENT_TYPES, Kind

_WIDE = {
    Kind.PRED: np.bool_,
    Kind.SIGNED: np.int64,
    Kind.UNSIGNED: np.uint64,
    Kind.FLOAT: np.float64,
    Kind.COMPLEX: np.complex128,
}
_BY_DTYPE = {element.dtype: element for element in ELEMENT_TYPES.values()}


def element_of(x):
    return _BY_DTYPE[x.dtype]


def widen(x):
    """Return `x` in the widest NumPy type of its kind."""
    return x.astype(_WIDE[element_of(x).kind])


def convert(x, element):
    """Return `x` converted to `element` as HLO does it: floats round once, and saturate when they become integers."""
    x = np.asarray(widen(np.asarray(x)))
    if element.kind is Kind.PRED:
        return x != 0
    if not element.is_complex:
        x = x.real
    if element.is_integer and x.dtype.kind == "f":
        info = ml_dtypes.iinfo(element.dtype)
        inside = np.where((x > info.min) & (x < float(info.max)), x, 0).astype(_WIDE[element.kind])
        x = np.where(x >= float(info.max), info.max, np.where(x <= info.min, info.min, inside))
    if element.is_float and element.bits < 32:
        x = _round_to_odd(x.astype(np.float64))
    return x.astype(element.dtype)


def _round_to_odd(x):
    """Round f64 to f32 such that rounding the result to a narrower type is the same as rounding once."""
    nearest = x.astype(np.float32)
    inexact = np.isfinite(x) & (nearest != x)
    truncated = nearest.view(np.uint32) - (inexact & (abs(nearest) > abs(x)))
    return np.asarray(truncated | inexact).view(np.float32)


def _bits(x, bits):
    """Return the lowest `bits` bits of `x`, zero-extended to 64."""
    return x.astype(np.uint64) & np.uint64(2**bits - 1)


def _signed(x, bits):
    """Return the lowest `bits` bits of `x`, sign-extended to 64."""
    return (x.astype(np.uint64) << np.uint64(64 - bits)).astype(np.int64) >> (64 - bits)


def _integer_divide(_, a, b):
    divisor = np.where(b == 0, 1, b)
    return np.where(b == 0, ~np.zeros_like(a), (a - np.fmod(a, divisor)) // divisor)


def _integer_power(_, a, b):
    odd_or_even = np.power(a, np.where(b < 0, b & 1, b))
    return np.where((b < 0) & (abs(a) != 1), 0, odd_or_even)


def _multiply_high(bits, a, b):
    return _bits(np.asarray((a.astype(object) * b.astype(object) >> bits) % 2**64, object), bits)


def _leading_zeros(bits, x):
    x = _bits(x, bits)
    for distance in (1, 2, 4, 8, 16, 32):
        x = x | x >> np.uint64(distance)
    return bits - np.bitwise_count(x)


def _shift(move):
    return lambda bits, a, b: np.where(_bits(b, bits) < bits, move(_bits(a, bits), _bits(b, 6)), 0)


def _shift_arithmetic(bits, a, b):
    return _signed(a, bits) >> np.minimum(_bits(b, bits), 63).astype(np.int64)


def _maximum(a, b):
    larger = np.maximum(a, b)
    return np.where((a == 0) & (b == 0), np.where(np.signbit(a), b, a), larger) if a.dtype.kind == "f" else larger


def _minimum(a, b):
    return -_maximum(-a, -b) if a.dtype.kind == "f" else np.minimum(a, b)


def _complex(real, imag):
    return np.stack(np.broadcast_arrays(real, imag), -1).view(np.complex128)[..., 0]


def _atan2(y, x):
    return -1j * np.log((x + 1j * y) / np.sqrt(x * x + y * y)) if x.dtype.kind == "c" else np.arctan2(y, x)


def _fma(a, b, c):
    """Return a * b + c for three scalars, computed exactly and rounded once to f64."""
    if 0 in (a, b) or not np.isfinite([a, b]).all():
        return a * b + c
    if not np.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    return float(exact) if abs(exact) < 2**1024 - 2**970 else np.inf if exact > 0 else -np.inf


def _round_half_away(x):
    return np.copysign(np.trunc(abs(x)) + (abs(x) % 1 >= 0.5), x)


# Each of these functions takes the element type's width in bits, and then the operands.
_ON_INTEGERS = {
    "count-leading-zeros": _leading_zeros,
    "divide": _integer_divide,
    "mulhi": _multiply_high,
    "popcnt": lambda bits, x: np.bitwise_count(_bits(x, bits)),
    "power": _integer_power,
    "remainder": lambda _, a, b: np.where(b == 0, a, np.fmod(a, b)),
    "shift-left": _shift(np.left_shift),
    "shift-right-arithmetic": _shift_arithmetic,
    "shift-right-logical": _shift(np.right_shift),
}

FUNCTIONS = {
    "abs": np.abs,
    "acos": np.arccos,
    "acosh": np.arccosh,
    "add": np.add,
    "and": np.bitwise_and,
    "asin": np.arcsin,
    "asinh": np.arcsinh,
    "atan": np.arctan,
    "atan2": _atan2,
    "atanh": np.arctanh,
    "cbrt": lambda x: x ** (1 / 3) if x.dtype.kind == "c" else np.cbrt(x),
    "ceil": np.ceil,
    "clamp": lambda low, x, high: _minimum(np.asarray(_maximum(x, low)), high),
    "complex": _complex,
    "convert": lambda x: x,
    "cosh": np.cosh,
    "cosine": np.cos,
    "divide": np.divide,
    "erf": scipy.special.erf,
    "exp10": lambda x: 10**x,
    "exp2": np.exp2,
    "exponential": np.exp,
    "exponential-minus-one": np.expm1,
    "floor": np.floor,
    "fma": lambda a, b, c: np.vectorize(_fma, [a.dtype])(a, b, c),
    "imag": np.imag,
    "is-finite": np.isfinite,
    "log": np.log,
    "log-plus-one": np.log1p,
    "log10": np.log10,
    "log2": np.log2,
    "logistic": lambda x: np.where(x.real < 0, np.exp(x) / (1 + np.exp(x)), 1 / (1 + np.exp(-x))),
    "maximum": _maximum,
    "minimum": _minimum,
    "multiply": np.multiply,
    "negate": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "power": np.power,
    "real": np.real,
    "remainder": np.fmod,
    "round-nearest-afz": _round_half_away,
    "round-nearest-even": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sign": lambda x: np.where(x == 0, x, np.sign(x)),
    "sine": np.sin,
    "sinh": np.sinh,
    "sqrt": np.sqrt,
    "subtract": np.subtract,
    "tan": np.tan,
    "tanh": np.tanh,
    "xor": np.bitwise_xor,
}

_DIRECTIONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}


def _arithmetic(instruction, *operands):
    element, wide = element_of(operands[0]), [widen(x) for x in operands]
    if element.is_integer and instruction.opcode in _ON_INTEGERS:
        result = _ON_INTEGERS[instruction.opcode](element.bits, *wide)
    else:
        result = FUNCTIONS[instruction.opcode](*wide)
    return convert(result, instruction.array.element)


def total_order_key(x):
    """Return numbers that sort as IEEE 754's totalOrder sorts `x`."""
    element = element_of(x)
    if not element.is_float:
        return widen(x)
    bits = _signed(x.view(f"u{element.size}"), element.bits)
    return np.where(bits < 0, bits ^ (2 ** (element.bits - 1) - 1), bits)


def _compare(instruction, a, b):
    key = total_order_key if instruction.attributes["total_order"] else widen
    return _DIRECTIONS[instruction.attributes["direction"]](key(a), key(b))


def _reduce_precision(instruction, x):
    exponent_bits, mantissa_bits = instruction.attributes["exponent_bits"], instruction.attributes["mantissa_bits"]
    info, wide = ml_dtypes.finfo(x.dtype), widen(x)
    if mantissa_bits < info.nmant:
        quantum = np.maximum(np.frexp(wide)[1] - 1, info.minexp) - mantissa_bits
        wide = np.ldexp(np.rint(np.ldexp(wide, -quantum)), quantum)
    if exponent_bits < info.nexp:
        bias = 2 ** (exponent_bits - 1) - 1
        wide = np.where(abs(wide) >= 2.0 ** (bias + 1), wide * np.inf, wide)
        wide = np.where(abs(wide) < 2.0 ** (1 - bias), wide * 0, wide)
    return convert(wide, element_of(x))


ELEMENTWISE = {
    **dict.fromkeys([*FUNCTIONS, *_ON_INTEGERS], _arithmetic),
    "compare": _compare,
    "reduce-precision": _reduce_precision,
    "select": lambda _, condition, a, b: np.where(condition, a, b),
}
