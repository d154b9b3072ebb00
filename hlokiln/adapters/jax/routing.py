"""Sends each module that holds an `hlokiln.jit` function to that function's own service, with its own settings.

The function is traced under a marked name. JAX keeps that name through every transformation: as the module's name, or
inside an outer `jax.jit` as the name of a private function. Modules without a mark are left to others.
"""

import collections
import contextlib
import itertools
import os
import re
import time
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jax._src import xla_bridge
from jax._src.interpreters import mlir

from hlokiln.adapters import jax_hlo, jitted
from hlokiln.adapters.base import log
from hlokiln.adapters.jax import constants, modules, naming, portable, seam, takeover
from hlokiln.adapters.jax.wrapper import OperandMaker
from hlokiln.adapters.repeatable import repeatable
from hlokiln.client import Client
from hlokiln.errors import ArtifactError, Error, ServiceUnavailable, UnsupportedModule
from hlokiln.runtime.artifact import Artifact

_MARK = re.compile(r"hlokiln_jit_(\d+)_")
_serial_numbers = itertools.count()
_routes: "weakref.WeakValueDictionary[int, Route]" = weakref.WeakValueDictionary()
_recent_routes: "collections.deque[Route]" = collections.deque(maxlen=16)
"""What `jax.jit(...).lower` returns holds no jaxpr, so these outlive their functions for the `compile` that follows."""
_xla_can_compile = True


class CompileAfterFork(Error):
    """XLA would wait for ever for its compiler's threads, which a forked child does not have."""


def _note_fork() -> None:
    global _xla_can_compile
    _xla_can_compile = not xla_bridge.backends_are_initialized()


os.register_at_fork(after_in_child=_note_fork)


class _MarkedName(str):
    """A name that keeps its route alive. A jaxpr holds the name, and may be compiled after the function has gone."""

    route: "Route"

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)  # A route holds connections, which cannot be copied or pickled.


class _Lowering(NamedTuple):
    """A module for the service, and the way to find its parameters from the arguments of JAX's module."""

    module: bytes
    operands_for: OperandMaker


class Outage(NamedTuple):
    """A module that XLA had to compile because the service was unavailable, and when to ask for it again."""

    module: bytes
    expiry: float


class Route:
    """One function's service and settings.

    It must not refer to the function. JAX keeps a function's jaxprs until the function goes, and they refer to this.
    """

    def __init__(self, name: str, client: Client, options: Mapping[str, object] | None, falls_back: bool) -> None:
        self._name, self._client, self._options, self._falls_back = name, client, options, falls_back
        self._number = next(_serial_numbers)
        _routes[self._number] = self
        self.outage: Outage | None = None
        self._answered: dict[bytes, Artifact] = {}
        """The artifact that ended an outage, until the function is compiled again."""

    def marked_name(self) -> str:
        name = _MarkedName(f"hlokiln_jit_{self._number}_{self._name}")
        name.route = self
        _recent_routes.append(self)
        return name

    def compile(self, call: seam.CompileCall) -> Any:
        """Return an executable that runs the service's code, or else, if that is allowed, XLA's own code."""
        if not _xla_can_compile:
            raise CompileAfterFork(f"JAX cannot compile {self._name} in a child that was forked after JAX had started")
        if call.devices > 1:
            log.warning("%s runs on several devices, so XLA compiles it", self._name)
            return call.compile_with_xla()
        source = seam.source_jaxpr(call)
        try:
            try:
                return self._compile_either_lowering(call, source)
            except UnsupportedModule as refusal:
                raise _explained(refusal, call, source) from None
        except (UnsupportedModule, ServiceUnavailable) as error:
            if not self._falls_back:
                raise
            log.warning("%s falls back to jax.jit: %s", self._name, error)
        return call.compile_with_xla()

    def ends_outage(self) -> bool:
        """Ask the service again, if it is time to, and return whether it has answered."""
        outage = self.outage
        if outage is None or time.monotonic() < outage.expiry:
            return False
        self.outage = None
        with contextlib.suppress(Error):  # Any other error than an outage will be met again, and raised, by the call.
            self._answered = {outage.module: self._request(outage.module)}
        return self.outage is None

    def _compile_either_lowering(self, call: seam.CompileCall, source: seam.SourceJaxpr | None) -> Any:
        """Prefer the portable lowering, which `lower(...).compile()` warms, unless JAX's own calls a library."""
        calls_library = any(each.name == "stablehlo.custom_call" for each in constants.operations_in(call.module))
        if not calls_library:
            return self._executable(call, _portable(call, source) or _for_cpu(call))
        try:
            return self._executable(call, _for_cpu(call))
        except UnsupportedModule:
            # A service of an earlier release makes no library calls, but compiles the portable linear algebra.
            if lowering := _portable(call, source):
                return self._executable(call, lowering)
            raise

    def _executable(self, call: seam.CompileCall, lowering: _Lowering) -> Any:
        module = repeatable(lowering.module, self._name)
        artifact = self._answered.pop(module, None) or self._request(module)
        try:
            return takeover.executable_for(call, artifact, lowering.operands_for)
        except ArtifactError as error:  # The module calls a library that this process does not have.
            raise UnsupportedModule(str(error)) from error

    def _request(self, module: bytes) -> Artifact:
        try:
            return jitted.request(self._client, module, "host", self._options, self._name)
        except ServiceUnavailable:
            if self._falls_back:
                self.outage = Outage(module, jitted.time_to_ask_again())
            raise


def install() -> None:
    """Have JAX offer its modules to the routes, or raise `SeamMoved`."""
    seam.install(_compile_if_marked, seam.Claimant.JIT)


def _compile_if_marked(call: seam.CompileCall) -> Any:
    """Compile a module by the route of its outermost marked function, or return None if it has none."""
    for operation in itertools.chain([call.module.operation], call.module.body.operations):
        if route := _route_of(operation):
            return route.compile(call)
    return None


def _route_of(operation: Any) -> Route | None:
    mark = "sym_name" in operation.attributes and _MARK.search(operation.attributes["sym_name"].value)
    return _routes.get(int(mark[1])) if mark else None


def _for_cpu(call: seam.CompileCall) -> _Lowering:
    """Return JAX's own lowering, whose closed-over arrays move to the wrapper."""
    module, hoisted = constants.hoisted(call.module, lambda name: bool(_MARK.search(name)))
    hlo = jax_hlo.to_hlo(modules.to_bytecode(module))
    return _Lowering(hlo, lambda arguments: [*arguments, *(constant.clone().result for constant in hoisted)])


def _portable(call: seam.CompileCall, source: seam.SourceJaxpr | None) -> _Lowering | None:
    """Return the module that `lower` would give, or None if it cannot stand in for JAX's."""
    if source is None or source.closed.effects or call.callbacks or not _route_of(call.module.operation):
        return None
    if modules.has_packed_arrays(modules.main_of(call.module)):
        return None
    try:
        module, closed_over = portable.lower_by_reference(source.closed, source.donated)
    except UnsupportedModule:
        return None
    is_kept = [number in source.kept for number in range(len(source.closed.in_avals))]

    def operands_for(arguments: list[Any]) -> list[Any]:
        remaining = iter(arguments)
        passed = {id(array): next(remaining) for array in source.constants}
        leading = [passed[id(array)] if id(array) in passed else _constant_for(array) for array in closed_over]
        # The module never reads an input that JAX has dropped, so any address serves for it.
        return leading + [next(remaining) if kept else mlir.ir_constant(np.uint8(0)) for kept in is_kept]

    return _Lowering(module, operands_for)


def _constant_for(closed_over: Any) -> Any:
    array = portable.snapshot(closed_over)
    # As bytes, 2-bit and 4-bit elements keep a byte each, where XLA would pack them.
    return mlir.ir_constant(array.view(np.uint8) if array.itemsize == 1 else array)


def _explained(refusal: UnsupportedModule, call: seam.CompileCall, source: seam.SourceJaxpr | None) -> Exception:
    """Return the refusal with the line of the operation that caused it, or else with the line of the call."""
    explained = portable.explained(source.closed, refusal, allows_callbacks=True) if source else refusal
    if explained is refusal:
        explained = UnsupportedModule(f"hlokiln cannot compile {naming.calling_place(call.function)}: {refusal}")
        explained.problem = refusal.problem
    return explained
