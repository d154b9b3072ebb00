"""Parses and formats the values of a constant in HLO text, such as `{{1, 2}, {3, nan}}`.

A constant may have millions of elements, so the parser does not descend through the braces. It reduces the text to an
outline, with an `x` for each number (`{{xx}{xx}}`), and compares that with the outline that the shape calls for. If the
two agree, the numbers are converted as one flat list.
"""

import re
from collections.abc import Iterator

import numpy as np

from emitters.hlo.refusals import ELIDED_CONSTANT, quoted
from emitters.hlo.shapes import F32, F64, PRED, ArrayShape, ElementType, Kind
from hlokiln.errors import MalformedModule

_NAN_PAYLOAD = re.compile(rb"nan\((0x[0-9a-fA-F]+)\)")
_BRACKETS, _SEPARATORS = b"{}()", b", \t\r\n"
_CLASSES = bytes(byte if byte in _BRACKETS else ord(" " if byte in _SEPARATORS else "x") for byte in range(256))
"""A translation table that keeps brackets, and turns each separator into a space and any other byte into `x`."""
_ONLY_WORDS = bytes.maketrans(_BRACKETS + b",", b" " * 5)
"""A translation table that turns brackets and commas into spaces, which leaves only the numbers."""
_BOOLEANS = {b"true": 1, b"false": 0, b"1": 1, b"0": 0}
_MANTISSA_BITS = {"f8e5m2": 2, "f8e4m3": 3, "f8e3m4": 4, "bf16": 7, "f16": 10, "f32": 23, "f64": 52}
"""The width of the mantissa in each type whose NaNs carry a payload."""
_SPACE = re.compile(rb"\s|$")
_CHUNK_BYTES = 1 << 20
"""About how much text is converted at a time."""


def parse_literal(text: str, shape: ArrayShape) -> np.ndarray:
    """Return the array of `shape` that `text` spells, refusing any value that the element type cannot hold."""
    data = text.encode("ascii", errors="replace")
    if b"..." in data:
        raise MalformedModule(ELIDED_CONSTANT)
    if b"nan(" in data:
        # The parentheses of `nan(0x1)` would count as brackets in the outline, so it is respelled as one word.
        data = _NAN_PAYLOAD.sub(rb"nan:\1", data)
    element = shape.element
    # Most constants are one real number, and need no outline.
    is_real_scalar = not shape.dims and not element.is_complex
    is_one_number = is_real_scalar and data.translate(_CLASSES).split() == [b"x" * len(data)]
    if not is_one_number and _outline(data) != _expected_outline(shape, len(data)):
        raise MalformedModule(f"the number of values, or the nesting of their braces, does not match {shape}")
    part = (F32 if element.bits == 64 else F64) if element.is_complex else element
    convert = _floats if part.is_float else _integers
    chunks = [convert(words, part) for words in _words(data)]
    return np.concatenate(chunks).view(element.dtype).reshape(shape.dims)


def _outline(data: bytes) -> bytes:
    """Return the brackets of `data`, with one `x` for each number."""
    classes = np.frombuffer(b" " + data.translate(_CLASSES), np.uint8)
    inside_word = (classes[1:] == ord("x")) & (classes[:-1] == ord("x"))
    return bytes(classes[1:][~inside_word]).replace(b" ", b"")


def _expected_outline(shape: ArrayShape, limit: int) -> bytes | None:
    """Return the outline of a literal of `shape`, or None as soon as it is known to be longer than `limit`."""
    outline = b"(xx)" if shape.element.is_complex else b"x"
    # An empty array is written with braces only down to its first dimension of size 0.
    dims = shape.dims[: shape.dims.index(0) + 1] if 0 in shape.dims else shape.dims
    for size in reversed(dims):
        if len(outline) * size > limit:
            return None
        outline = b"{" + outline * size + b"}"
    return outline


def _words(data: bytes) -> Iterator[list[bytes]]:
    """Yield the numbers' texts a chunk at a time, because as Python objects they take many times more memory."""
    data, start = data.translate(_ONLY_WORDS), 0
    while start < len(data):
        space = _SPACE.search(data, start + _CHUNK_BYTES)
        end = space.end() if space else len(data)
        yield data[start:end].split()
        start = end


def _bad_value(element: ElementType, word: bytes) -> MalformedModule:
    as_written = re.sub(rb"nan:(0x\w+)", rb"nan(\1)", word)  # Undoes the respelling in `parse_literal`.
    return MalformedModule(f"{quoted(as_written.decode())} is not a value of {element}")


def _integers(words: list[bytes], element: ElementType) -> np.ndarray:
    values = []
    low = -(1 << element.bits - 1) if element.kind is Kind.SIGNED else 0
    high = low + (1 << element.bits) - 1
    for word in words:
        try:
            value = _BOOLEANS[word] if element is PRED else int(word)
        except (KeyError, ValueError):
            raise _bad_value(element, word) from None
        if not low <= value <= high:
            raise _bad_value(element, word)
        values.append(value)
    return np.array(values, np.int64 if low else np.uint64).astype(element.dtype)


def _floats(words: list[bytes], element: ElementType) -> np.ndarray:
    payloads: dict[int, int] = {}
    try:
        wide = np.fromiter(map(float, words), np.float64, len(words))
    except ValueError:
        wide = np.empty(len(words))
        for position, word in enumerate(words):
            number, _, payload = word.partition(b":")
            try:
                wide[position] = float(number)
                if payload:
                    payloads[position] = int(payload, 16)
            except ValueError:
                raise _bad_value(element, word) from None
    with np.errstate(all="ignore"):
        values = wide.astype(element.dtype)
    for position in np.flatnonzero(~(np.isfinite(wide) & np.isfinite(values))).tolist():
        # A value that is not finite must have been written as `inf` or `nan`, the only words with an n, or else it has
        # overflowed. It must also have stayed so in the element type, since some types have no infinity or no NaN.
        if b"n" not in words[position].lower() or np.isfinite(values[position]):
            raise _bad_value(element, words[position])
    bits, mask = values.view(f"u{element.size}"), _payload_mask(element)
    for position, given in payloads.items():
        if not (0 < given <= mask and np.isnan(wide[position])):
            raise _bad_value(element, words[position])
        bits[position] = int(bits[position]) & ~mask | given
    return values


def _payload_mask(element: ElementType) -> int:
    """Return the mask of a NaN's payload bits. It is 0 for a type that has at most one NaN of each sign."""
    return (1 << _MANTISSA_BITS.get(element.name, 0)) - 1


def format_literal(literal: np.ndarray, element: ElementType) -> str:
    """Return text from which `parse_literal` recovers every bit of `literal`."""
    flat = literal.reshape(-1)
    if element.is_complex:
        part = F32 if element.bits == 64 else F64
        words = _float_words(np.ascontiguousarray(flat).view(part.dtype), part)
        words = [f"({real}, {imaginary})" for real, imaginary in zip(words[::2], words[1::2])]
    elif element.is_float:
        words = _float_words(flat, element)
    else:
        words = [str(value).lower() for value in flat.tolist()]
    dims = literal.shape
    if 0 in dims:
        dims = dims[: dims.index(0)]
        words = ["{}"] * int(np.prod(dims))
    for size in reversed(dims):
        words = ["{" + ", ".join(words[start : start + size]) + "}" for start in range(0, len(words), size)]
    return words[0]


def _float_words(values: np.ndarray, element: ElementType) -> list[str]:
    with np.errstate(invalid="ignore"):
        wide = values.astype(np.float64)
    # Nine significant digits identify any float of 32 bits or fewer.
    words = list(map(repr if element is F64 else "{:.9g}".format, wide.tolist()))
    if "-0" not in words and "nan" not in words:  # Most constants are one number, on which NumPy is slow.
        return words
    for position in np.flatnonzero(np.signbit(wide) & (wide == 0)):
        words[position] = "-0.0"  # XLA prints `-0`, but reads it as an integer and so loses the sign.
    bits, mask = values.view(f"u{element.size}"), _payload_mask(element)
    for position in np.flatnonzero(np.isnan(wide)):
        payload = int(bits[position]) & mask
        sign = "-" * bool(np.signbit(wide[position]))
        is_default_nan = payload == (mask + 1) // 2  # Only the quiet bit is set.
        words[position] = f"{sign}nan" if is_default_nan else f"{sign}nan({payload:#x})"
    return words
