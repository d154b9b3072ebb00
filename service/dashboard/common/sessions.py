"""Sign-in sessions.

A session is valid while two things hold. Its cookie contains an admin token, so only someone who has that token can
make one, whatever they can write to the store. And the store has a mark for the cookie, which signing out removes.

The token in the cookie is encrypted, because a browser sends its cookies to every port of a host. The key comes from
the token's hash in the tokens file, so every API node has it and the store does not.
"""

import asyncio
import base64
import hashlib
import hmac
from contextlib import suppress

from cryptography.fernet import Fernet, InvalidToken
from fastapi import Request, Response
from starlette.exceptions import HTTPException

from hlokiln.errors import ServiceUnavailable
from service.cache.stores.base import Store
from service.common.concurrency import SharedTasks
from service.web import gate, tokens

COOKIE = "hlokiln_session_2"
SECONDS = 12 * 3600
# Earlier releases accept this cookie on the store's word alone. It is never accepted here, but signing out ends it too.
_EARLIER_COOKIE = "hlokiln_session"
_RETRY_SECONDS = 0.25


class Sessions:
    """Begins, checks and ends the sessions of one API node."""

    def __init__(self, store: Store, keyring: tokens.Keyring) -> None:
        self._store = store
        self._keyring = keyring
        self._unwritten: dict[str, bool] = {}
        """Whether each mark should exist, for the changes that the store has not taken yet. These overrule it."""
        self._retries: SharedTasks[None] = SharedTasks()

    async def require_admin(self, request: Request) -> None:
        """Raise a 401 unless the request has an admin's rights, by itself or through its session."""
        if gate.granted(request.scope) == "admin":
            return
        cookie = request.cookies.get(COOKIE, "")
        if self._is_genuine(cookie):
            request.state.signed_in = True  # If the store is down, the page that says so still offers to sign out.
            mark = _mark(cookie)
            if self._unwritten[mark] if mark in self._unwritten else await self._store.blob(mark):
                return
            del request.state.signed_in
        raise _refusal("sign in with an admin token")

    async def begin(self, request: Request, secret: str, reply: Response) -> None:
        """Start a session if `secret` is an admin token, and set the session's cookie on the reply."""
        scope = self._keyring.scope(secret)
        if scope is None:
            raise _refusal("the token is unknown or revoked")
        if scope != "admin":
            raise HTTPException(403, f"the dashboard needs a token with the scope admin, and this one has {scope}")
        cookie = cipher(tokens.sha256(secret)).encrypt(secret.encode()).decode()
        await self._change(_mark(cookie), exists=True)
        # A proxy may have ended the TLS connection, so only the Origin header tells whether the browser used TLS.
        secure = request.headers.get("origin", "").startswith("https:")
        reply.set_cookie(COOKIE, cookie, SECONDS, path=gate.DASHBOARD, secure=secure, httponly=True, samesite="lax")

    async def end(self, request: Request, reply: Response) -> None:
        """End the request's session, and clear its cookie."""
        # Anyone can send this request, so only a genuine cookie may leave this node with something to remember.
        if self._is_genuine(cookie := request.cookies.get(COOKIE, "")):
            await self._change(_mark(cookie), exists=False)
        if earlier := request.cookies.get(_EARLIER_COOKIE):
            with suppress(ServiceUnavailable):
                await self._store.delete_blob(_mark(earlier))
        for name in (COOKIE, _EARLIER_COOKIE):
            reply.delete_cookie(name, path=gate.DASHBOARD)

    async def close(self) -> None:
        await self._retries.close()

    def _is_genuine(self, cookie: str) -> bool:
        """Return whether the cookie has not expired, and contains a token that is still an admin's."""
        for token_sha256 in self._keyring.admin_hashes():
            with suppress(InvalidToken):
                secret = cipher(token_sha256).decrypt(cookie.encode(), ttl=SECONDS)
                return self._keyring.scope(secret.decode(errors="replace")) == "admin"
        return False

    async def _change(self, mark: str, exists: bool) -> None:
        """Add or remove a mark. If the store fails, this node acts on the change at once and writes it later."""
        self._unwritten[mark] = exists
        with suppress(ServiceUnavailable):
            await self._write(mark)
        if mark in self._unwritten:
            self._retries.start(mark, lambda: self._retry(mark))

    async def _retry(self, mark: str) -> None:
        while mark in self._unwritten:
            with suppress(ServiceUnavailable):
                await self._write(mark)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _write(self, mark: str) -> None:
        if exists := self._unwritten[mark]:
            await self._store.write_blob(mark, b'{"version": 2}', SECONDS, even_if_full=True)
        else:
            await self._store.delete_blob(mark)
        if self._unwritten.get(mark) == exists:  # The session may have ended while its mark was being written.
            del self._unwritten[mark]


def sessions_of(request: Request) -> Sessions:
    sessions: Sessions = request.app.state.sessions
    return sessions


def cipher(token_sha256: str) -> Fernet:
    """Return the cipher for the cookies of the token that has this hash."""
    return Fernet(base64.urlsafe_b64encode(hmac.digest(token_sha256.encode(), COOKIE.encode(), "sha256")))


def _mark(cookie: str) -> str:
    return f"session:{hashlib.sha256(cookie.encode()).hexdigest()}"


def _refusal(reason: str) -> HTTPException:
    return HTTPException(401, reason, {"WWW-Authenticate": "Bearer"})
