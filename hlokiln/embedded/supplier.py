"""Finds the artifact for a module: in the disk cache, from the service, or by compiling it in this process."""

import hashlib
import logging
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from hlokiln.client import Client, folders
from hlokiln.embedded import compiler
from hlokiln.embedded.disk_cache import DiskCache
from hlokiln.errors import CompileFailed, Error, ModuleError
from hlokiln.format import targets
from hlokiln.runtime.artifact import Artifact

_log = logging.getLogger("hlokiln")

_SECONDS_BEFORE_ASKING_AGAIN = 30.0
"""How long modules are compiled here after the service has failed to answer."""


class FrameworkModule(NamedTuple):
    """A module as a framework holds it."""

    contents: bytes
    """Any bytes that decide the HLO, and are the same in every run of the program."""
    to_hlo: Callable[[], bytes]
    """Returns the binary HloModuleProto. That takes time, so a hit in the disk cache goes without it."""
    is_trivial: bool
    """Whether a round trip to the service would be a large part of its cost, as it is for one eager operation."""
    to_module: Callable[[], object] | None = None
    """Returns the compiler's own `Module`, if the adapter builds one. That saves writing the proto and reading it."""


class Supplied(NamedTuple):
    artifact: Artifact
    was_compiled: bool
    """Whether it was built for this request, here or by the service."""


class Supplier:
    """Supplies artifacts for this machine. With no `url`, it never uses the network."""

    def __init__(self, url: str | None, options: Mapping[str, object] | None) -> None:
        self.target, self._options = targets.resolve("host"), dict(options or {})
        self.compiler = f"{compiler.describe(self._options)} {self.target}"
        """Text that differs whenever the compiler, the options or the target do."""
        self.disk = DiskCache()
        self._url = url
        self._client = Client(url, retries=1) if url else None
        self._next_attempt = 0.0

    def supply(self, module: FrameworkModule) -> Supplied:
        """Return the module's artifact, or raise `ModuleError` if hlokiln cannot compile it."""
        if folder := folders.recording_folder():
            folders.record(folder, folders.Request(module.to_hlo(), self.target, self._options))
        digest = hashlib.sha256(module.contents).hexdigest()
        if self._client and (supplied := self._from_service(self._client, module, digest)):
            return supplied
        return self._from_this_process(module, digest)

    def _from_service(self, client: Client, module: FrameworkModule, module_digest: str) -> Supplied | None:
        """Ask the service, so that it is warm for other machines. Its past answers serve while it is down.

        A trivial module is sent only once, and after that comes from the disk.
        """
        digest = self._digest(module_digest, self._url)
        is_down = time.monotonic() < self._next_attempt
        if (is_down or module.is_trivial) and (artifact := self.disk.get_by_digest(digest)):
            return Supplied(artifact, was_compiled=False)
        if is_down:
            return None
        try:
            served = client.compile(module.to_hlo(), "host", self._options)
        except (ModuleError, CompileFailed):
            return None  # The service may be an older release, or have tighter limits than this process.
        except Error as error:
            if not self._next_attempt:
                _log.warning("hlokiln compiles in this process while it cannot use the service: %s", error)
            self._next_attempt = time.monotonic() + _SECONDS_BEFORE_ASKING_AGAIN
            return self._from_service(client, module, module_digest)
        self.disk.put(digest, served, is_stored=self.disk.get(served.key) is not None)
        return Supplied(served, was_compiled=served.cache == "miss")

    def _from_this_process(self, module: FrameworkModule, module_digest: str) -> Supplied:
        digest = self._digest(module_digest, None)
        if artifact := self.disk.get_by_digest(digest):
            return Supplied(artifact, was_compiled=False)
        identified = compiler.identify((module.to_module or module.to_hlo)(), self.target, self._options)
        stored = self.disk.get(identified.key)  # The same computation may have been compiled under another name.
        artifact = stored or identified.build(self.disk)
        self.disk.put(digest, artifact, is_stored=stored is not None)
        return Supplied(artifact, was_compiled=stored is None)

    def _digest(self, module_digest: str, url: str | None) -> str:
        return hashlib.sha256(f"{self.compiler} {url} {module_digest}".encode()).hexdigest()
