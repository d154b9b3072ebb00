"""The one place where this package reaches up to the compiler, which itself imports this package.

The compiler is imported by name and only on first use, so a process whose modules are all cached never pays for it.
"""

import contextlib
import functools
import gc
import importlib.util
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from hlokiln import forks
from hlokiln.embedded.disk_cache import DiskCache
from hlokiln.runtime.artifact import Artifact, OwnArtifact
from hlokiln.runtime.cores import available_cores

_cores = functools.cache(available_cores)


class IdentifiedModule(NamedTuple):
    """A module that has been read and verified, so that its key is known, but that has not been compiled."""

    key: str
    canonical: bytes
    target: str
    options: Any

    def build(self, disk: DiskCache | None = None) -> Artifact:
        """Compile the module. With a `disk` cache, its kernels are looked for there, and new ones are added to it."""
        lookup = disk.get_units if disk else None
        with collector_paused():
            built = part("pipeline").build(self.canonical, self.target, self.options, lookup, _cores())
        if disk:
            disk.put_units(built.units)
        return OwnArtifact(built.artifact)


def identify(module: object, target: str, options: Mapping[str, object]) -> IdentifiedModule:
    """Verify a module, which is given as its bytes or as the compiler's own `Module`."""
    parsed = part("options").Options.parse(options)
    with collector_paused():
        identity = part("pipeline").identify(module, target, parsed)
    return IdentifiedModule(identity.key, identity.canonical, target, parsed)


def describe(options: Mapping[str, object]) -> str:
    """Return text that differs whenever the compiler or the options do. An unknown option raises `InvalidRequest`."""
    return f"{part('fingerprint').compiler_fingerprint()} {part('options').Options.parse(options)}"


_pause = threading.Lock()
"""Held by the compile that has turned Python's garbage collector off."""


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Keep Python's garbage collector from running within this block, unless it is off already.

    A compile makes many objects that live until it ends. They would set off full collections, each of which visits the
    whole heap of the user's program and frees next to nothing.
    """
    if not gc.isenabled() or not _pause.acquire(blocking=False):
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        _resume_collector()


def _resume_collector() -> None:
    if _pause.locked():
        gc.enable()
        _pause.release()


os.register_at_fork(after_in_child=_resume_collector)  # A child does not have the thread that was compiling.


@functools.cache
def part(name: str) -> Any:
    """Return one of the compiler's Python modules, by its name within `emitters`."""
    with forks.postponed(), _ours_as_emitters():
        return importlib.import_module(f"emitters.{name}")


_displaced: dict[str, ModuleType] = {}
"""The compiler's modules, in a program that has a module called `emitters` of its own."""


@contextlib.contextmanager
def _ours_as_emitters() -> Iterator[None]:
    """Let the name `emitters` mean the compiler within this block, even if the user has a module of that name."""
    ours = PathFinder.find_spec("emitters", [str(Path(__file__).parents[2])])
    found = importlib.util.find_spec("emitters")
    if ours is None or (found and found.origin == ours.origin):
        yield
        return

    def take_out() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "emitters"}

    users = take_out()
    try:
        sys.modules.update(_displaced or {"emitters": importlib.util.module_from_spec(ours)})
        yield
    finally:
        _displaced.update(take_out())
        sys.modules.update(users)
