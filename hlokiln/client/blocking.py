"""The blocking client, and the encoding of a module for a request."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeAlias
from urllib.parse import quote, urlencode

import orjson

from hlokiln import forks
from hlokiln.client import folders
from hlokiln.client.defaults import DEFAULT_RETRIES, DEFAULT_TIMEOUT
from hlokiln.errors import ArtifactError, InvalidRequest, MalformedModule, ServiceUnavailable
from hlokiln.format import targets
from hlokiln.runtime.artifact import Artifact

CACHE_HEADER = "Hlokiln-Cache"
WHY_HEADER = "Hlokiln-Why"

Source: TypeAlias = Mapping[str, Any] | str | bytes | bytearray | os.PathLike[str]

_log = logging.getLogger("hlokiln.client")


class ServedArtifact(Artifact):
    """An artifact that `Client.compile` returned, with a record of where it came from."""

    def __init__(self, data: bytes, cache: str, why: Sequence[str] = ()) -> None:
        super().__init__(data)
        self.verify()
        self.cache = cache
        """One of "hit", "miss", "joined" (an equal compile was under way) and "local" (from the local cache)."""
        self.why = list(why)
        """After a miss, how this module differs from the last one of the same name."""


class Client:
    """A connection to a service. Threads may share one.

    `url` defaults to $HLOKILN_URL, and then to a service on this machine. `token` defaults to $HLOKILN_TOKEN.
    `timeout` is how many seconds a request may go without progress, in sending or in waiting for the reply. A request
    is sent up to `retries` more times while the service is unreachable or full. If `local_cache` or
    $HLOKILN_LOCAL_CACHE names a folder, artifacts are kept there for when the service is unavailable. With
    $HLOKILN_TRUSTED_KEYS set, an artifact that none of those keys has signed raises `ArtifactError`.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        retries: int = DEFAULT_RETRIES,
        local_cache: str | os.PathLike[str] | None = None,
    ) -> None:
        with forks.postponed():  # A program that runs with no service never pays for importing urllib3.
            from hlokiln.client.transport import Transport

        self._transport = Transport(url, token, timeout, retries)
        folder = local_cache or os.environ.get("HLOKILN_LOCAL_CACHE")
        self._local = folders.LocalCache(Path(folder).expanduser()) if folder else None
        self._unknown_targets: set[str] = set()
        """The levels of this machine that the service has refused, because it is an older release."""

    def compile(
        self, module: Source, target: str = "host", options: Mapping[str, object] | None = None
    ) -> ServedArtifact:
        """Compile a module: a dict of the proto's JSON, a str of HLO or StableHLO, or any form's bytes or Path."""
        body, media_type = _encode(module)
        requests = [folders.Request(body, each, options or {}) for each in _targets_for(target)]
        if folder := folders.recording_folder():
            folders.record(folder, requests[0])
        # The service comes before the local cache, since only the service knows whether its compiler has changed.
        try:
            request, artifact = self._ask_in_turn(requests, media_type)
        except MalformedModule as error:
            if isinstance(module, str) and os.path.isfile(module):
                error.add_note(f"A str is a module's text. To compile the file, pass Path({module!r}).")
            raise
        except ServiceUnavailable as error:
            kept = self._local and next(filter(None, map(self._local.get, requests)), None)
            if not kept:
                raise
            _log.warning("using the local copy of %s: %s", kept.key, error)
            return ServedArtifact(bytes(kept), "local")
        if artifact.why:
            _log.info("compiled %s anew: %s", artifact.key, "; ".join(artifact.why))
        if self._local:
            self._local.put(request, artifact)
        return artifact

    def fetch(self, key: str) -> Artifact:
        """Download the artifact that is cached under `key`."""
        artifact = Artifact(self._transport.request("GET", f"/artifacts/{quote(key, safe='')}").data)
        artifact.verify()
        if artifact.key != key:
            raise ArtifactError(f"the service answered with the artifact {artifact.key} instead of {key}")
        return artifact

    def close(self) -> None:
        """Close the connections that are kept between requests."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _ask_in_turn(self, requests: list[folders.Request], media_type: str) -> tuple[folders.Request, ServedArtifact]:
        """Send the first of the requests whose target the service knows, and return it with its artifact."""
        *better, last = requests
        for request in better:
            try:
                if request.target not in self._unknown_targets:
                    return request, self._ask(request, media_type)
            except InvalidRequest as error:
                if not str(error).startswith(f"unknown target {request.target!r}"):
                    raise
                self._unknown_targets.add(request.target)
        return last, self._ask(last, media_type)

    def _ask(self, request: folders.Request, media_type: str) -> ServedArtifact:
        query = {"target": request.target}
        if request.options:
            query["options"] = orjson.dumps(dict(request.options)).decode()
        headers = {"Accept": "application/octet-stream", "Content-Type": media_type}
        reply = self._transport.request("POST", f"/compile?{urlencode(query)}", headers, request.body)
        why = orjson.loads(reply.headers.get(WHY_HEADER, "[]"))
        return ServedArtifact(reply.data, reply.headers.get(CACHE_HEADER, ""), why)


def _targets_for(target: str) -> list[str]:
    """Return the targets that will do, the best first. "host" means this machine, and the service checks any other."""
    if target != "host":
        return [target]
    return [targets.resolve(target), *targets.runnable()[1:]]


def _encode(module: object) -> tuple[bytes, str]:
    """Return the body of a request for `module`, and its media type."""
    if isinstance(module, Mapping):
        encoded = orjson.dumps(dict(module))
        # orjson writes NaN and the infinities as null, where protobuf's JSON needs "NaN" and "Infinity" as strings.
        if b"null" in encoded:
            encoded = orjson.dumps(json.loads(json.dumps(dict(module)), parse_constant=str))
        return encoded, "application/json"
    if isinstance(module, str):
        return module.encode(), "text/plain"
    if isinstance(module, os.PathLike):
        module = Path(module).read_bytes()
    if isinstance(module, bytes | bytearray | memoryview):
        return bytes(module), "application/octet-stream"
    raise TypeError(f"a module is a dict, a str, bytes or a path, not {type(module).__name__}")
