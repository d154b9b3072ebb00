"""The client for asyncio programs."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from hlokiln.client.blocking import Client, ServedArtifact, Source
from hlokiln.client.defaults import KEPT_CONNECTIONS
from hlokiln.forks import PerProcess
from hlokiln.runtime.artifact import Artifact


class AsyncClient:
    """A `Client` whose methods are coroutines. It takes the same arguments.

    Requests run in a pool of threads, which also keeps encoding, checksums and the local cache off the event loop.
    """

    def __init__(self, url: str | None = None, **settings: Any) -> None:
        self._client = Client(url, **settings)
        self._threads = PerProcess(lambda: ThreadPoolExecutor(KEPT_CONNECTIONS, "hlokiln-client"))

    async def compile(
        self, module: Source, target: str = "host", options: Mapping[str, object] | None = None
    ) -> ServedArtifact:
        return await asyncio.wrap_future(self._threads.get().submit(self._client.compile, module, target, options))

    async def fetch(self, key: str) -> Artifact:
        return await asyncio.wrap_future(self._threads.get().submit(self._client.fetch, key))

    async def close(self) -> None:
        """Cancel the requests that have not started, and close the connections. The client cannot be used again."""
        self._threads.get().shutdown(wait=False, cancel_futures=True)
        self._client.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
