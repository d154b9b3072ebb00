"""A kernel or a routine after LLVM has compiled it, as the kernel cache stores it. docs/cache.md has the format."""

import hashlib
import struct
from typing import NamedTuple

import orjson
import zstandard

FORMAT_VERSION = 1
_MAGIC = b"HLOKUNIT"
_HEADER = struct.Struct("<8sI32s")  # magic, format version, the SHA-256 of the key and the compressed body
_LENGTHS = struct.Struct("<II")  # of the body's description and its text, which the code follows


class CompiledUnit(NamedTuple):
    """One LLVM module, and the ELF object that it compiles to."""

    text: str
    code: bytes
    routines: dict[str, str]
    """The key of each routine that the code calls, by the routine's name."""
    facts: dict[str, int]
    """What its caller needs to know, such as a kernel's number of tasks."""


def encode(key: str, unit: CompiledUnit) -> bytes:
    description, text = orjson.dumps({"routines": unit.routines, "facts": unit.facts}), unit.text.encode()
    body = zstandard.compress(b"".join([_LENGTHS.pack(len(description), len(text)), description, text, unit.code]), 1)
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, _checksum(key, body)) + body


def decode(key: str, data: bytes) -> CompiledUnit | None:
    """Return the unit that `encode` wrote, or None if the bytes are damaged, in another format or of another key."""
    packed = data[_HEADER.size :]
    if data[: _HEADER.size] != _HEADER.pack(_MAGIC, FORMAT_VERSION, _checksum(key, packed)):
        return None
    body = zstandard.decompress(packed)
    description_length, text_length = _LENGTHS.unpack_from(body)
    text_start = _LENGTHS.size + description_length
    description, code_start = orjson.loads(body[_LENGTHS.size : text_start]), text_start + text_length
    text = body[text_start:code_start].decode()
    return CompiledUnit(text, body[code_start:], description["routines"], description["facts"])


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()
