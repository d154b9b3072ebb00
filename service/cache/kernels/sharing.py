"""The two sides of the kernel cache. A worker process reads it during a job, and its node writes it afterwards."""

import asyncio
import functools
import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from hlokiln.errors import ServiceUnavailable
from service.cache.kernels.base import KernelStore
from service.cache.kernels.signed import SignedKernelStore
from service.cache.kernels.sqlite import SqliteKernelStore
from service.common.concurrency import SharedTasks
from service.common.keys import NO_KEYS, Keys

_log = logging.getLogger(__name__)

_DELAY_SECONDS = 0.02


@dataclass(frozen=True)
class Location:
    """Where the kernel cache is: in a folder, or in the Redis at a URL."""

    place: Path | str = field(repr=False)  # A URL may hold a password.
    keys: Keys = NO_KEYS

    def open(self) -> KernelStore:
        if isinstance(self.place, Path):
            return SignedKernelStore(SqliteKernelStore(self.place), self.keys)
        from service.cache.kernels.redis import RedisKernelStore  # A node without Redis does not wait for redis-py.

        return SignedKernelStore(RedisKernelStore(self.place), self.keys)


_kept_open = functools.cache(Location.open)


class KernelReader:
    """Looks units up for one job. After a failure it finds nothing, so an outage delays the job only once."""

    def __init__(self, location: Location) -> None:
        self._store: KernelStore | None = _kept_open(location)
        self.found: list[str] = []

    def __call__(self, keys: Sequence[str]) -> dict[str, bytes]:
        store, self._store = self._store, None
        with suppress(ServiceUnavailable):
            if store:
                units, self._store = store.get(keys), store
                self.found += units
                return units
        return {}


class KernelWriter:
    """Stores the units that a node's jobs have compiled, in the background, so that no request waits for it."""

    def __init__(self, location: Location, max_bytes: int) -> None:
        self._store, self._max_bytes = location.open(), max_bytes
        self._units: dict[str, bytes] = {}
        self._used: set[str] = set()
        self._background: SharedTasks[None] = SharedTasks()

    def add(self, units: Mapping[str, bytes], used: Collection[str]) -> None:
        self._units.update(units)
        self._used.update(used)
        self._background.start("write", self._write_soon)

    async def close(self) -> None:
        await self._background.close(seconds=1)

    async def _write_soon(self) -> None:
        while self._units or self._used:
            await asyncio.sleep(_DELAY_SECONDS)  # Let the request that caused the job be answered first.
            units, used, self._units, self._used = self._units, self._used, {}, set()
            try:
                await asyncio.to_thread(self._store.put, units, used, self._max_bytes)
            except ServiceUnavailable as error:
                _log.warning("could not store %d kernels: %s", len(units), error)
