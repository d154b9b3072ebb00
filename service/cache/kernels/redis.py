"""The kernel cache that a fleet shares: a hash of units in Redis, the times of their last uses, and their size."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from redis import Redis

from hlokiln.errors import ServiceUnavailable
from service.cache.stores.redis_address import RedisAddress, translated_errors

_UNITS, _USES, _BYTES = (f"hlokiln:kernels:v1:{name}" for name in ("units", "uses", "bytes"))
_REPLY_SECONDS = 1
"""A worker that waited longer would do better to compile."""
_UNITS_PER_COMMAND = 64
"""Redis serves no other client during a command, so the commands are kept short."""

# The arguments are the time, the budget, and then each unit's key and bytes.
_PUT = """
local units, uses, bytes = unpack(KEYS)
for at = 3, #ARGV, 2 do
    redis.call('INCRBY', bytes, #ARGV[at + 1] - redis.call('HSTRLEN', units, ARGV[at]))
    redis.call('HSET', units, ARGV[at], ARGV[at + 1])
    redis.call('ZADD', uses, ARGV[1], ARGV[at])
end
for _ = 1, 1000 do
    if tonumber(redis.call('GET', bytes) or 0) <= tonumber(ARGV[2]) then return 1 end
    local oldest = redis.call('ZPOPMIN', uses)[1]
    if not oldest then
        redis.call('UNLINK', units, bytes)
        return 1
    end
    redis.call('DECRBY', bytes, redis.call('HSTRLEN', units, oldest))
    redis.call('HDEL', units, oldest)
end
return 0
"""


class RedisKernelStore:
    """A `KernelStore` with connections of its own."""

    def __init__(self, url: str) -> None:
        self._address = RedisAddress(url)
        self._redis: Redis | None = None

    def get(self, keys: Sequence[str]) -> dict[str, bytes]:
        with self._client() as redis:
            found = [data for some in _batches(keys) for data in redis.hmget(_UNITS, some)]
        return {key: data for key, data in zip(keys, found) if data is not None}

    def all_keys(self) -> list[str]:
        with self._client() as redis:
            return [key.decode(errors="replace") for key in redis.zrange(_USES, 0, -1)]

    def put(self, units: Mapping[str, bytes], used: Collection[str], max_bytes: int) -> None:
        now, names = time.time(), [_UNITS, _USES, _BYTES]
        with self._client() as redis:
            put = redis.register_script(_PUT)
            for some in _batches(list(used)):
                redis.zadd(_USES, dict.fromkeys(some, now), xx=True)
            for some in _batches(list(units)):
                fits = put(names, [now, max_bytes, *(part for key in some for part in (key, units[key]))])
                while not fits:  # The budget has been lowered, and one run of the script evicts only so many.
                    fits = put(names, [now, max_bytes])

    def close(self) -> None:
        if self._redis:
            self._redis.close()
        self._redis = None

    @contextmanager
    def _client(self) -> Iterator[Any]:
        """Yield a client of the primary. After a failure, the next call looks for the primary again."""
        self._redis = self._redis or Redis.from_url(
            self._address.primary(), socket_connect_timeout=_REPLY_SECONDS, socket_timeout=_REPLY_SECONDS
        )
        try:
            with translated_errors():
                yield self._redis
        except ServiceUnavailable:
            self.close()
            raise


def _batches(keys: Sequence[str]) -> list[Sequence[str]]:
    return [keys[start : start + _UNITS_PER_COMMAND] for start in range(0, len(keys), _UNITS_PER_COMMAND)]
