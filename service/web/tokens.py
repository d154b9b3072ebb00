"""Bearer tokens. They are kept in a file, not in the cache, so losing the cache does not change who has access."""

import fcntl
import hashlib
import logging
import math
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from hlokiln.errors import ServiceError
from service.common.naming import Scope

_log = logging.getLogger(__name__)

_RELOAD_SECONDS = 1


class Token(BaseModel):
    """What the tokens file holds about one token."""

    scope: Scope
    sha256: str
    """The hash of the secret. A fast hash is safe here, because the secret is 256 random bits."""
    created: float


class _File(BaseModel):
    version: Literal[1] = 1
    tokens: dict[str, Token] = {}


def read(path: Path) -> dict[str, Token]:
    """Return the file's tokens by name. A file that does not exist has none."""
    try:
        return _File.model_validate_json(path.read_text(encoding="utf-8-sig")).tokens
    except FileNotFoundError:
        return {}
    except (OSError, UnicodeError) as error:
        raise ServiceError(f"cannot read the tokens in {path}: {error}") from error
    except ValidationError as error:
        raise ServiceError(f"{path} is not a tokens file of this release: {error.errors()[0]['msg']}") from error


def create(path: Path, name: str, scope: Scope) -> str:
    """Add a token to the file, and return its secret. The secret itself is not stored."""
    secret = f"hlk_{secrets.token_urlsafe(32)}"
    with _editing(path) as tokens:
        if name in tokens:
            raise ServiceError(f"there is already a token named {name!r}")
        tokens[name] = Token(scope=scope, sha256=sha256(secret), created=time.time())
    return secret


def revoke(path: Path, name: str) -> None:
    with _editing(path) as tokens:
        if tokens.pop(name, None) is None:
            raise ServiceError(f"there is no token named {name!r}")


def sha256(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


class Keyring:
    """A node's copy of the tokens file, reloaded every second.

    Once a node has required tokens it goes on requiring them, even if the file is emptied, damaged or removed.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._required = False
        self._scopes: dict[str, Scope] = {}
        self._loaded = -math.inf

    @property
    def required(self) -> bool:
        """Whether callers need a token. Reading this also reloads the file when that is due."""
        if time.monotonic() - self._loaded > _RELOAD_SECONDS:
            self._loaded = time.monotonic()
            try:
                self._scopes = {token.sha256: token.scope for token in read(self._path).values()}
                self._required |= bool(self._scopes) or self._path.exists()
            except ServiceError as error:
                _log.error("refusing every token: %s", error)
                self._scopes, self._required = {}, True
        return self._required

    def scope(self, secret: str) -> Scope | None:
        """Return the scope of this secret, or None if it is unknown. While tokens are not required, it is "admin"."""
        return self._scopes.get(sha256(secret)) if self.required else "admin"

    def admin_hashes(self) -> list[str]:
        """Return the hash of each token that has the scope admin."""
        return [token for token, scope in self._scopes.items() if scope == "admin"] if self.required else []


@contextmanager
def _editing(path: Path) -> Iterator[dict[str, Token]]:
    """Lock the file and yield its tokens to be changed. Then replace the file atomically."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with path.with_name(f"{path.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Without the lock, a simultaneous `create` could undo a `revoke`.
        tokens = read(path)
        yield tokens
        draft = path.with_name(f"{path.name}.new")
        draft.write_text(_File(tokens=tokens).model_dump_json(indent=2) + "\n", encoding="utf-8")
        draft.replace(path)
