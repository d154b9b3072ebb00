"""The one place where this package reaches up to the compiler, which itself imports this package.

The compiler is imported by name and only on first use, so a process whose modules are all cached never pays for it.
"""

import functools
import importlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from hlokiln import forks
from hlokiln.runtime.artifact import Artifact


class IdentifiedModule(NamedTuple):
    """A module that has been read and verified, so that its key is known, but that has not been compiled."""

    key: str
    canonical: bytes
    target: str
    options: Any

    def build(self) -> Artifact:
        return Artifact(_import("pipeline").build(self.canonical, self.target, self.options).artifact)


def identify(module: bytes, target: str, options: Mapping[str, object]) -> IdentifiedModule:
    parsed = _import("options").Options.parse(options)
    identity = _import("pipeline").identify(module, target, parsed)
    return IdentifiedModule(identity.key, identity.canonical, target, parsed)


def describe(options: Mapping[str, object]) -> str:
    """Return text that differs whenever the compiler or the options do. An unknown option raises `InvalidRequest`."""
    return f"{_import('fingerprint').compiler_fingerprint()} {_import('options').Options.parse(options)}"


@functools.cache
def _import(name: str) -> Any:
    with forks.postponed():
        return importlib.import_module(f"emitters.{name}")
