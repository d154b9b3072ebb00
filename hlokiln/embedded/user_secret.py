"""The secret by which a user's processes recognise their own files in the disk cache.

A client has no signing key, so what it compiles itself cannot be signed. The secret lives in the user's state folder,
apart from the cache, because a cache folder is what gets shared between users or restored by a CI system.
"""

import contextlib
import functools
import logging
import os
import secrets
import tempfile
from pathlib import Path

import platformdirs

_log = logging.getLogger("hlokiln")

_BYTES = 32


def get() -> bytes:
    """Return the secret, making it on first use. If it cannot be kept private on disk, it lasts for this process."""
    return _kept_at(platformdirs.user_state_path("hlokiln") / "cache-secret-v1")


@functools.cache
def _kept_at(path: Path) -> bytes:
    fresh = secrets.token_bytes(_BYTES)
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft:
                draft.write(fresh)
                with contextlib.suppress(FileExistsError):  # Of the processes that race here, the first one wins.
                    os.link(draft.name, path)
        with path.open("rb") as file:
            status, kept = os.fstat(file.fileno()), file.read()
        if status.st_uid == os.geteuid() and not status.st_mode & 0o077 and len(kept) == _BYTES:
            return kept
        reason = "it is damaged or not private to this user; delete it"
    except OSError as error:
        reason = str(error)
    _log.warning("hlokiln cannot use %s, so the next run will not trust this run's disk cache: %s", path, reason)
    return fresh
