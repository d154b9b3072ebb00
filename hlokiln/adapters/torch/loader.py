"""Finds or builds all that a region needs for one signature: its module's artifact, and those that prepare weights.

What a call must know besides the artifacts is a *recipe*. It is kept in the disk cache, so a later run loads a shape
without lowering it. Its name covers the source of the compiler, so no release ever reads another's.
"""

import functools
import hashlib
import json
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from hlokiln.adapters.torch.tensors import pytorch_team
from hlokiln.embedded import compiler, tally
from hlokiln.embedded.supplier import FrameworkModule, Supplier
from hlokiln.runtime.bare import BareExecutable


class Request(NamedTuple):
    """A region with the arguments of one call."""

    name: str
    graph: Any
    convention: Any
    arguments: Sequence[Any]
    steady: Sequence[int]
    """The tensors, counted among themselves, that are expected to be the same in most calls."""
    identity: str
    """Text that decides all of the above but the name."""


class Preparation(NamedTuple):
    """A module that computes one of the main module's last parameters from steady ones."""

    identity: str
    executable: BareExecutable
    sources: tuple[int, ...]


class Program(NamedTuple):
    main: BareExecutable
    preparations: list[Preparation]
    numbers: dict[int, Any]
    """The region's results that are not tensors, by position."""
    checks: list[tuple[str, str]]


class Loader:
    """Loads the programs of one graph's regions. Equal regions, such as each layer's attention, share one."""

    def __init__(self, supplier: Supplier) -> None:
        self._supplier = supplier
        self._loaded: weakref.WeakValueDictionary[str, BareExecutable] = weakref.WeakValueDictionary()

    def is_cached(self, request: Request) -> bool:
        """Return whether this machine has compiled the request before."""
        return self._supplier.disk.get_attachment(self._recipe_name(request)) is not None

    def load(self, request: Request) -> Program:
        """Return the request's program, or raise `ModuleError` if hlokiln cannot compile it."""
        disk, lowered = self._supplier.disk, functools.cache(lambda: self._lower(request))
        if (stored := disk.get_attachment(self._recipe_name(request))) is None:
            stored = json.dumps(lowered()[0]).encode()
        recipe = json.loads(stored)

        def module(identity: str) -> BareExecutable:
            return self._module(identity, lambda: lowered()[1][identity], is_trivial=identity != request.identity)

        main = module(request.identity)
        preparations = [Preparation(name, module(name), tuple(sources)) for name, sources in recipe["preparations"]]
        if lowered.cache_info().currsize:
            disk.put_attachment(self._recipe_name(request), stored)
        return Program(main, preparations, dict(recipe["numbers"]), recipe["checks"])

    def _recipe_name(self, request: Request) -> str:
        return f"torch-recipe-1 {self._supplier.compiler} {request.identity}"

    def _lower(self, request: Request) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the request's recipe, and each of its modules by its identity."""
        machine = compiler.part("machine").MACHINES[self._supplier.target]
        with compiler.collector_paused():
            lowered = compiler.part("aten.modules").lower(
                request.graph, request.arguments, request.convention, request.name
            )
            main, preparations = compiler.part("weights").split(lowered.module, request.steady, machine)
            encode = compiler.part("hlo.canonical").encode
            names = [hashlib.sha256(encode(each.module)).hexdigest() for each in preparations]
        recipe = {
            "preparations": [(name, each.sources) for name, each in zip(names, preparations)],
            "numbers": list(lowered.numbers.items()),
            "checks": lowered.checks,
        }
        return recipe, {request.identity: main} | {name: each.module for name, each in zip(names, preparations)}

    def _module(self, identity: str, to_module: Callable[[], Any], *, is_trivial: bool) -> BareExecutable:
        if (loaded := self._loaded.get(identity)) is None:
            start = time.perf_counter()

            def to_hlo() -> bytes:
                return bytes(compiler.part("hlo.proto_writer").to_proto(to_module()))

            artifact, was_compiled = self._supplier.supply(
                FrameworkModule(identity.encode(), to_hlo, is_trivial, to_module)
            )
            loaded = self._loaded[identity] = BareExecutable(artifact, pytorch_team())
            tally.count_module(was_compiled, time.perf_counter() - start)
        return loaded
