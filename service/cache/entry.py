"""A cache entry: an artifact, and the record of how it came to be compiled."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import zstandard
from pydantic import BaseModel

from hlokiln.errors import ArtifactError, NewerArtifact
from hlokiln.runtime.artifact import Artifact
from service.cache.compression import compress, decompress
from service.cache.stores.base import StoredEntry
from service.common import documents
from service.common.concurrency import sized_call

# The only artifacts that the first releases can read: format version 1, for these targets. Never extend either.
_FIRST_HEADER = b"HLOKILN\0\x01\0\0\0"
_FIRST_TARGETS = ("x86-64-v2", "x86-64-v3", "x86-64-v4", "aarch64", "sm_80", "sm_90")

CacheStatus = Literal["miss", "hit", "joined"]
"""How a request got its entry: it caused a compile, it found the entry cached, or it waited for another's compile."""


class Record(BaseModel):
    """The facts about an artifact that do not follow from its key. Readers skip fields that they do not know."""

    version: Literal[1] = 1
    name: str
    """The name of the module whose request caused the compile."""
    target: str
    options: dict[str, bool]
    compiler: str
    size: int
    created: float
    timings: dict[str, float]
    why: list[str] = []
    """What had changed since the last module of the same name."""


@dataclass(frozen=True)
class Entry:
    """What the cache holds under one key."""

    artifact: Artifact
    record: Record

    @cached_property
    def compile_seconds(self) -> float:
        return sum(self.record.timings.values())

    def why(self, status: CacheStatus) -> list[str]:
        """Return the reasons for the miss to tell a request that got this entry. A hit is told none."""
        return [] if status == "hit" else self.record.why

    @property
    def namespace(self) -> int:
        """The namespace of the store that the entry belongs in: 1 if the first releases can read it, and else 2."""
        is_readable = bytes(self.artifact).startswith(_FIRST_HEADER) and self.artifact.target in _FIRST_TARGETS
        return 1 if is_readable and self.record.version == 1 else 2


async def encode(entry: Entry) -> StoredEntry:
    packed = await sized_call(entry.record.size, lambda: compress(bytes(entry.artifact)))
    return StoredEntry(entry.record.model_dump_json().encode(), packed, entry.namespace)


async def decode(key: str, stored: StoredEntry) -> Entry:
    """Return the checked entry. Raise NewerArtifact if only a newer release can use it, or ArtifactError for damage."""
    record = documents.read(Record, stored.record)
    has_newer_record = record is None and documents.is_newer(Record, stored.record)
    try:
        size = record.size if record else len(stored.artifact)
        artifact = await sized_call(size, lambda: Artifact(decompress(stored.artifact)))
    except (ArtifactError, zstandard.ZstdError) as error:
        # A newer record may announce an artifact that is stored in some other way than with zstd.
        is_newer = has_newer_record or isinstance(error, NewerArtifact)
        raise (NewerArtifact if is_newer else ArtifactError)(str(error)) from error
    if artifact.key != key:
        raise ArtifactError(f"the stored artifact has the key {artifact.key}")
    if documents.has_unknown_settings(artifact.manifest):
        raise NewerArtifact("the artifact has an option that this release does not know")
    if record is None and not has_newer_record:
        raise ArtifactError("the record is not valid")
    return Entry(artifact, record or _record_from_manifest(artifact))


def _record_from_manifest(artifact: Artifact) -> Record:
    """Return a substitute for a record that only a newer release can read.

    The key does not cover the service's own code, so a newer release can store its record under a key that this release
    asks for too. The artifact is then still good, and compiling it again would overwrite the newer record.
    """
    settings = {name: artifact.manifest[name] for name in ("target", "options", "compiler")}
    return Record(name="", size=len(bytes(artifact)), created=0, timings={}, **settings)
