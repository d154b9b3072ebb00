"""Sends requests to a service: connections, time-outs, retries, the token, and error replies as exceptions."""

import encodings.idna  # noqa: F401  (The first connection would import it, where a fork could interrupt that.)
import functools
import os
from collections.abc import Mapping
from typing import Any

import orjson
import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from hlokiln.client.defaults import DEFAULT_RETRIES, DEFAULT_TIMEOUT, KEPT_CONNECTIONS
from hlokiln.errors import PROBLEM_TYPES, Error, ServiceError, ServiceUnavailable
from hlokiln.forks import PerProcess

DEFAULT_PORT = 8000
DEFAULT_URL = f"http://127.0.0.1:{DEFAULT_PORT}"

_ERRORS = {problem_type: error for error, problem_type in PROBLEM_TYPES.items()}
_CONNECT_SECONDS = 5.0
_BYTES_PER_SEND = 256 << 10


class Transport:
    """A pool of connections to one service. `Client` describes the arguments."""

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
        # The HTTP library would refuse such a token too, but its message would quote the secret.
        if not (token.isascii() and token.isprintable()):
            raise ValueError("the token has characters that are not printable ASCII; check how it was copied")
        self._credentials = {"Authorization": f"Bearer {token}"} if token else {}
        retry = urllib3.Retry(
            total=retries,
            # One retry covers a kept connection that the service has just closed. More would multiply a time-out.
            read=1,
            allowed_methods=None,  # Compiling is idempotent, so a POST may be repeated too.
            status_forcelist=(429, 502, 503),
            backoff_factor=0.1,
            backoff_jitter=0.1,
            raise_on_status=False,
        )
        self._new_pool = functools.partial(_new_pool, self._url, urllib3.Timeout(connect=timeout, read=timeout), retry)
        self._pool = PerProcess(self._new_pool)  # A child that used its parent's sockets could read its replies.

    def request(
        self, method: str, route: str, headers: Mapping[str, str] | None = None, body: bytes | None = None
    ) -> urllib3.BaseHTTPResponse:
        """Return the service's reply if it is a success, and otherwise raise the error that it describes."""
        path = (self._url.path or "").rstrip("/") + route
        try:
            reply = self._pool.get().urlopen(
                method, path, body, {**(headers or {}), **self._credentials}, redirect=False
            )
        except urllib3.exceptions.MaxRetryError as error:
            # The operating system's error, where there is one, is clearer than urllib3's wrapping of it.
            cause = getattr(error.reason, "__cause__", None) or error.reason
            raise ServiceUnavailable(f"no answer from the service at {self._url.netloc}: {cause}") from error
        if reply.status not in (200, 202):
            raise _error(reply)
        return reply

    def close(self) -> None:
        """Close the kept connections. A later request opens a new one."""
        pool, self._pool = self._pool.get(), PerProcess(self._new_pool)
        pool.close()


class _Connection(HTTPConnection):
    """A connection that gives up quickly on connecting, and later only after a whole time-out with no progress.

    urllib3 applies one limit both to connecting and to sending the entire request. A short one would fail every slow
    upload, and a long one would wait minutes for a host that is not there.
    """

    def connect(self) -> None:
        timeout: Any = self.timeout
        self.timeout = min(timeout, _CONNECT_SECONDS)
        try:
            super().connect()
        finally:
            self.timeout = timeout
        self.sock.settimeout(timeout)

    def send(self, data: Any) -> None:
        # A socket's time-out covers a whole `sendall`, so sending in pieces starts it again after each piece.
        for start in range(0, len(data), _BYTES_PER_SEND):
            super().send(memoryview(data)[start : start + _BYTES_PER_SEND])


class _TlsConnection(_Connection, HTTPSConnection):
    """The same time-outs over TLS. The handshake counts as a part of connecting."""


def _new_pool(url: urllib3.util.Url, timeout: urllib3.Timeout, retry: urllib3.Retry) -> urllib3.HTTPConnectionPool:
    pool = urllib3.connection_from_url(url.url, maxsize=KEPT_CONNECTIONS, timeout=timeout, retries=retry)
    pool.ConnectionCls = _TlsConnection if url.scheme == "https" else _Connection
    return pool


def _error(reply: urllib3.BaseHTTPResponse) -> Error:
    if not reply.headers.get("Content-Type", "").startswith("application/problem+json"):
        # The reply comes from a proxy, or from a server that is not hlokiln.
        kind = ServiceUnavailable if reply.status in (429, 502, 503, 504) else ServiceError
        return kind(f"the server answered {reply.status} {reply.reason}")
    problem = orjson.loads(reply.data)
    error = _ERRORS.get(problem.get("type"), ServiceError)(problem.get("detail", reply.reason))
    error.problem = problem
    return error
