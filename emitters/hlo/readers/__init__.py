"""Reads a module in whichever form it comes. Nothing here verifies it."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from emitters import limits
from emitters.hlo.module import Module
from emitters.hlo.readers.from_json import parse_json, read_json
from emitters.hlo.readers.from_proto import read_proto
from emitters.hlo.readers.from_text import read_text
from hlokiln.errors import MalformedModule, ModuleTooLarge

# A proto's tags are control characters, and one comes straight after the module's name. NUL and escape are left out,
# since they stray into text from terminals and exports.
_CONTROL = rb"\x01-\x08\x0e-\x1a\x1c-\x1f"
_BINARY = re.compile(rb"[^%b]{0,65536}+[%b]" % (_CONTROL, _CONTROL))
# JSON has no comments, but one before the brace should be refused as JSON.
_JSON = re.compile(r"(?:\s++|//[^\n]*+)*+\{")
_MLIR_BYTECODE = b"ML\xefR"


def read(source: Mapping[str, Any] | str | bytes | os.PathLike[str]) -> Module:
    """Reads the proto's JSON mapping, HLO or JSON text, or a file or its bytes in any of the three forms."""
    if isinstance(source, Mapping):
        return read_json(source)
    if isinstance(source, os.PathLike):
        _check_size(Path(source).stat().st_size)
        source = Path(source).read_bytes()
    if not isinstance(source, str | bytes):
        raise MalformedModule(f"a module is a dict, a string, bytes or a path, not {type(source).__name__}")
    _check_size(len(source))
    if isinstance(source, bytes):
        if source.startswith(_MLIR_BYTECODE):
            raise MalformedModule("this is MLIR bytecode, not HLO; in JAX, use lowered.compiler_ir('hlo')")
        if is_binary(source):
            return read_proto(source)
    text = as_text(source)
    return read_json(parse_json(text.encode(errors="replace"))) if _JSON.match(text) else read_text(text)


def is_binary(source: bytes) -> bool:
    return json.detect_encoding(source) == "utf-8" and bool(_BINARY.match(source))


def as_text(source: str | bytes) -> str:
    """The text whose lines and columns an error counts."""
    if isinstance(source, bytes):  # Outside comments and metadata, HLO is ASCII.
        source = source.decode(json.detect_encoding(source), errors="replace")
    return source.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _check_size(size: int) -> None:
    if size > limits.SOURCE_BYTES:
        raise ModuleTooLarge(f"a module of {size} bytes is past the limit of {limits.SOURCE_BYTES}")
