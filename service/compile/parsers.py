"""The processes that parse modules and compute their keys.

They are separate from the compile workers because many hits need a parse, and a hit must not wait for a compile.
"""

import asyncio
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import TypeVar

from cachetools import TTLCache

from hlokiln.errors import ModuleTooLarge, QueueFull
from service.cache import failures
from service.common.settings import Settings
from service.compile import work
from service.compile.job import CompileJob, CompileRequest, Priority
from service.compile.pool import WorkerPool

Argument = TypeVar("Argument")
Result = TypeVar("Result")

_COPIES_IN_TRANSIT = 4
_REMEMBERED_REFUSALS = 1024


class Parsers:
    """Owns the parser processes, limits their queue, and briefly remembers the modules that they have refused."""

    def __init__(self, settings: Settings) -> None:
        self.pool = WorkerPool(
            "parse", settings.parsers, work.prepare_parser, settings.job_seconds, settings.job_memory_bytes
        )
        self.modules = 0
        """The number of modules that are being parsed or are waiting to be."""
        self._settings = settings
        self._spare = asyncio.Semaphore(max(settings.parsers - 1, 1))
        self._refusals: TTLCache[str, failures.Failure] = TTLCache(_REMEMBERED_REFUSALS, failures.REMEMBERED_SECONDS)

    async def identify(self, digest: str, request: CompileRequest, priority: Priority) -> CompileJob:
        """Parse a request in a parser process, and return its job."""
        # A process that runs out of memory while it receives the body dies without reporting why, so check beforehand.
        if len(request.body) * _COPIES_IN_TRANSIT > self._settings.job_memory_bytes:
            raise ModuleTooLarge("the body is too large for this service's limit on memory (--job-memory-bytes)")
        if refusal := self._refusals.get(digest):
            raise refusal.error()
        self.modules += 1
        try:
            return replace(await self.run(digest, work.identify, request, priority), priority=priority)
        except failures.LASTING as error:
            self._refusals[digest] = failures.Failure.of(error)
            raise
        finally:
            self.modules -= 1

    async def run(
        self, label: str, function: Callable[[Argument], Result], argument: Argument, priority: Priority
    ) -> Result:
        """Run a function in a parser process. If there are several, warming leaves one free for interactive work."""
        async with nullcontext() if priority == "interactive" else self._spare:
            if self.pool.waiting + len(self.pool.running) >= self.pool.size + self._settings.max_queue:
                raise QueueFull(f"the parse queue is full, at {self._settings.max_queue} waiting jobs")
            return await self.pool.run(label, function, argument)
