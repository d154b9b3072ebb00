"""The interface between `hlokiln.jit` and each framework's adapter."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from hlokiln.errors import UnsupportedModule
from hlokiln.runtime.artifact import Artifact

if TYPE_CHECKING:
    from numpy.typing import NDArray

log = logging.getLogger("hlokiln")

LARGEST_EMBEDDED_BYTES = 32
"""A closed-over array larger than this becomes a parameter, so that new weights do not make a new module."""


class Call(NamedTuple):
    """The arguments of one call to a jitted function, flattened by its adapter."""

    signature: Hashable
    """Calls with equal signatures run the same module."""
    leaves: list[Any]
    """The arrays and other values in the arguments, in order."""
    structure: Any
    """The framework's description of how the leaves nest, from which the arguments can be rebuilt."""
    state: Any = None
    """Whatever the adapter needs to write back the state that the call changes, such as a model's buffers."""


Runner: TypeAlias = Callable[[Call], Any]
"""Runs a call, writes back any state that it changed, and returns what the user's function would."""


class Specialization(ABC):
    """An adapter's lowering of a function for one signature: the module, and how to call it once it is compiled."""

    module: bytes
    """A binary HloModuleProto."""

    @abstractmethod
    def parameters(self, call: Call) -> list[NDArray[Any]]:
        """Return the flat arrays that the module takes for this call."""

    @abstractmethod
    def load(self, artifact: Artifact) -> Runner:
        """Load the module's artifact, and return the function that runs it for a call."""

    def explained(self, refusal: UnsupportedModule) -> UnsupportedModule:
        """Return the service's refusal, restated in terms of the user's source code where that is possible."""
        return refusal


class Adapter(ABC):
    """All that is particular to one framework, for one of the user's functions."""

    fallback: Runner | None = None
    """If the user asked for a fallback, this runs the calls that the service cannot compile."""

    @abstractmethod
    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """Flatten a call's arguments and find their signature. This runs on every call, so it must be quick."""

    @abstractmethod
    def lower(self, call: Call) -> Specialization:
        """Trace the function for this call's signature, and lower it to HLO."""

    @abstractmethod
    def is_tracing(self) -> bool:
        """Return whether the framework is tracing a larger program, of which this call is a part."""

    @abstractmethod
    def trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make the call through the framework, so that it becomes a part of the program that is being traced."""


def name_of(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)
