"""What `hlokiln.jit` asks of each framework's adapter."""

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
"""A larger closed-over array becomes a parameter, so that new weights are not a new module."""


class Call(NamedTuple):
    """One call's arguments, taken apart."""

    signature: Hashable
    """Calls with equal signatures run the same module."""
    leaves: list[Any]
    structure: Any
    """What puts the leaves together again."""
    state: Any = None
    """The adapter's way to what the call may change besides its results, such as a model's buffers."""


Runner: TypeAlias = Callable[[Call], Any]
"""Runs a call, writes back any state that it changed, and returns what the user's function would."""


class Specialization(ABC):
    """A function, lowered for one signature."""

    module: bytes
    """A binary HloModuleProto."""

    @abstractmethod
    def parameters(self, call: Call) -> list[NDArray[Any]]:
        """The arrays that the module takes."""

    @abstractmethod
    def load(self, artifact: Artifact) -> Runner:
        """What runs the module, writes back the state that it changed, and returns what the function would."""

    def explained(self, refusal: UnsupportedModule) -> UnsupportedModule:
        """The service's refusal, in terms of the user's source where that is known."""
        return refusal


class Adapter(ABC):
    fallback: Runner | None = None
    """Runs a call that the service cannot compile."""

    @abstractmethod
    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call: ...

    @abstractmethod
    def lower(self, call: Call) -> Specialization: ...

    @abstractmethod
    def is_tracing(self) -> bool:
        """Whether the framework is recording a larger program, of which this call is a part."""

    @abstractmethod
    def trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Become a part of that program."""


def name_of(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)
