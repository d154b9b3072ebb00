"""Keeps the cache within its budget and its time to live."""

import asyncio
import time
from collections.abc import Callable

from service.cache.cache import Cache
from service.common.concurrency import SharedTasks, repeat
from service.common.settings import Settings

_PERIOD_SECONDS = 5
_DELAY_SECONDS = 0.05


class Evictor:
    """Evicts in the background: periodically, and soon after each new entry."""

    def __init__(self, settings: Settings, cache: Cache, count_evictions: Callable[[int], None]) -> None:
        self._settings = settings
        self._cache = cache
        self._count_evictions = count_evictions
        self._grown = asyncio.Event()
        self._background: SharedTasks[None] = SharedTasks()

    def start(self) -> None:
        self._background.start("expiry", lambda: repeat(self._evict, _PERIOD_SECONDS))
        self._background.start("budget", lambda: repeat(self._evict_once_grown, 0))

    async def close(self) -> None:
        await self._background.close()

    def note_growth(self) -> None:
        """Ask for an eviction soon, because an entry has been added."""
        self._grown.set()

    async def _evict_once_grown(self) -> None:
        await self._grown.wait()
        await asyncio.sleep(_DELAY_SECONDS)  # Let the request that added the entry be answered first.
        self._grown.clear()
        await self._evict()

    async def _evict(self) -> None:
        lifetime = self._settings.cache_ttl_seconds
        if evicted := await self._cache.evict(self._settings.cache_bytes, time.time() - lifetime if lifetime else 0):
            self._count_evictions(evicted)
