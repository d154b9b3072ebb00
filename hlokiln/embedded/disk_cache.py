"""Keeps artifacts in the user's cache folder, for any number of processes at once.

Each artifact is a file named after its key. A symbolic link, named after a digest of the module as the framework gave
it, leads to that file, so a later run finds it without reading the module. Files and links appear by renaming, which
is atomic, so no lock is needed. A failure to read or write the folder never fails a compile.
"""

import contextlib
import logging
import os
import secrets
from pathlib import Path

import platformdirs

from hlokiln.client.folders import save_atomically
from hlokiln.embedded import settings
from hlokiln.errors import ArtifactError
from hlokiln.runtime.artifact import Artifact

_log = logging.getLogger("hlokiln")

_TRIMS_PER_BUDGET = 16
"""How many times, on average, the folder is trimmed while a whole budget's worth of artifacts is written."""


class DiskCache:
    def __init__(self) -> None:
        self._folder = platformdirs.user_cache_path("hlokiln") / "artifacts-v1"
        self._budget = settings.disk_cache_bytes()
        self._has_warned = False

    def get(self, key: str) -> Artifact | None:
        """Return the artifact with this key, unless it is missing or damaged. The next `put` replaces a damaged one."""
        path = self._folder / f"{key}.kiln"
        try:
            artifact = Artifact(path.read_bytes())
        except (OSError, ArtifactError):
            return None
        with contextlib.suppress(OSError):
            path.touch()  # Trimming removes the files that were used longest ago.
        return artifact if artifact.key == key else None

    def get_by_digest(self, digest: str) -> Artifact | None:
        try:
            return self.get((self._folder / f"{digest}.link").readlink().stem)
        except OSError:
            return None

    def put(self, digest: str, artifact: Artifact, *, is_stored: bool = False) -> None:
        """Store an artifact, unless it `is_stored` already, and make `digest` lead to it."""
        name, data = f"{artifact.key}.kiln", bytes(artifact)
        try:
            if not is_stored:
                save_atomically(self._folder / name, data)
            draft = self._folder / f".{secrets.token_hex(8)}.draft"
            draft.symlink_to(name)
            draft.replace(self._folder / f"{digest}.link")
            # Trimming lists the whole folder, so only some writes do it. The key is a fair source of chance, and one
            # that needs no state shared between processes.
            if int(artifact.key[:8], 16) / 2**32 < _TRIMS_PER_BUDGET * len(data) / self._budget:
                self._trim()
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                _log.warning("hlokiln cannot write its cache, so the next run will compile again: %s", error)

    def _trim(self) -> None:
        """Remove the least recently used files until the rest leave room in the budget, and the links to them."""
        entries, files = list(os.scandir(self._folder)), []
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):  # Another process may be trimming too.
                if not entry.is_symlink():
                    files.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
        room = self._budget - 2 * self._budget // _TRIMS_PER_BUDGET
        for _, size, path in sorted(files, reverse=True):
            room -= size
            if room < 0:
                Path(path).unlink(missing_ok=True)
        for entry in entries:
            if entry.is_symlink() and not os.path.exists(entry.path):
                Path(entry.path).unlink(missing_ok=True)
