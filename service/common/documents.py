"""Reading the JSON documents that nodes store for each other, which a newer release may have written.

A node skips a document that it cannot use. It may delete the document only if `is_newer` says no, because then the
document is damaged.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypeVar

import orjson
from pydantic import BaseModel, ValidationError

from emitters.options import Options
from hlokiln.format.targets import TARGETS

Document = TypeVar("Document", bound=BaseModel)

_TARGETS = ("host", *TARGETS)
_OPTIONS = {field.name for field in fields(Options)}


def read(model: type[Document], data: bytes | str | None) -> Document | None:
    """Return the parsed document, or None if it is absent, damaged or from a newer release."""
    try:
        document = model.model_validate_json(data or "")
    except ValidationError:
        return None
    return None if has_unknown_settings(vars(document)) else document


def is_newer(model: type[BaseModel], data: bytes | str) -> bool:
    """Return whether the document has a higher version than `model`, or a target or option that is unknown here."""
    try:
        found = orjson.loads(data)
        return found.get("version", 1) > model.model_fields["version"].default or has_unknown_settings(found)
    except (orjson.JSONDecodeError, AttributeError, TypeError):
        return False


def has_unknown_settings(document: Mapping[str, Any]) -> bool:
    """Return whether the document describes a compile whose target or options this release does not know."""
    if not document.keys() >= {"target", "options"}:
        return False
    return document["target"] not in _TARGETS or not _OPTIONS.issuperset(document["options"])
