"""A compiled module as users hold it, and the choice of a loader for it."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import zstandard

from hlokiln import forks
from hlokiln.errors import ArtifactError
from hlokiln.format.container import unpack
from hlokiln.format.targets import COMPUTE_CAPABILITIES

if TYPE_CHECKING:
    from hlokiln.runtime.executable import Executable
    from hlokiln.runtime.gpu.executable import GpuExecutable


class Artifact:
    """A compiled module. The constructor checks every checksum, and raises `ArtifactError` for unusable bytes."""

    def __init__(self, data: bytes | bytearray | memoryview) -> None:
        self._data = bytes(data)  # This copies only a mutable buffer, which could change after the checks.
        self.manifest, self._sections = unpack(self._data)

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

    def load(self) -> "Executable | GpuExecutable":
        """Map the code into this process, and return the function that runs it."""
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


def contents_of(artifact: Artifact) -> tuple[dict[str, Any], dict[str, memoryview]]:
    """Return an artifact's manifest and sections, for a loader other than `Artifact.load`."""
    return artifact.manifest, artifact._sections


def load(artifact: bytes | str | os.PathLike[str]) -> "Executable | GpuExecutable":
    """Load an artifact from its bytes or its file, and return the function that runs it."""
    data = Path(artifact).read_bytes() if isinstance(artifact, str | os.PathLike) else artifact
    return Artifact(data).load()
