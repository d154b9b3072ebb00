"""Keeps artifacts in the user's cache folder, for any number of processes at once.

Each artifact is a file named after its key. A symbolic link, named after a digest of the module as the framework gave
it, leads to that file, so a later run finds it without reading the module. Files and links appear by renaming, which
is atomic, so no lock is needed. A failure to read or write the folder never fails a compile.

An *attachment* is anything else that an adapter would have to make again in each run, such as XLA's executable for a
wrapper. Its file is a checksum followed by the adapter's bytes, and it shares the artifacts' budget.

The folder is also the kernel cache. Each compiled kernel or routine is a file named after its key, in the same budget.

With `HLOKILN_TRUSTED_KEYS` set, whoever can write to the folder is not trusted. The cache is then another folder, in
which every file begins with a tag that only this user can make, and every link holds one too.
"""

import contextlib
import hashlib
import hmac
import logging
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import platformdirs

from hlokiln.client.folders import save_atomically
from hlokiln.embedded import settings, user_secret
from hlokiln.errors import ArtifactError
from hlokiln.format import container
from hlokiln.runtime import signatures
from hlokiln.runtime.artifact import Artifact, OwnArtifact

_log = logging.getLogger("hlokiln")

_CHECKSUM_BYTES = 32
_TRIMS_PER_BUDGET = 16
"""How many times, on average, the folder is trimmed while a whole budget's worth of artifacts is written."""


class DiskCache:
    def __init__(self) -> None:
        self._keys = signatures.trusted_keys()
        self._secret = user_secret.get() if self._keys else None
        self._folder = platformdirs.user_cache_path("hlokiln") / ("tagged-v1" if self._keys else "artifacts-v1")
        self._budget = settings.disk_cache_bytes()
        self._has_warned = False

    def get(self, key: str) -> Artifact | None:
        """Return the artifact with this key, unless it is missing or damaged. The next `put` replaces a damaged one."""
        path = self._folder / f"{key}.kiln"
        try:
            with path.open("rb", buffering=0) as file:
                tag, data = file.read(_CHECKSUM_BYTES if self._secret else 0), file.read()
            if not hmac.compare_digest(tag, self._tag(path.name, container.header(data))):
                return None
            artifact = OwnArtifact(data)
        except (OSError, ArtifactError):
            return None
        if self._keys and artifact.signer not in (None, *self._keys):  # Its key was trusted when it was stored.
            return None
        _mark_used(path)
        return artifact if artifact.key == key else None

    def get_by_digest(self, digest: str) -> Artifact | None:
        try:
            target = (self._folder / f"{digest}.link").readlink()
        except OSError:
            return None
        return self.get(target.stem) if target == self._link_target(digest, target.stem) else None

    def put(self, digest: str, artifact: Artifact, *, is_stored: bool = False) -> None:
        """Store an artifact, unless it `is_stored` already, and make `digest` lead to it."""
        name, data = f"{artifact.key}.kiln", bytes(artifact)
        with self._writing(artifact.key, len(data)):
            if not is_stored:
                save_atomically(self._folder / name, self._tag(name, container.header(data)) + data)
            draft = self._folder / f".{secrets.token_hex(8)}.draft"
            draft.symlink_to(self._link_target(digest, artifact.key))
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
        return data if hmac.compare_digest(checksum, self._checksum(path, data)) else None

    def put_attachment(self, name: str, data: bytes) -> None:
        path = self._attachment_path(name)
        with self._writing(path.stem, len(data)):
            save_atomically(path, self._checksum(path, data) + data)

    def get_units(self, keys: Sequence[str]) -> dict[str, bytes]:
        """Return the bytes of each compiled unit that is here. The compiler checks them for damage."""
        found, start = {}, _CHECKSUM_BYTES if self._secret else 0
        for key in keys:
            path = self._folder / f"{key}.unit"
            with contextlib.suppress(OSError):
                contents = path.read_bytes()
                if hmac.compare_digest(contents[:start], self._tag(path.name, data := contents[start:])):
                    found[key] = data
                    os.utime(path)
        return found

    def put_units(self, units: Mapping[str, bytes]) -> None:
        for key, data in units.items():
            with self._writing(key, len(data)):
                save_atomically(self._folder / f"{key}.unit", self._tag(f"{key}.unit", data) + data)

    def _tag(self, name: str, data: bytes) -> bytes:
        """Return the proof that this user stored `data` under `name`. It is empty unless keys are set."""
        return hmac.digest(self._secret, name.encode() + b"\0" + data, "sha256") if self._secret else b""

    def _checksum(self, path: Path, data: bytes) -> bytes:
        """Return an attachment's checksum. It covers the file's name, so a file under another counts as damaged."""
        return self._tag(path.name, data) or hashlib.sha256(path.name.encode() + data).digest()

    def _link_target(self, digest: str, key: str) -> Path:
        """Return the artifact's file name, with any tag in place of its suffix."""
        return Path(f"{key}.{self._tag(f'{digest}.link', os.fsencode(key)).hex() or 'kiln'}")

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
            with contextlib.suppress(FileNotFoundError):
                link = Path(entry.path)
                is_link = link.suffix == ".link" and entry.is_symlink()  # A draft is another writer's.
                if is_link and not (self._folder / f"{link.readlink().stem}.kiln").exists():
                    link.unlink()


def _mark_used(path: Path) -> None:
    """Record that a file was used just now, because trimming removes the files that were used longest ago."""
    with contextlib.suppress(OSError):
        os.utime(path)
