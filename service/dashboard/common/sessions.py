"""Who is signed in. The cookie has a random id and never the token, since browsers send it to every port of a host."""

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
    """Looked up on each request, so that revoking the token ends the session."""


async def require_admin(request: Request) -> None:
    if gate.granted(request.scope) == "admin":
        return
    if session_id := request.cookies.get(_COOKIE):
        session = documents.read(_Session, await node_of(request).store.blob(_blob(session_id)))
        if session and _keyring(request).scope_of_hash(session.token_sha256) == "admin":
            request.state.signed_in = True
            return
    raise _refusal("sign in with an admin token")


async def begin(request: Request, secret: str, reply: Response) -> None:
    session, session_id = _Session(token_sha256=tokens.sha256(secret)), secrets.token_urlsafe(32)
    scope = _keyring(request).scope(secret)
    if scope is None:
        raise _refusal("the token is unknown or revoked")
    if scope != "admin":
        raise HTTPException(403, f"the dashboard needs a token with the scope admin, and this one has {scope}")
    await node_of(request).store.write_blob(_blob(session_id), session.model_dump_json().encode(), _SECONDS)
    # Behind a proxy, only the browser knows whether it used TLS.
    secure = request.headers.get("origin", "").startswith("https:")
    reply.set_cookie(_COOKIE, session_id, _SECONDS, path=gate.DASHBOARD, secure=secure, httponly=True, samesite="lax")


async def end(request: Request, reply: Response) -> None:
    with suppress(ServiceUnavailable):  # This browser should be signed out all the same.
        await node_of(request).store.delete_blob(_blob(request.cookies.get(_COOKIE, "")))
    reply.delete_cookie(_COOKIE, path=gate.DASHBOARD)


def _blob(session_id: str) -> str:
    return f"session:{hashlib.sha256(session_id.encode()).hexdigest()}"


def _keyring(request: Request) -> tokens.Keyring:
    keyring: tokens.Keyring = request.app.state.keyring
    return keyring


def _refusal(reason: str) -> HTTPException:
    return HTTPException(401, reason, {"WWW-Authenticate": "Bearer"})
