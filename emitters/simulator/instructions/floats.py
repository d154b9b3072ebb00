"""Float arithmetic and comparison.

Only rounding to nearest is known, and an addition or a multiplication must name it: otherwise `ptxas` is free to fuse
the two, and the PTX no longer decides the result. Except in f64, a result that is NaN is the GPU's canonical NaN.
"""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from emitters.simulator.instructions.integers import COMPARISONS
from emitters.simulator.instructions.table import DTYPES, Form, Shape, alike, defines
from emitters.simulator.threads import Array
from hlokiln.runtime.linker import Library

_FLOAT = "(f32|f64|b?f16(?:x2)?)"
_NAN = np.uint32(0x7FFFFFFF).view(np.float32)


def widened(value: Array, type: str) -> Array:
    """Return a value of a float `type` as f32 or f64. A pair of halves becomes a row of two."""
    if type.endswith("x2"):
        type = type.removesuffix("x2")
        value = np.ascontiguousarray(value).view(DTYPES[type]).reshape(-1, 2)
    if type == "bf16":
        return np.asarray(value.astype(np.uint32) << 16).view(np.float32)
    return value.astype(np.float32) if type == "f16" else value


def rounded(value: Array, type: str) -> Array:
    """Round any real numbers once, to the nearest of a float `type`. A row of two becomes a pair of halves."""
    if type.endswith("x2"):
        return rounded(value, type.removesuffix("x2")).view(np.uint32).ravel()
    if type == "bf16":
        bits = _rounded_to_odd(value).view(np.uint32)
        return np.where(value != value, 0x7FFF, bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype(np.uint16)
    result = value.astype(DTYPES[type])
    if type != "f64":
        result[result != result] = _NAN if type == "f32" else np.uint16(0x7FFF).view(np.float16)
    return result


def _rounded_to_odd(value: Array) -> Array:
    """Round toward zero to f32, and set the last bit if that is inexact. Rounding again then does no harm."""
    if value.dtype == np.float32:
        return value
    exact = value.astype(np.longdouble)
    nearest = exact.astype(np.float32)
    return np.asarray(nearest.view(np.uint32) - (abs(nearest) > abs(exact)) | (nearest != exact)).view(np.float32)


def flushed(value: Array) -> Array:
    """Replace each subnormal with a zero of its sign."""
    return np.where(abs(value) < np.finfo(value.dtype).tiny, value * 0, value)


def _arithmetic(type: str, count: int, function: Callable[..., Array]) -> Form:
    """Halves are computed in f32, which is wide enough that rounding twice changes no sum or product."""
    if type == "f64":
        return alike(type, count, function)
    if type == "f32":
        return alike(type, count, lambda *operands: rounded(function(*operands), type))
    return alike(type, count, lambda *operands: rounded(function(*(widened(x, type) for x in operands)), type))


@defines(f"(add|sub|mul).rn.{_FLOAT}")
@defines("(div).rn.(f32|f64)")
def _binary(shape: Shape, name: str, type: str) -> Form:
    return _arithmetic(type, 2, {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}[name])


@defines(f"(neg|abs).{_FLOAT}")
@defines("(sqrt|rcp).rn.(f32|f64)")
def _unary(shape: Shape, name: str, type: str) -> Form:
    return _arithmetic(type, 1, {"neg": np.negative, "abs": np.abs, "sqrt": np.sqrt, "rcp": np.reciprocal}[name])


@defines("ex2.approx(.ftz)?.f32")
def _power_of_two(shape: Shape, flushes: str | None) -> Form:
    """The ISA allows an error of 2 ULP and does not fix the result. This gives the nearest one."""

    def power(x: Array) -> Array:
        result = np.exp2(x, dtype=np.float64).astype(np.float32)
        return flushed(result) if flushes else result

    return _arithmetic("f32", 1, power)


@defines("copysign.(f32|f64)")
def _copy_sign(shape: Shape, type: str) -> Form:
    return alike(type, 2, lambda sign, magnitude: np.copysign(magnitude, sign))


@defines(f"(min|max)(.NaN)?.{_FLOAT}")
def _extremum(shape: Shape, name: str, keeps_nan: str | None, type: str) -> Form:
    def choose(a: Array, b: Array) -> Array:
        is_less = (a < b) | (a == b) & np.signbit(a)  # A negative zero is less than a positive one.
        chosen = np.where(is_less == (name == "min"), a, b)
        if keeps_nan:
            return np.where((a != a) | (b != b), a + b, chosen)
        return np.where(a != a, b, np.where(b != b, a, chosen))

    return _arithmetic(type, 2, choose)


@defines(f"fma.rn.{_FLOAT}")
def _fused_multiply_add(shape: Shape, type: str) -> Form:
    if type in ("f32", "f64"):
        return _arithmetic(type, 3, functools.partial(_call_fma, _native_fma(type)))

    def of_halves(a: Array, b: Array, c: Array) -> Array:
        product = a.astype(np.float64) * b  # This is exact, and `error` is exactly what the sum then loses.
        total = product + c
        error = (product - (total - (total - product))) + (c - (total - product))
        is_inexact_and_even = np.isfinite(total) & (error != 0) & (total.view(np.uint64) & 1 == 0)
        return np.asarray(np.where(is_inexact_and_even, np.nextafter(total, error * np.inf), total))

    return _arithmetic(type, 3, of_halves)


@functools.cache
def _native_fma(type: str) -> Any:
    """NumPy has no fused multiply-add, so a small native loop calls the C library's."""
    library = Library.from_source(Path(__file__).with_name("fma.ll"), [f"fma_{type}"], is_hot=True)
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library.address(f"fma_{type}"))


def _call_fma(native: Any, a: Array, b: Array, c: Array) -> Array:
    rows = np.empty((3, max(len(a), len(b), len(c))), a.dtype)
    rows[0], rows[1], rows[2] = a, b, c
    native(rows.ctypes.data, rows.shape[1])
    return np.asarray(rows[0])


@defines(f"setp.(?:(eq|ne|lt|le|gt|ge)(u?)|(num|nan)).{_FLOAT}")
def _compare(shape: Shape, name: str | None, unordered: str | None, test: str | None, type: str) -> Form:
    def compare(a: Array, b: Array) -> Any:
        a, b = widened(a, type), widened(b, type)
        if name is None:
            result = ((a != a) | (b != b)) == (test == "nan")
        elif bool(unordered) == (name == "ne"):  # NumPy's own comparisons treat a NaN as these do.
            result = COMPARISONS[name](a, b)
        else:
            result = np.where((a != a) | (b != b), bool(unordered), COMPARISONS[name](a, b))
        return result.T

    return Form(["pred"] * (2 if type.endswith("x2") else 1), [type, type], compare)
