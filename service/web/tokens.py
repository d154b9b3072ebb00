"""Bearer tokens. They live in a file, not in the cache, so that losing the cache neither opens nor locks the doors."""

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
    scope: Scope
    sha256: str
    """Enough for a secret of 256 random bits, which no one can guess at any speed."""
    created: float


class _File(BaseModel):
    version: Literal[1] = 1
    tokens: dict[str, Token] = {}


def read(path: Path) -> dict[str, Token]:
    try:
        return _File.model_validate_json(path.read_text(encoding="utf-8-sig")).tokens
    except FileNotFoundError:
        return {}
    except (OSError, UnicodeError) as error:
        raise ServiceError(f"cannot read the tokens in {path}: {error}") from error
    except ValidationError as error:
        raise ServiceError(f"{path} is not a tokens file of this release: {error.errors()[0]['msg']}") from error


def create(path: Path, name: str, scope: Scope) -> str:
    """Add a token, and return its secret, which is stored nowhere."""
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
    """A node's view of the file. Once tokens are required they stay so, whatever happens to it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._required = False
        self._scopes: dict[str, Scope] = {}
        self._loaded = -math.inf

    @property
    def required(self) -> bool:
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
        """The scope of a caller with this secret. While no tokens are required, everyone may do everything."""
        return self.scope_of_hash(sha256(secret))

    def scope_of_hash(self, secret_sha256: str) -> Scope | None:
        return self._scopes.get(secret_sha256) if self.required else "admin"


@contextmanager
def _editing(path: Path) -> Iterator[dict[str, Token]]:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with path.with_name(f"{path.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Or a creation at the same moment could undo a revocation.
        tokens = read(path)
        yield tokens
        draft = path.with_name(f"{path.name}.new")
        draft.write_text(_File(tokens=tokens).model_dump_json(indent=2) + "\n", encoding="utf-8")
        draft.replace(path)
