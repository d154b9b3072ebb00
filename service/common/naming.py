"""The names that the API and the command line share: keys, pin labels, artifact parts and token scopes."""

import re
from collections.abc import Mapping
from typing import Any, Literal

from hlokiln.errors import InvalidRequest

PARTS = ("manifest", "hlo", "optimized-hlo", "llvm", "asm")
"""The parts of an artifact that can be fetched on their own."""
LABEL = r"^[A-Za-z0-9][A-Za-z0-9._+-]{0,127}$"
"""The pattern of a pin's label."""

Scope = Literal["read", "compile", "admin"]
SCOPES: tuple[Scope, ...] = ("read", "compile", "admin")
"""Each scope allows everything that the scopes before it allow."""


_NAME_PATTERNS = (
    rb"HloModule\s+%?([\w.-]{1,256})",
    rb"(?m)^module\s+@([\w.$-]{1,256})",
    rb'\A\s*\{(?:\s*"module"\s*:\s*\{)?\s*"name"\s*:\s*"([\w.-]{1,256})"',
    rb"(?s)\A\n.([\w.-]{1,127})\x12",  # A binary proto: its first field is the name, and 0x12 is the next tag.
)
_HEAD_BYTES = 1024


def guess_name(body: bytes) -> str:
    """Return the module's name if its first bytes show one, or else "". It labels a module that fails to parse."""
    found = (re.search(pattern, body[:_HEAD_BYTES]) for pattern in _NAME_PATTERNS)
    return next((match[1].decode() for match in found if match), "")


def array_type(array: Mapping[str, Any]) -> str:
    """Return the type of one of a signature's arrays as HLO writes it, such as `f32[8,64]`."""
    return f"{array['dtype']}[{','.join(map(str, array['shape']))}]"


def checked_label(text: str) -> str:
    if not re.fullmatch(LABEL, text):
        raise InvalidRequest("a pin's label has up to 128 letters, digits and ._+- and begins with a letter or a digit")
    return text


def is_key(text: str) -> bool:
    return re.fullmatch("[0-9a-f]{64}", text) is not None
