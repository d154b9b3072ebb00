"""What a client keeps on disk when asked to: the modules that it sends, and the artifacts that it receives."""

import hashlib
import logging
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import orjson

from hlokiln.errors import ArtifactError, NewerArtifact
from hlokiln.format.container import FORMAT_VERSION
from hlokiln.runtime.artifact import Artifact

MANIFEST_SUFFIX = ".warm.json"

_log = logging.getLogger("hlokiln.client")

_CACHE_BYTES = 4 << 30


class Request(NamedTuple):
    """What a client asks the service to compile: a module's bytes, a target and options."""

    body: bytes
    target: str
    options: Mapping[str, object]

    def name(self) -> str:
        """Return a hash of the request, for use as a file name."""
        digest = hashlib.sha256(orjson.dumps([self.target, dict(self.options)], option=orjson.OPT_SORT_KEYS))
        digest.update(self.body)
        return digest.hexdigest()


def recording_folder() -> Path | None:
    """Return the folder that `HLOKILN_RECORD` names, if it is set."""
    folder = os.environ.get("HLOKILN_RECORD")
    return Path(folder).expanduser() if folder else None


def record(folder: Path, request: Request) -> None:
    """Save a request's module, and a manifest that lists it for `hlokiln warm`.

    Each request has a manifest of its own, so several processes can record into one folder.
    """
    module = f"{hashlib.sha256(request.body).hexdigest()}.module"
    entry = {"path": module, "targets": [request.target], "options": dict(request.options)}
    save_atomically(folder / module, request.body)
    save_atomically(folder / f"{request.name()}{MANIFEST_SUFFIX}", orjson.dumps({"version": 1, "modules": [entry]}))


class LocalCache:
    """A folder with the latest artifact for each request. A failure to read or write it never fails a compile.

    Different releases may share the folder. Where a later one has stored an artifact that this one cannot read, that
    file is left alone, and this release keeps its own copy under a second name.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "v1"

    def get(self, request: Request) -> Artifact | None:
        for path in self._paths(request):
            with suppress(OSError, ArtifactError):
                return Artifact(path.read_bytes())
        return None

    def put(self, request: Request, artifact: Artifact) -> None:
        usual, second = self._paths(request)
        try:
            save_atomically(second if _holds_newer_artifact(usual) else usual, bytes(artifact))
            self._trim()
        except OSError as error:
            _log.warning("could not keep the artifact in %s: %s", self._folder, error)

    def _paths(self, request: Request) -> tuple[Path, Path]:
        name = request.name()
        return self._folder / f"{name}.kiln", self._folder / f"{name}.format-{FORMAT_VERSION}.kiln"

    def _trim(self) -> None:
        """Delete the oldest files until the folder is within about its budget."""
        with suppress(FileNotFoundError):  # Another process is trimming too.
            files = {path: path.stat() for path in self._folder.glob("*.kiln")}
            newer_bytes = 0
            for path in sorted(files, key=lambda path: files[path].st_mtime, reverse=True):
                if newer_bytes > _CACHE_BYTES:
                    path.unlink()
                newer_bytes += files[path].st_size


def _holds_newer_artifact(path: Path) -> bool:
    try:
        Artifact(path.read_bytes())
    except (OSError, ArtifactError) as error:
        return isinstance(error, NewerArtifact)
    return False


def save_atomically(path: Path, data: bytes) -> None:
    """Write a file so that no reader sees a part of it."""
    # The folder is private, because whoever can write an artifact can run code in the process that loads it.
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        draft.write_bytes(data)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
