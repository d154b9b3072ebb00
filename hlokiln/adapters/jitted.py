"""What `hlokiln.jit` returns, for any framework. Each new signature is lowered, compiled by the service, and loaded."""

import functools
import math
import secrets
import threading
import time
import types
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any

from hlokiln.adapters.base import Adapter, Call, Runner, Specialization, log, name_of
from hlokiln.adapters.repeatable import repeatable
from hlokiln.client import Client
from hlokiln.errors import ServiceUnavailable, UnsupportedModule
from hlokiln.forks import PerProcess
from hlokiln.runtime.artifact import Artifact

if TYPE_CHECKING:
    from numpy.typing import NDArray

_SECONDS_BEFORE_ASKING_AGAIN = 60.0
_MOST_SIGNATURES = 1024


def is_full(signatures: int) -> bool:
    """Return whether a function with this many signatures must drop one to take another."""
    return signatures >= _MOST_SIGNATURES


def time_to_ask_again() -> float:
    """Return the time, by `time.monotonic`, until which a service that is unavailable now is left alone."""
    return time.monotonic() + _SECONDS_BEFORE_ASKING_AGAIN


def request(client: Client, module: bytes, target: str, options: Mapping[str, object] | None, name: str) -> Artifact:
    """Have the service compile the module of the function `name`, and log whether that was a hit."""
    artifact = client.compile(module, target, options)
    log.info("%s for %s: cache %s, key %s", name, artifact.target, artifact.cache, artifact.key)
    return artifact


class Jitted:
    """A function that is compiled the first time it is called with each signature. Threads may share it."""

    def __init__(
        self, function: Callable[..., Any], adapter: Adapter, client: Client, options: Mapping[str, object] | None
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._name = name_of(function)
        self._adapter, self._client, self._options = adapter, client, options
        self._runners: dict[Hashable, tuple[Runner, float]] = {}
        """For each signature, its runner and when that expires. Only a fallback during an outage ever expires."""
        self._compiling = PerProcess(threading.RLock)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._adapter.is_tracing():
            return self._adapter.trace(args, kwargs)
        return self._run(self._adapter.bind(args, kwargs))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def lower(self, /, *args: Any, **kwargs: Any) -> "LoweredFunction":
        """Lower the function to HLO, with no service. Only the shapes and types of array arguments matter."""
        return LoweredFunction(self, self._adapter.bind(args, kwargs))

    def _run(self, call: Call) -> Any:
        runner = self._cached_runner(call)
        if runner is None:
            with self._compiling.get():
                runner = self._cached_runner(call) or self._new_runner(call)
        return runner(call)

    def _compiled_runner(self, call: Call) -> Runner:
        return LoweredFunction(self, call).compile()._runner()

    def _cached_runner(self, call: Call) -> Runner | None:
        runner, expiry = self._runners.get(call.signature, (None, 0.0))
        return runner if time.monotonic() < expiry else None

    def _new_runner(self, call: Call) -> Runner:
        """Compile the function for this call's signature, or else fall back, and cache the runner."""
        runner: Runner
        expiry = math.inf
        try:
            runner = self._compiled_runner(call)
        except (UnsupportedModule, ServiceUnavailable) as error:
            if self._adapter.fallback is None:
                raise
            log.warning("%s falls back to jax.jit: %s", self._name, error)
            runner = self._adapter.fallback
            if isinstance(error, ServiceUnavailable):
                expiry = time_to_ask_again()
        if is_full(len(self._runners)):
            # Evicting the least recently used would make every call miss in a cycle that is one signature too long. A
            # random choice degrades gradually, and leaves a hit with no lock to take and nothing to record. It comes
            # from `secrets` so as not to disturb a program that has seeded `random`.
            del self._runners[secrets.choice(list(self._runners))]
        self._runners[call.signature] = runner, expiry
        return runner


class LoweredFunction:
    """A function that has been lowered to HLO for one signature."""

    def __init__(self, function: Jitted, call: Call) -> None:
        self._function, self._signature = function, call.signature
        self._specialization = function._adapter.lower(call)
        self.module = repeatable(self._specialization.module, function._name)
        """The binary HloModuleProto. Its bytes are the same in every process."""

    def compile(self, target: str = "host") -> "CompiledFunction":
        """Compile through the service, for any target, whether or not this machine can run it."""
        function = self._function
        try:
            artifact = request(function._client, self.module, target, function._options, function._name)
        except UnsupportedModule as refusal:
            raise self._specialization.explained(refusal) from None
        return CompiledFunction(artifact, function._adapter, self._signature, self._specialization)


class CompiledFunction:
    """A function's artifact for one signature. Call it as you would the function."""

    def __init__(self, artifact: Artifact, adapter: Adapter, signature: Hashable, program: Specialization) -> None:
        self.artifact = artifact
        self._adapter, self._signature, self._specialization = adapter, signature, program
        self._loaded: Runner | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._runner()(self._bind(args, kwargs))

    def parameters(self, /, *args: Any, **kwargs: Any) -> "list[NDArray[Any]]":
        """Return the flat arrays that the artifact itself takes for this call, weights included."""
        return self._specialization.parameters(self._bind(args, kwargs))

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        call = self._adapter.bind(args, kwargs)
        if call.signature != self._signature:
            raise TypeError("the arguments differ in shape, type, structure or static value from those given to lower")
        return call

    def _runner(self) -> Runner:
        """Load the artifact on first use, since it may be for a target that this machine cannot run."""
        if self._loaded is None:
            self._loaded = self._specialization.load(self.artifact)
        return self._loaded
