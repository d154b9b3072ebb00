"""A node's connections to Redis, which follow the primary through a failover.

After a failover, an open connection leads to a Redis that is dead or read-only, or that still takes writes and is about
to lose them. So the link gives up all its connections together: when any of them fails, and when the Sentinels name
another primary. New connections look the host's name up again, which is how a managed Redis announces its primary.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from urllib.parse import urlsplit

from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis

from service.cache.stores.base import StoreUnreachable
from service.cache.stores.redis_address import RedisAddress, translated_errors
from service.common.concurrency import SharedTasks, repeat

_log = logging.getLogger(__name__)

REPLY_SECONDS = 5
_CONNECT_SECONDS = 2
_WATCH_SECONDS = 0.5


class RedisLink:
    """Lends out a client of the current primary."""

    def __init__(self, url: str) -> None:
        self.address = RedisAddress(url)
        self.generation = 0
        """How many times the connections were given up. Each time, Redis may have lost its latest writes."""
        self._primary = None if self.address.has_sentinels else url
        self._client: Redis | None = None
        self._borrowers: Counter[Redis] = Counter()
        self._background: SharedTasks[None] = SharedTasks()

    @asynccontextmanager
    async def client(self) -> AsyncIterator[Redis]:
        """Yield a client, and turn its errors into ServiceUnavailable."""
        if self._primary is None:
            await self._background.share("ask", self._ask_sentinels)
        client = self._client or self._connect()
        self._borrowers[client] += 1
        try:
            with translated_errors():
                yield client
        except StoreUnreachable:
            if client is self._client:
                self._give_up()
            raise
        finally:
            self._borrowers[client] -= 1
            if client is not self._client:
                self._close_if_unused(client)

    async def close(self) -> None:
        await self._background.close()
        for client in list(self._borrowers):
            await _close(client)

    def _connect(self) -> Redis:
        assert self._primary
        pool = BlockingConnectionPool.from_url(
            self._primary, timeout=REPLY_SECONDS, socket_connect_timeout=_CONNECT_SECONDS, socket_timeout=REPLY_SECONDS
        )
        self._client = Redis.from_pool(pool)
        return self._client

    def _give_up(self) -> None:
        client, self._client = self._client, None
        self.generation += 1
        if client:
            self._close_if_unused(client)

    def _close_if_unused(self, client: Redis) -> None:
        if not self._borrowers[client]:
            del self._borrowers[client]
            self._background.start(f"close {id(client)}", partial(_close, client))

    async def _ask_sentinels(self) -> None:
        primary = await asyncio.to_thread(self.address.primary)
        if primary != self._primary:
            _log.info("the Sentinels name %s as the primary", urlsplit(primary).netloc.rpartition("@")[2])
            self._primary = primary
            self._give_up()
        self._background.start("watch", lambda: repeat(self._ask_sentinels, _WATCH_SECONDS))


async def _close(client: Redis) -> None:
    with suppress(RedisError, OSError):  # Its Redis may be dead.
        await client.aclose()
