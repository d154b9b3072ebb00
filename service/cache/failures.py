"""A failed compile as data, so that the cache can remember it briefly and a worker can report it to another node."""

from typing import Literal, Self

from pydantic import BaseModel

from hlokiln import errors
from service.cache.stores.base import Store
from service.common import documents

REMEMBERED_SECONDS = 30
# A retry would raise these errors again. They are remembered, so that retries do not each occupy a worker.
LASTING = (errors.ModuleError, errors.CompileFailed)

_ERRORS = {problem_type: error for error, problem_type in errors.PROBLEM_TYPES.items()}


class Failure(BaseModel):
    """An exception in a form that can be stored as JSON."""

    version: Literal[1] = 1
    type: str | None
    """The `type` of the exception's problem document, or None if the exception is a bug."""
    detail: str

    @classmethod
    def of(cls, error: Exception) -> Self:
        kind = next((errors.PROBLEM_TYPES[base] for base in type(error).__mro__ if base in errors.PROBLEM_TYPES), None)
        detail = str(error) if kind else f"a worker raised {error!r}"
        return cls(type=kind, detail=detail.encode(errors="replace").decode())

    def error(self) -> Exception:
        """Return the exception to raise. A type that only a newer release knows becomes CompileFailed."""
        return (_ERRORS.get(self.type, errors.CompileFailed) if self.type else RuntimeError)(self.detail)


async def remember(store: Store, key: str, error: Exception) -> None:
    await store.write_blob(f"failure:{key}", Failure.of(error).model_dump_json().encode(), REMEMBERED_SECONDS)


async def raise_remembered(store: Store, key: str) -> None:
    """Raise the error that the key's last compile failed with, if that is still remembered."""
    if failure := documents.read(Failure, await store.blob(f"failure:{key}")):
        raise failure.error()
