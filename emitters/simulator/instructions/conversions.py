"""Moves between registers, and conversions between types and between state spaces."""

from typing import Any

import numpy as np

from emitters.simulator.instructions.floats import rounded, widened
from emitters.simulator.instructions.table import DTYPES, SCALAR, Form, Shape, alike, bits_of, defines
from emitters.simulator.memory import WINDOWS
from emitters.simulator.threads import Array

_INTEGER, _FLOAT = "([us](?:8|16|32|64))", "(b?f16|f32|f64)"
_TO_INTEGRAL: dict[str, Any] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@defines("mov.(pred|[bus](?:16|32|64)|f32|f64)")
def _move(shape: Shape, type: str) -> Form:
    """A vector on either side packs or unpacks the parts of a register, lowest first."""
    results, operands = shape
    if results == operands == 1:
        return alike(type, 1, lambda value: value)
    part = f"b{bits_of(type) // max(shape)}"
    if operands > 1:
        return Form([type], [part] * operands, lambda *parts: packed(*np.broadcast_arrays(*parts)))
    return Form([part] * results, [type], lambda value: unpacked(value, part))


def packed(*parts: Array) -> Array:
    """Join each thread's parts into one element."""
    size = len(parts) * parts[0].itemsize
    return np.stack(parts, 1).view(f"u{size}" if size < 16 else "V16").ravel() if len(parts) > 1 else parts[0]


def unpacked(value: Array, type: str) -> Array:
    """Split each thread's element into parts of a `type`, and return a row for each part."""
    return np.ascontiguousarray(np.ascontiguousarray(value).view(DTYPES[type]).reshape(len(value), -1).T)


@defines(f"ld.param.{SCALAR}")
def _load_parameter(shape: Shape, type: str) -> Form:
    return alike(type, 1, lambda value: value)._replace(reads_parameter=True)


@defines(f"st.param.{SCALAR}")
def _store_parameter(shape: Shape, type: str) -> Form:
    return alike(type, 1, lambda value: value)


@defines("cvta(.to)?.(global|const|shared|local).u64")
def _convert_address(shape: Shape, from_generic: str | None, space: str) -> Form:
    window = np.uint64(WINDOWS[space])
    return alike("u64", 1, lambda address: address - window if from_generic else address + window)


@defines(f"cvt.{_INTEGER}.{_INTEGER}")
def _between_integers(shape: Shape, result: str, source: str) -> Form:
    return Form([result], [source], lambda value: value.astype(DTYPES[result]))


@defines(f"cvt.rn.{_FLOAT}.{_INTEGER}")
@defines("cvt.rn.(b?f16|f32).(f64)")
@defines("cvt.rn.(b?f16).(f32|b?f16)")
@defines("cvt.(f32|f64).(b?f16)")
@defines("cvt.(f64).(f32)")
def _to_float(shape: Shape, result: str, source: str) -> Form:
    return Form([result], [source], lambda value: rounded(widened(value, source), result))


@defines("cvt.rn.(b?f16x2).f32")
def _to_pair(shape: Shape, result: str) -> Form:
    """The first operand becomes the upper half."""
    return Form([result], ["f32"] * 2, lambda high, low: rounded(np.stack(np.broadcast_arrays(low, high), 1), result))


@defines("cvt.(rna|rn).tf32.f32")
def _to_tf32(shape: Shape, rounding: str) -> Form:
    def convert(value: Array) -> Array:
        bits = value.view(np.uint32)
        half = 0x1000 if rounding == "rna" else 0xFFF + (bits >> 13 & 1)
        return np.asarray(np.where(value != value, 0x7FFFFFFF, bits + half) & 0xFFFFE000)

    return Form(["tf32"], ["f32"], convert)


@defines(rf"cvt.(r[nzmp]i).{_FLOAT}.\2")
def _to_integral(shape: Shape, rounding: str, type: str) -> Form:
    return alike(type, 1, lambda value: rounded(_TO_INTEGRAL[rounding](widened(value, type)), type))


@defines(f"cvt.(r[nzmp]i).{_INTEGER}.{_FLOAT}")
def _to_integer(shape: Shape, rounding: str, result: str, source: str) -> Form:
    """The result saturates. A NaN gives zero, unless either type has 64 bits: then it gives only the highest bit."""
    dtype, bits = DTYPES[result], bits_of(result)
    least, most = dtype.type(np.iinfo(dtype).min), dtype.type(np.iinfo(dtype).max)
    from_nan = np.array(1 << bits - 1 if 64 in (bits, bits_of(source)) else 0, np.uint64).astype(dtype)

    def convert(value: Array) -> Array:
        whole = _TO_INTEGRAL[rounding](widened(value, source).astype(np.float64))
        saturated = np.where(whole >= float(most), most, np.where(whole <= float(least), least, whole.astype(dtype)))
        return np.where(whole != whole, from_nan, saturated)

    return Form([result], [source], convert)
