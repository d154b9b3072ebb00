"""The exceptions that hlokiln raises on purpose."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class TextPlace(NamedTuple):
    """The part of a module's text that is at fault. Lines and columns count from 1."""

    line: int
    column: int
    length: int | None = None
    """The number of characters, which is 0 where something is missing. None stands for one token."""

    def __str__(self) -> str:
        return f"line {self.line}, column {self.column}"


class GraphPlace(NamedTuple):
    """The instruction at fault. With no instruction it is the computation, and with neither the module's header."""

    computation: str = ""
    instruction: str = ""
    word: str = ""
    """The name at fault within it, such as an operand that does not exist."""
    is_shape: bool = False
    """Whether the fault is the shape that is written for the instruction's result."""


class Error(Exception):
    """The base class of all of hlokiln's own exceptions."""

    problem: Mapping[str, Any] | None = None
    """The service's problem document, if the error came from a service."""


class ModuleError(Error, ValueError):
    """The compiler refuses a module. The message names the cause, and the instruction or the line and column."""

    place: TextPlace | GraphPlace | None = None
    """The place that the message names, for hlokiln's own tools. An error that came from a service has none."""


class MalformedModule(ModuleError):
    """The input cannot be read as HLO or StableHLO."""


class InvalidModule(ModuleError):
    """The module breaks one of HLO's rules."""


class UnsupportedModule(ModuleError):
    """The module is valid HLO that hlokiln does not compile."""


class ModuleTooLarge(ModuleError):
    """The module exceeds one of the documented limits."""


class InvalidRequest(Error, ValueError):
    """A target or an option is unknown."""


class ArtifactError(Error):
    """An artifact is damaged, not signed by a trusted key, from a newer release, or built for another machine."""


class NewerArtifact(ArtifactError):
    """An artifact has a format version or a target that only a later release knows. It is not damaged, so keep it."""


class DeviceError(Error):
    """The GPU's driver reports a failure, such as being out of memory."""


class CallFailed(Error):
    """A library function that the module calls has reported an error."""


class CompileFailed(Error):
    """A compile exceeded the service's limit on time or memory, or its worker died on every attempt."""


class ServiceError(Error):
    """The service answered with an error that no other class describes."""


class ServiceUnavailable(ServiceError):
    """The service cannot be reached, or cannot take the request now. A later attempt may succeed."""


class QueueFull(ServiceUnavailable):
    """The service has as many jobs waiting as it allows."""


# The `type` of the problem document for each exception. By it, the client raises the exception that the service met.
PROBLEM_TYPES: dict[type[Error], str] = {
    MalformedModule: "urn:hlokiln:malformed-module",
    InvalidModule: "urn:hlokiln:invalid-module",
    UnsupportedModule: "urn:hlokiln:unsupported-module",
    ModuleTooLarge: "urn:hlokiln:module-too-large",
    InvalidRequest: "urn:hlokiln:invalid-request",
    CompileFailed: "urn:hlokiln:compile-failed",
    QueueFull: "urn:hlokiln:queue-full",
    ServiceUnavailable: "urn:hlokiln:unavailable",
}
