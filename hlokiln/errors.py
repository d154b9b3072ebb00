"""The exceptions that hlokiln raises on purpose."""

from collections.abc import Mapping
from typing import Any


class Error(Exception):
    """The base class of all of hlokiln's own exceptions."""

    problem: Mapping[str, Any] | None = None
    """The service's problem document, if the error came from a service."""


class ModuleError(Error, ValueError):
    """The compiler refuses a module. The message names the cause, and the instruction or the line and column."""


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
    """An artifact is damaged, from a newer release, or built for another machine."""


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
