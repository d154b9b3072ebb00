"""Sign-in sessions, which are kept in the store so that every node knows them.

The cookie holds a random id and never the token, because a browser sends its cookies to every port of a host.
"""

import hashlib
import secrets
from contextlib import suppress
from typing import Literal

from fastapi import Request, Response
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from hlokiln.errors import ServiceUnavailable
from service.common import documents
from service.web import gate, tokens
from service.web.routing import node_of

_COOKIE = "hlokiln_session"
_SECONDS = 12 * 3600


class _Session(BaseModel):
    version: Literal[1] = 1
    token_sha256: str
    """The hash of the token that signed in. Each request checks it, so revoking the token ends the session."""


async def require_admin(request: Request) -> None:
    """Raise a 401 unless the request has an admin's rights, by itself or through its session."""
    if gate.granted(request.scope) == "admin":
        return
    if session_id := request.cookies.get(_COOKIE):
        session = documents.read(_Session, await node_of(request).store.blob(_blob_name(session_id)))
        if session and _keyring(request).scope_of_hash(session.token_sha256) == "admin":
            request.state.signed_in = True
            return
    raise _refusal("sign in with an admin token")


async def begin(request: Request, secret: str, reply: Response) -> None:
    """Start a session if `secret` is an admin token, and set the session's cookie on the reply."""
    session, session_id = _Session(token_sha256=tokens.sha256(secret)), secrets.token_urlsafe(32)
    scope = _keyring(request).scope(secret)
    if scope is None:
        raise _refusal("the token is unknown or revoked")
    if scope != "admin":
        raise HTTPException(403, f"the dashboard needs a token with the scope admin, and this one has {scope}")
    await node_of(request).store.write_blob(_blob_name(session_id), session.model_dump_json().encode(), _SECONDS)
    # A proxy may have ended the TLS connection, so only the Origin header tells whether the browser used TLS.
    secure = request.headers.get("origin", "").startswith("https:")
    reply.set_cookie(_COOKIE, session_id, _SECONDS, path=gate.DASHBOARD, secure=secure, httponly=True, samesite="lax")


async def end(request: Request, reply: Response) -> None:
    """Delete the request's session, and clear its cookie."""
    with suppress(ServiceUnavailable):  # Even if the store is down, the browser must lose its cookie.
        await node_of(request).store.delete_blob(_blob_name(request.cookies.get(_COOKIE, "")))
    reply.delete_cookie(_COOKIE, path=gate.DASHBOARD)


def _blob_name(session_id: str) -> str:
    return f"session:{hashlib.sha256(session_id.encode()).hexdigest()}"


def _keyring(request: Request) -> tokens.Keyring:
    keyring: tokens.Keyring = request.app.state.keyring
    return keyring


def _refusal(reason: str) -> HTTPException:
    return HTTPException(401, reason, {"WWW-Authenticate": "Bearer"})
