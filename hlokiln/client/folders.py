"""What a client keeps on disk when asked to: the modules that it sends, and the artifacts that it gets."""

import hashlib
import logging
import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import orjson

from hlokiln.errors import ArtifactError
from hlokiln.runtime.artifact import Artifact

MANIFEST_SUFFIX = ".warm.json"

_log = logging.getLogger(__name__)

_CACHE_BYTES = 4 << 30


class Request(NamedTuple):
    body: bytes
    target: str
    options: Mapping[str, object]

    def name(self) -> str:
        digest = hashlib.sha256(orjson.dumps([self.target, dict(self.options)], option=orjson.OPT_SORT_KEYS))
        digest.update(self.body)
        return digest.hexdigest()


def record(folder: Path, request: Request) -> None:
    """Save a module, and a manifest for `hlokiln warm`. Each request has its own, so processes can share a folder."""
    module = f"{hashlib.sha256(request.body).hexdigest()}.module"
    entry = {"path": module, "targets": [request.target], "options": dict(request.options)}
    _save(folder / module, request.body)
    _save(folder / f"{request.name()}{MANIFEST_SUFFIX}", orjson.dumps({"version": 1, "modules": [entry]}))


class LocalCache:
    """The latest artifact for each request. Its troubles are never the caller's."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "v1"

    def get(self, request: Request) -> Artifact | None:
        try:
            return Artifact(self._path(request).read_bytes())
        except (OSError, ArtifactError):
            return None

    def put(self, request: Request, artifact: Artifact) -> None:
        try:
            _save(self._path(request), bytes(artifact))
            self._trim()
        except OSError as error:
            _log.warning("could not keep the artifact in %s: %s", self._folder, error)

    def _path(self, request: Request) -> Path:
        return self._folder / f"{request.name()}.kiln"

    def _trim(self) -> None:
        with suppress(FileNotFoundError):  # Another process is trimming too.
            files = {path: path.stat() for path in self._folder.glob("*.kiln")}
            newer_bytes = 0
            for path in sorted(files, key=lambda path: files[path].st_mtime, reverse=True):
                if newer_bytes > _CACHE_BYTES:
                    path.unlink()
                newer_bytes += files[path].st_size


def _save(path: Path, data: bytes) -> None:
    # Whoever can write an artifact can run code in the process that loads it.
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        draft.write_bytes(data)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
