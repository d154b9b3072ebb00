"""Keeps artifacts in the user's cache folder, for any number of processes at once.

Each artifact is a file named after its key. A symbolic link, named after a digest of the module as the framework gave
it, leads to that file, so a later run finds it without reading the module. Files and links appear by renaming, which
is atomic, so no lock is needed. A failure to read or write the folder never fails a compile.

An *attachment* is anything else that an adapter would have to make again in each run, such as XLA's executable for a
wrapper. Its file is a checksum followed by the adapter's bytes, and it shares the artifacts' budget.

The folder is also the kernel cache. Each compiled kernel or routine is a file named after its key, in the same budget.
"""

import contextlib
import hashlib
import logging
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import platformdirs

from hlokiln.client.folders import save_atomically
from hlokiln.embedded import settings
from hlokiln.errors import ArtifactError
from hlokiln.runtime.artifact import Artifact

_log = logging.getLogger("hlokiln")

_CHECKSUM_BYTES = 32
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
        _mark_used(path)
        return artifact if artifact.key == key else None

    def get_by_digest(self, digest: str) -> Artifact | None:
        try:
            return self.get((self._folder / f"{digest}.link").readlink().stem)
        except OSError:
            return None

    def put(self, digest: str, artifact: Artifact, *, is_stored: bool = False) -> None:
        """Store an artifact, unless it `is_stored` already, and make `digest` lead to it."""
        name, data = f"{artifact.key}.kiln", bytes(artifact)
        with self._writing(artifact.key, len(data)):
            if not is_stored:
                save_atomically(self._folder / name, data)
            draft = self._folder / f".{secrets.token_hex(8)}.draft"
            draft.symlink_to(name)
            draft.replace(self._folder / f"{digest}.link")

    def get_attachment(self, name: str) -> bytes | None:
        """Return the bytes that were stored under `name`, unless they are missing or damaged."""
        path = self._attachment_path(name)
        try:
            contents = path.read_bytes()
        except OSError:
            return None
        _mark_used(path)
        checksum, data = contents[:_CHECKSUM_BYTES], contents[_CHECKSUM_BYTES:]
        return data if checksum == _checksum(path, data) else None

    def put_attachment(self, name: str, data: bytes) -> None:
        path = self._attachment_path(name)
        with self._writing(path.stem, len(data)):
            save_atomically(path, _checksum(path, data) + data)

    def get_units(self, keys: Sequence[str]) -> dict[str, bytes]:
        """Return the bytes of each compiled unit that is here. The compiler checks them."""
        found = {}
        for key in keys:
            path = self._folder / f"{key}.unit"
            with contextlib.suppress(OSError):
                found[key] = path.read_bytes()
                os.utime(path)
        return found

    def put_units(self, units: Mapping[str, bytes]) -> None:
        for key, data in units.items():
            with self._writing(key, len(data)):
                save_atomically(self._folder / f"{key}.unit", data)

    def _attachment_path(self, name: str) -> Path:
        return self._folder / f"{hashlib.sha256(name.encode()).hexdigest()}.attachment"

    @contextlib.contextmanager
    def _writing(self, key: str, size: int) -> Iterator[None]:
        """Surround the writing of a file of `size` bytes: warn once if it fails, and now and then trim the folder."""
        try:
            yield
            # Trimming lists the whole folder, so only some writes do it. The key is a fair source of chance, and one
            # that needs no state shared between processes.
            if int(key[:8], 16) / 2**32 < _TRIMS_PER_BUDGET * size / self._budget:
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
            if entry.name.endswith(".link") and not os.path.exists(entry.path):  # A draft is another writer's.
                Path(entry.path).unlink(missing_ok=True)


def _mark_used(path: Path) -> None:
    """Record that a file was used just now, because trimming removes the files that were used longest ago."""
    with contextlib.suppress(OSError):
        os.utime(path)


def _checksum(path: Path, data: bytes) -> bytes:
    """Return an attachment's checksum. It covers the file's name, so a file under the wrong name counts as damaged."""
    return hashlib.sha256(path.name.encode() + data).digest()
