"""The checks that come before every route: the request gets an id, and its origin and its token are checked."""

import functools
import logging
import random
import re

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from service.common import naming
from service.common.settings import ip_address
from service.observe import logs
from service.web import problems
from service.web.lingering import lingering
from service.web.tokens import Keyring

_log = logging.getLogger(__name__)

DASHBOARD = "/admin"

_PROBES = ("/healthz", "/readyz")
_POST_SCOPES: dict[str, naming.Scope] = {"/compile": "compile", "/warm": "compile", "/missing": "read"}
_REQUEST_ID = re.compile(r"[\w.:-]{1,64}", re.ASCII)
_GRANTED = "hlokiln.scope"


class Gate:
    """ASGI middleware that refuses requests from other sites' web pages, and requests without a sufficient token."""

    def __init__(self, app: ASGIApp, keyring: Keyring, any_host_name: bool) -> None:
        self._app = app
        self._keyring = keyring
        self._any_host_name = any_host_name

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = {name: value.decode("latin-1") for name, value in scope["headers"]}
        given = headers.get(b"x-request-id", "")
        request_id = given if _REQUEST_ID.fullmatch(given) else f"{random.getrandbits(64):016x}"
        logs.REQUEST_ID.set(request_id)
        will_close = "close" in headers.get(b"connection", "").lower() or scope["http_version"] == "1.0"
        if will_close and scope["method"] == "POST":
            receive, send = lingering(receive, send)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
                if (status := message["status"]) >= 400 and scope["path"] not in _PROBES:
                    _log.info(
                        "answered %s %r with %d", scope["method"], scope["path"], status, extra={"status": status}
                    )
            await send(message)

        app = self._app
        try:
            self._check_origin(headers)
            if scope["path"] not in _PROBES:
                self._check_token(scope, headers)
        except HTTPException as refusal:
            app = problems.respond(refusal)
        await app(scope, receive, send_with_id)

    def _check_origin(self, headers: dict[bytes, str]) -> None:
        host, origin = headers.get(b"host", "localhost").lower(), headers.get(b"origin")
        foreign = origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}")
        # A browser sends no Origin when a page embeds a URL as an image or a script, but it does send Sec-Fetch-Site.
        # Only following a link, whose destination is "document", is allowed from another site.
        elsewhere = headers.get(b"sec-fetch-site") in ("cross-site", "same-site")
        if foreign or (elsewhere and headers.get(b"sec-fetch-dest") != "document"):
            raise HTTPException(403, "requests from web pages of other origins are refused")
        # With DNS rebinding, a page points its own host name at this machine and so passes the check above. Such a page
        # has no token, so host names need to be refused only while tokens are not required.
        if (origin is not None or not self._any_host_name) and not _is_address(host) and not self._keyring.required:
            raise HTTPException(403, f"the Host {host!r} is refused; use localhost or an IP address, or set up tokens")

    def _check_token(self, scope: Scope, headers: dict[bytes, str]) -> None:
        scheme, _, secret = headers.get(b"authorization", "").partition(" ")
        scope[_GRANTED] = self._keyring.scope(secret.strip() if scheme.lower() == "bearer" else "")
        if f"{scope['path']}/".startswith(f"{DASHBOARD}/"):
            return  # The dashboard also accepts a session cookie, so it makes its own check.
        if scope[_GRANTED] is None:
            reason = "the token is unknown or revoked" if secret else "this service needs a bearer token"
            raise HTTPException(
                401, f"{reason}; the client reads it from HLOKILN_TOKEN", {"WWW-Authenticate": "Bearer"}
            )
        if scope["method"] not in ("GET", "HEAD"):
            require(scope, _POST_SCOPES.get(scope["path"], "admin"))


def granted(request: Scope) -> naming.Scope | None:
    """Return the scope of the request's bearer token, or None if it has no valid one."""
    scope: naming.Scope | None = request[_GRANTED]
    return scope


def require(request: Scope, needed: naming.Scope) -> None:
    """Raise a 403 error unless the request's token has at least the `needed` scope."""
    if granted(request) not in naming.SCOPES[naming.SCOPES.index(needed) :]:
        raise HTTPException(403, f"this needs a token with the scope {needed}, and this one has {granted(request)}")


@functools.lru_cache(maxsize=16)
def _is_address(host: str) -> bool:
    return ip_address(re.sub(r":\d+$", "", host).strip("[]")) is not None
