"""How the API and the command line name things."""

import re
from collections.abc import Mapping
from typing import Any, Literal

from hlokiln.errors import InvalidRequest

PARTS = ("manifest", "hlo", "optimized-hlo", "llvm", "asm")
LABEL = r"^[A-Za-z0-9][A-Za-z0-9._+-]{0,127}$"

Scope = Literal["read", "compile", "admin"]
SCOPES: tuple[Scope, ...] = ("read", "compile", "admin")
"""Each includes those before it."""


_NAME_PATTERNS = (
    rb"HloModule\s+%?([\w.-]{1,256})",
    rb'\A\s*\{(?:\s*"module"\s*:\s*\{)?\s*"name"\s*:\s*"([\w.-]{1,256})"',
    rb"(?s)\A\n.([\w.-]{1,127})\x12",  # A proto's first field, and the tag of its second.
)
_HEAD_BYTES = 1024


def guess_name(body: bytes) -> str:
    """A module's name by the look of its first bytes, for reporting one that may not parse. It may be empty."""
    found = (re.search(pattern, body[:_HEAD_BYTES]) for pattern in _NAME_PATTERNS)
    return next((match[1].decode() for match in found if match), "")


def array_type(array: Mapping[str, Any]) -> str:
    """An array of a signature, as HLO writes it."""
    return f"{array['dtype']}[{','.join(map(str, array['shape']))}]"


def checked_label(text: str) -> str:
    if not re.fullmatch(LABEL, text):
        raise InvalidRequest("a pin's label is up to 128 letters, digits and ._+- that begin with a letter or a digit")
    return text


def is_key(text: str) -> bool:
    return re.fullmatch("[0-9a-f]{64}", text) is not None
