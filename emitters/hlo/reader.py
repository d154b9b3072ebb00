"""Reads a module in whichever form it comes. Nothing here verifies it."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from emitters import limits
from emitters.hlo.json_reader import parse_json, read_json
from emitters.hlo.module import Module
from emitters.hlo.proto_reader import read_proto
from emitters.hlo.text_reader import read_text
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
        encoding = json.detect_encoding(source)
        if encoding == "utf-8" and _BINARY.match(source):
            return read_proto(source)
        # Outside comments and metadata, HLO is ASCII.
        source = source.decode(encoding, errors="replace")
    source = source.removeprefix("\ufeff")
    return read_json(parse_json(source.encode(errors="replace"))) if _JSON.match(source) else read_text(source)


def _check_size(size: int) -> None:
    if size > limits.SOURCE_BYTES:
        raise ModuleTooLarge(f"a module of {size} bytes is past the limit of {limits.SOURCE_BYTES}")
