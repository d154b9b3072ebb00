"""A compiled module as users hold it, and the choice of a loader for it."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import zstandard

from hlokiln import forks
from hlokiln.errors import ArtifactError
from hlokiln.format import container
from hlokiln.format.targets import COMPUTE_CAPABILITIES
from hlokiln.runtime import signatures

if TYPE_CHECKING:
    from hlokiln.runtime.executable import Executable
    from hlokiln.runtime.gpu.executable import GpuExecutable


class Artifact:
    """A compiled module. The constructor checks every checksum, and raises `ArtifactError` for unusable bytes."""

    def __init__(self, data: bytes | bytearray | memoryview) -> None:
        self._data = bytes(data)  # This copies only a mutable buffer, which could change after the checks.
        self.manifest, self._sections = container.unpack(self._data)
        self.manifest.pop(signatures.FIELD, None)  # One key means one manifest, whoever has signed it.

    @property
    def key(self) -> str:
        """The hash that the artifact is cached under."""
        return str(self.manifest["key"])

    @property
    def target(self) -> str:
        """The target that the code is for. It is never "host"."""
        return str(self.manifest["target"])

    @property
    def signature(self) -> dict[str, list[dict[str, Any]]]:
        """The `dtype` and `shape` of each of the flattened `parameters` and `results`."""
        return {
            side: [{"dtype": array["dtype"], "shape": array["shape"]} for array in self.manifest[side]]
            for side in ("parameters", "results")
        }

    @property
    def signer(self) -> str | None:
        """The public key that the artifact claims to be signed with, or None if it is unsigned."""
        _, signature = signatures.detach(container.encoded_manifest(self._data))
        return signature and signatures.signer(signature)

    def verify(self) -> None:
        """Raise `ArtifactError` if `HLOKILN_TRUSTED_KEYS` is set and none of those keys has signed the artifact."""
        if not (keys := signatures.trusted_keys()):
            return
        manifest, signature = signatures.detach(container.encoded_manifest(self._data))
        if signature is None:
            raise ArtifactError(f"the artifact is not signed, and {signatures.VARIABLE} is set")
        if (signer := signatures.signer(signature)) not in keys:
            raise ArtifactError(f"the artifact is signed by {signer}, which is not in {signatures.VARIABLE}")
        if not signatures.is_trusted(signed_subject(self._data), manifest, signature, keys):
            raise ArtifactError("the artifact fails its signature: it has been changed since it was signed")

    def load(self) -> "Executable | GpuExecutable":
        """Verify the artifact, map its code into this process, and return the function that runs it."""
        self.verify()
        if self.target in COMPUTE_CAPABILITIES:
            with forks.postponed():
                from hlokiln.runtime.gpu.cuda import CudaDevice
                from hlokiln.runtime.gpu.executable import GpuExecutable

            return GpuExecutable(self.manifest, self._sections, CudaDevice(self.target, bytes(self._sections["ptx"])))
        with forks.postponed():
            from hlokiln.runtime.executable import Executable

        return Executable(self.manifest, self._sections)

    def text(self, part: str) -> str:
        """Return one of the listings: "hlo", "optimized-hlo" or "llvm"."""
        if f"{part}.zst" not in self._sections:
            raise ArtifactError(f"the artifact has no listing named {part!r}")
        return zstandard.decompress(self._sections[f"{part}.zst"]).decode()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the artifact to a file, which `hlokiln.load` can read."""
        Path(path).write_bytes(self._data)

    def __bytes__(self) -> bytes:
        return self._data

    def __repr__(self) -> str:
        return f"<Artifact {self.key[:12]} for {self.target}, {len(self._data)} bytes>"


class OwnArtifact(Artifact):
    """An artifact that this process has compiled, or that its user's disk cache vouches for."""

    def verify(self) -> None:
        """Do nothing, because the artifact comes from no one else."""


def signed_subject(artifact: bytes) -> str:
    """Return the subject of an artifact's signature. The signed data is the manifest, which covers the sections."""
    return f"artifact {container.format_version(artifact)}"


def contents_of(artifact: Artifact) -> tuple[dict[str, Any], dict[str, memoryview]]:
    """Return an artifact's manifest and sections, for a loader other than `Artifact.load`."""
    artifact.verify()
    return artifact.manifest, artifact._sections


def load(artifact: bytes | str | os.PathLike[str]) -> "Executable | GpuExecutable":
    """Load an artifact from its bytes or its file, and return the function that runs it."""
    data = Path(artifact).read_bytes() if isinstance(artifact, str | os.PathLike) else artifact
    return Artifact(data).load()
