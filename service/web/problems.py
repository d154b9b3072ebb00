"""Turns exceptions into RFC 9457 problem documents."""

import logging
from http import HTTPStatus

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from hlokiln import errors
from service.web.schemas import Problem

MEDIA_TYPE = "application/problem+json"
SHUTTING_DOWN = "the service is shutting down; send the request again"

_log = logging.getLogger(__name__)

_STATUSES: dict[type[errors.Error], int] = {
    errors.MalformedModule: 400,
    errors.ModuleTooLarge: 413,
    errors.InvalidModule: 422,
    errors.UnsupportedModule: 422,
    errors.InvalidRequest: 422,
    errors.CompileFailed: 422,
    errors.QueueFull: 429,
    errors.ServiceUnavailable: 503,
}
# These two are spelt out, because Python's names for them differ between its versions.
_TITLES = {413: "Content Too Large", 422: "Unprocessable Content"}
_DETAIL_LENGTH = 4096
_RETRY_SECONDS = 1


def describe(error: Exception) -> Problem:
    """Return the problem document for an exception. An unexpected exception is a bug: it is logged, and gets a 500."""
    if isinstance(error, HTTPException):
        return _problem("about:blank", error.status_code, error.detail)
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        error = errors.InvalidRequest(f"{'.'.join(map(str, first['loc'])) or 'the body'}: {first['msg']}")
    if isinstance(error, MemoryError):
        error = errors.ServiceUnavailable("this node is out of memory; send the request again")
    for kind in type(error).__mro__:
        if kind in _STATUSES:
            return _problem(errors.PROBLEM_TYPES[kind], _STATUSES[kind], str(error))
    _log.error("a request failed because of a bug", exc_info=error)
    return _problem("about:blank", 500, f"this is a bug in hlokiln: {type(error).__name__}: {error}")


def respond(error: Exception) -> Response:
    problem = describe(error)
    return Response(problem.model_dump_json(), problem.status, headers(error), MEDIA_TYPE)


def headers(error: Exception) -> dict[str, str]:
    """Return the HTTP headers that belong with an exception's problem document."""
    if isinstance(error, errors.ServiceUnavailable | MemoryError):
        return {"Retry-After": str(_RETRY_SECONDS)}
    return dict(error.headers or {}) if isinstance(error, HTTPException) else {}


def _problem(kind: str, status: int, detail: str) -> Problem:
    # A detail may quote the request, so it can be very long and can contain invalid Unicode.
    detail = detail[:_DETAIL_LENGTH].encode(errors="replace").decode()
    return Problem(type=kind, title=_TITLES.get(status, HTTPStatus(status).phrase), status=status, detail=detail)
