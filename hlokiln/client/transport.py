"""Requests to a service: connections, time-outs, retries, the token, and errors as exceptions."""

import os
from collections.abc import Mapping

import orjson
import urllib3

from hlokiln.errors import PROBLEM_TYPES, Error, ServiceError, ServiceUnavailable

DEFAULT_PORT = 8000
DEFAULT_URL = f"http://127.0.0.1:{DEFAULT_PORT}"
DEFAULT_TIMEOUT = 600.0
DEFAULT_RETRIES = 3
KEPT_CONNECTIONS = 64

_ERRORS = {problem_type: error for error, problem_type in PROBLEM_TYPES.items()}
_CONNECT_SECONDS = 5.0


class Transport:
    def __init__(
        self,
        url: str | None,
        token: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        retries: int = DEFAULT_RETRIES,
    ) -> None:
        self._url = urllib3.util.parse_url(url or os.environ.get("HLOKILN_URL") or DEFAULT_URL)
        if self._url.scheme not in ("http", "https") or not self._url.host:
            raise ValueError(f"the service's URL must begin with http:// or https:// and a host, as in {DEFAULT_URL}")
        token = (token or os.environ.get("HLOKILN_TOKEN", "")).strip()
        if not (token.isascii() and token.isprintable()):  # The library's own complaint would quote it.
            raise ValueError("the token has characters that no token has")
        self._credentials = {"Authorization": f"Bearer {token}"} if token else {}
        self._timeout = urllib3.Timeout(connect=min(timeout, _CONNECT_SECONDS), read=timeout)
        self._retry = urllib3.Retry(
            total=retries,
            read=1,  # Enough for a kept connection that the service has just closed; a time-out is slow to repeat.
            allowed_methods=None,  # Compiling is idempotent.
            status_forcelist=(429, 502, 503),
            backoff_factor=0.1,
            backoff_jitter=0.1,
            raise_on_status=False,
        )
        self._open()

    def request(
        self, method: str, route: str, headers: Mapping[str, str] | None = None, body: bytes | None = None
    ) -> urllib3.BaseHTTPResponse:
        if self._process != os.getpid():
            self._open()  # A forked child that used its parent's sockets could read the parent's replies.
        path = (self._url.path or "").rstrip("/") + route
        try:
            reply = self._connections.urlopen(
                method, path, body, {**(headers or {}), **self._credentials}, redirect=False
            )
        except urllib3.exceptions.MaxRetryError as error:
            cause = getattr(error.reason, "__cause__", None) or error.reason  # The system's own words, if it had any.
            raise ServiceUnavailable(f"no answer from the service at {self._url.netloc}: {cause}") from error
        if reply.status not in (200, 202):
            raise _error(reply)
        return reply

    def close(self) -> None:
        """A later request connects again."""
        connections = self._connections
        self._open()
        connections.close()

    def _open(self) -> None:
        self._process = os.getpid()
        self._connections = urllib3.connection_from_url(
            self._url.url, maxsize=KEPT_CONNECTIONS, timeout=self._timeout, retries=self._retry
        )


def _error(reply: urllib3.BaseHTTPResponse) -> Error:
    if not reply.headers.get("Content-Type", "").startswith("application/problem+json"):
        # A proxy's own page, or a server that is not ours.
        kind = ServiceUnavailable if reply.status in (429, 502, 503, 504) else ServiceError
        return kind(f"the server answered {reply.status} {reply.reason}")
    problem = orjson.loads(reply.data)
    error = _ERRORS.get(problem.get("type"), ServiceError)(problem.get("detail", reply.reason))
    error.problem = problem
    return error
