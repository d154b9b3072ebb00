"""The artifact file: a header, a manifest and checksummed sections. docs/artifacts.md describes the format."""

import hashlib
import struct
from collections.abc import Mapping
from typing import Any

import orjson
import zstandard

from hlokiln.errors import ArtifactError, NewerArtifact
from hlokiln.format.targets import TARGETS

FORMAT_VERSION = 2
"""The latest version. It adds imports, so an artifact without any is written as version 1, which any release loads."""
_MAGIC = b"HLOKILN\0"
_HEADER = struct.Struct("<8sII32s")  # magic, format version, the manifest's length, the manifest's SHA-256


def pack(manifest: Mapping[str, Any], sections: Mapping[str, bytes], listings: Mapping[str, str]) -> bytes:
    """Return the bytes of an artifact file. Each listing becomes a compressed section named `<part>.zst`."""
    compress = zstandard.ZstdCompressor(level=1).compress
    contents = {**sections, **{f"{part}.zst": compress(text.encode()) for part, text in listings.items()}}
    table = [
        {"name": name, "size": len(data), "sha256": hashlib.sha256(data).hexdigest()} for name, data in contents.items()
    ]
    encoded = orjson.dumps({**manifest, "sections": table})
    version = 2 if manifest.get("imports") else 1
    header = _HEADER.pack(_MAGIC, version, len(encoded), hashlib.sha256(encoded).digest())
    return b"".join([header, encoded, *contents.values()])


def unpack(data: bytes) -> tuple[dict[str, Any], dict[str, memoryview]]:
    """Check an artifact file's checksums, and return its manifest and its sections.

    Raise `NewerArtifact` if only a later release can use the file, and a plain `ArtifactError` if it is damaged.
    """
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise ArtifactError("this is not an hlokiln artifact")
    _, version, length, checksum = _HEADER.unpack_from(data)
    if version > FORMAT_VERSION:
        raise NewerArtifact(
            f"the artifact has format version {version}; this release reads {FORMAT_VERSION}, so upgrade hlokiln"
        )
    if version == 0:
        raise ArtifactError("the artifact is damaged: its format version is 0")
    encoded, rest = encoded_manifest(data), memoryview(data)[_HEADER.size + length :]
    if hashlib.sha256(encoded).digest() != checksum:
        raise ArtifactError("the artifact is damaged: its manifest fails its checksum")
    try:
        manifest, sections = orjson.loads(encoded), {}
        for entry in manifest["sections"]:
            sections[entry["name"]], rest = rest[: entry["size"]], rest[entry["size"] :]
            if hashlib.sha256(sections[entry["name"]]).hexdigest() != entry["sha256"]:
                raise ArtifactError(f"the artifact is damaged: its section {entry['name']!r} fails its checksum")
        target = str(manifest["target"])
    except (orjson.JSONDecodeError, LookupError, TypeError):
        raise ArtifactError("the artifact is damaged: its manifest is not valid") from None
    if rest:
        raise ArtifactError(f"the artifact is damaged: {len(rest)} bytes follow its last section")
    if target not in TARGETS:
        raise NewerArtifact(
            f"the artifact is for the target {target!r}, which this release does not know; upgrade hlokiln"
        )
    return manifest, sections


def header(data: bytes) -> bytes:
    """Return an artifact's header. It has the checksum of the manifest, which has the checksums of the sections."""
    return data[: _HEADER.size]


def format_version(data: bytes) -> int:
    return int(_HEADER.unpack_from(data)[1])


def encoded_manifest(data: bytes) -> bytes:
    return data[_HEADER.size : _HEADER.size + _HEADER.unpack_from(data)[2]]


def with_manifest(data: bytes, encoded: bytes) -> bytes:
    """Return an artifact's bytes with another manifest, which must list the same sections."""
    _, version, length, _ = _HEADER.unpack_from(data)
    new_header = _HEADER.pack(_MAGIC, version, len(encoded), hashlib.sha256(encoded).digest())
    return b"".join([new_header, encoded, memoryview(data)[_HEADER.size + length :]])
