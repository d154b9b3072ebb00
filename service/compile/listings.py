"""The text listings of an artifact.

An artifact contains all of its listings except the assembly. Generating that takes about as long as the compile did, so
a worker process does it.
"""

import asyncio

from cachetools import TTLCache

from hlokiln.runtime.artifact import Artifact
from service.common.concurrency import SharedTasks
from service.compile import work
from service.compile.parsers import Parsers
from service.compile.runner import JobRunner

# The dashboard fetches a listing again for each of its pages, so recent assembly is kept in memory.
_REMEMBERED_ASSEMBLIES = 8
_REMEMBERED_SECONDS = 600


class Listings:
    """Returns listings by name, generating the assembly on demand."""

    def __init__(self, runner: JobRunner, parsers: Parsers) -> None:
        self._runner = runner
        self._parsers = parsers
        self._derivations: SharedTasks[str] = SharedTasks()
        self._assemblies: TTLCache[str, str] = TTLCache(_REMEMBERED_ASSEMBLIES, _REMEMBERED_SECONDS)

    async def text(self, artifact: Artifact, part: str) -> str:
        if part != "asm":
            return await asyncio.to_thread(artifact.text, part)
        remembered = self._assemblies.get(artifact.key)
        return remembered or await self._derivations.share(artifact.key, lambda: self._derive(artifact))

    async def close(self) -> None:
        await self._derivations.close()

    async def _derive(self, artifact: Artifact) -> str:
        if self._runner.pool.size:
            async with self._runner.slots.acquire(lambda: True):
                text = await self._runner.pool.run(f"{artifact.key}/asm", work.assembly, bytes(artifact))
        else:
            text = await self._parsers.run(artifact.key, work.assembly, bytes(artifact), "warming")
        self._assemblies[artifact.key] = text
        return text
