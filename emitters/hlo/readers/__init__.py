"""Reads a module from HLO text, a binary proto, the proto's JSON mapping, or any form of StableHLO.

`read` tells the forms apart by their content. Each of HLO's readers collects drafts of the computations, in which
instructions refer to each other by name or by id, and `resolver.py` joins the drafts into a `Module`. A reader refuses
what it cannot represent; checking the shapes against the opcodes' rules is left to the verifier. StableHLO is converted
to a proto by jaxlib, which is imported only when the first such module arrives.
"""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from emitters import limits
from emitters.hlo.module import Module
from emitters.hlo.readers.from_json import parse_json, read_json
from emitters.hlo.readers.from_proto import read_proto
from emitters.hlo.readers.from_text import read_text
from hlokiln import forks
from hlokiln.errors import MalformedModule, ModuleTooLarge, UnsupportedModule

# A binary proto is recognised by its field tags, which are control characters; one follows the module's name directly.
# NUL and escape do not count, because they stray into text from terminals and exports.
_CONTROL = rb"\x01-\x08\x0e-\x1a\x1c-\x1f"
_BINARY = re.compile(rb"[^%b]{0,65536}+[%b]" % (_CONTROL, _CONTROL))
# JSON has no comments, but a file with a comment before its opening brace should get the JSON parser's error.
_JSON = re.compile(r"(?:\s++|//[^\n]*+)*+\{")
# HLO text may begin with a computation named `module`, but then an instruction's name follows the brace.
_MLIR_TEXT = re.compile(
    r"(?:\s++|//[^\n]*+)*+"
    r"""(?:(?:builtin\.)?module\s*+(?:@|attributes\b|\{(?!(?:\s++|//[^\n]*+)*+(?:/\*|ROOT\s|%?[\w.-]++\s*+=)))"""
    r"""|"(?:builtin\.module|func\.func)"\s*+\(|(?:func\.func|sdy\.mesh)\s++[@a-z]|[#!][\w.$-]++\s*+=|\{-#)"""
)
_MLIR_BYTECODE = b"ML\xefR"
# A serialised export has no magic number. It begins with a small 32-bit offset, and so does text in UTF-32.
_EXPORT = re.compile(rb"(?!(?:[^\0]\0\0\0){3})[^\0]\0\0\0.{8}", re.DOTALL)


class _StableHloReaders(Protocol):
    def read_mlir_text(self, text: str) -> Module: ...
    def read_mlir_bytecode(self, data: bytes) -> Module: ...
    def read_export(self, data: bytes) -> Module: ...


def read(source: Mapping[str, Any] | str | bytes | bytearray | os.PathLike[str]) -> Module:
    """Return the unverified module in `source`: a parsed JSON document, a string, bytes, or the path of a file."""
    if isinstance(source, Mapping):
        return read_json(source)
    if isinstance(source, os.PathLike):
        _check_size(Path(source).stat().st_size)
        source = Path(source).read_bytes()
    if isinstance(source, bytearray):  # JAX serialises an export to a bytearray.
        source = bytes(source)
    if not isinstance(source, str | bytes):
        raise MalformedModule(f"a module must be a dict, a string, bytes or a path, not {type(source).__name__}")
    _check_size(len(source))
    if isinstance(source, bytes):
        if source.startswith(_MLIR_BYTECODE):
            return _stablehlo().read_mlir_bytecode(source)
        if _EXPORT.match(source):
            return _stablehlo().read_export(source)
        if is_binary(source):
            return read_proto(source)
    text = as_text(source)
    if is_hlo_text(text):
        return read_text(text)
    if is_json(text):
        return read_json(parse_json(text.encode(errors="replace")))
    return _stablehlo().read_mlir_text(text)


def is_hlo_text(text: str) -> bool:
    return not (_MLIR_TEXT.match(text) or _JSON.match(text))


def is_json(text: str) -> bool:
    return bool(_JSON.match(text)) and not _MLIR_TEXT.match(text)


def is_binary(source: bytes) -> bool:
    """Return whether `source` looks like a binary proto, MLIR bytecode or an export, rather than text or JSON."""
    if source.startswith(_MLIR_BYTECODE) or _EXPORT.match(source):
        return True
    return json.detect_encoding(source) == "utf-8" and bool(_BINARY.match(source))


def as_text(source: str | bytes) -> str:
    """Return `source` decoded and with uniform line ends. An error's line and column refer to this text."""
    if isinstance(source, bytes):
        # HLO is ASCII outside its comments and metadata, so replacing an undecodable byte loses nothing.
        source = source.decode(json.detect_encoding(source), errors="replace")
    return source.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _stablehlo() -> _StableHloReaders:
    """Import the readers of StableHLO, which need jaxlib."""
    try:
        with forks.postponed():
            from emitters.hlo.readers import stablehlo
    except ImportError as error:
        raise UnsupportedModule(
            f"this is StableHLO, which needs jaxlib where the module is compiled ({error}). "
            "Run `pip install 'hlokiln[stablehlo]'` there, or send HLO"
        ) from None
    return stablehlo


def _check_size(size: int) -> None:
    if size > limits.SOURCE_BYTES:
        raise ModuleTooLarge(f"the module takes {size} bytes, which exceeds the limit of {limits.SOURCE_BYTES}")
