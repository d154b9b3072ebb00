"""The artifact: one self-contained, checksummed file. docs/artifacts.md describes the format."""

import hashlib
import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson
import zstandard

from hlokiln.errors import ArtifactError, NewerArtifact
from hlokiln.targets import COMPUTE_CAPABILITIES, TARGETS

if TYPE_CHECKING:
    from hlokiln.executable import Executable
    from hlokiln.gpu.executable import GpuExecutable

FORMAT_VERSION = 1
_MAGIC = b"HLOKILN\0"
_HEADER = struct.Struct("<8sII32s")  # magic, format version, the manifest's length, the manifest's SHA-256


class Artifact:
    """A compiled module. Making one from bytes checks every checksum."""

    def __init__(self, data: bytes | bytearray | memoryview) -> None:
        self._data = bytes(data)  # A copy only of what could change after it has been checked.
        self.manifest, self._sections = unpack(self._data)

    @property
    def key(self) -> str:
        """The hash that the artifact is cached under."""
        return str(self.manifest["key"])

    @property
    def target(self) -> str:
        return str(self.manifest["target"])

    @property
    def signature(self) -> dict[str, list[dict[str, Any]]]:
        """The `dtype` and `shape` of each of the flattened `parameters` and `results`."""
        return {
            side: [{"dtype": array["dtype"], "shape": array["shape"]} for array in self.manifest[side]]
            for side in ("parameters", "results")
        }

    def load(self) -> "Executable | GpuExecutable":
        """Map the code into this process, and return the function that runs it."""
        if self.target in COMPUTE_CAPABILITIES:
            from hlokiln.gpu.cuda import CudaDevice
            from hlokiln.gpu.executable import GpuExecutable

            return GpuExecutable(self.manifest, self._sections, CudaDevice(self.target, bytes(self._sections["ptx"])))
        from hlokiln.executable import Executable

        return Executable(self.manifest, self._sections)

    def text(self, part: str) -> str:
        """One of the listings: "hlo", "optimized-hlo" or "llvm"."""
        if f"{part}.zst" not in self._sections:
            raise ArtifactError(f"the artifact has no listing named {part!r}")
        return zstandard.decompress(self._sections[f"{part}.zst"]).decode()

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_bytes(self._data)

    def __bytes__(self) -> bytes:
        return self._data

    def __repr__(self) -> str:
        return f"<Artifact {self.key[:12]} for {self.target}, {len(self._data)} bytes>"


def load(artifact: bytes | str | os.PathLike[str]) -> "Executable | GpuExecutable":
    """Load an artifact from its bytes or its file."""
    data = Path(artifact).read_bytes() if isinstance(artifact, str | os.PathLike) else artifact
    return Artifact(data).load()


def pack(manifest: Mapping[str, Any], sections: Mapping[str, bytes], listings: Mapping[str, str]) -> bytes:
    """The bytes of an artifact file."""
    contents = {**sections, **{f"{part}.zst": zstandard.compress(text.encode(), 1) for part, text in listings.items()}}
    table = [
        {"name": name, "size": len(data), "sha256": hashlib.sha256(data).hexdigest()} for name, data in contents.items()
    ]
    encoded = orjson.dumps({**manifest, "sections": table})
    header = _HEADER.pack(_MAGIC, FORMAT_VERSION, len(encoded), hashlib.sha256(encoded).digest())
    return b"".join([header, encoded, *contents.values()])


def unpack(data: bytes) -> tuple[dict[str, Any], dict[str, memoryview]]:
    """The manifest and the sections of an artifact file."""
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise ArtifactError("this is not an hlokiln artifact")
    _, version, length, checksum = _HEADER.unpack_from(data)
    if version > FORMAT_VERSION:
        raise NewerArtifact(
            f"the artifact has format version {version}; this release reads {FORMAT_VERSION}, so upgrade hlokiln"
        )
    if version == 0:
        raise ArtifactError("the artifact is damaged: its format version is 0")
    encoded, rest = data[_HEADER.size : _HEADER.size + length], memoryview(data)[_HEADER.size + length :]
    if hashlib.sha256(encoded).digest() != checksum:
        raise ArtifactError("the artifact is damaged: its manifest fails its checksum")
    manifest, sections = orjson.loads(encoded), {}
    for entry in manifest["sections"]:
        sections[entry["name"]], rest = rest[: entry["size"]], rest[entry["size"] :]
        if hashlib.sha256(sections[entry["name"]]).hexdigest() != entry["sha256"]:
            raise ArtifactError(f"the artifact is damaged: its section {entry['name']!r} fails its checksum")
    if rest:
        raise ArtifactError(f"the artifact is damaged: {len(rest)} bytes follow its last section")
    if manifest["target"] not in TARGETS:
        raise NewerArtifact(
            f"the artifact is for the target {manifest['target']!r}, which this release does not know; upgrade hlokiln"
        )
    return manifest, sections
