"""What API nodes and workers tell each other through Redis.

The queues have the compiler's fingerprint in their names, so a worker is only ever asked for its own compiler's keys.
"""

from datetime import timedelta
from typing import Literal

from docket import Docket
from pydantic import BaseModel

from service.cache.failures import Failure
from service.cache.stores.redis import PREFIX, RedisStore
from service.common import documents
from service.compile import work
from service.compile.job import PRIORITIES, JobSummary, Priority

TASK_NAME = "compile"
WORKERS = f"{PREFIX}:workers"
SILENCE_SECONDS = 5
"""How long after its last heartbeat a worker still counts as present."""


class Heartbeat(BaseModel):
    """A worker node's heartbeat."""

    version: Literal[1] = 1
    compiler: str
    workers: int
    running: list[str]
    tasks: list[JobSummary] = []
    heard: float
    """By Redis's clock."""


class JobEnded(BaseModel):
    """The news that a compile has ended. It may get lost, so whoever waits for it also polls."""

    key: str
    failure: Failure | None = None


def dockets(store: RedisStore) -> dict[Priority, Docket]:
    # Results go to the cache, so pydocket need keep nothing of a task that has ended.
    return {
        priority: Docket(f"{PREFIX}:queue:{work.COMPILER}:{priority}", store.url, execution_ttl=timedelta(0))
        for priority in PRIORITIES
    }


def channel(store: RedisStore) -> str:
    """The channel's name. Channels span a server's databases, so it has the database's number."""
    return f"{PREFIX}:endings:{store.redis.connection_pool.connection_kwargs.get('db', 0)}"


def attempts(key: str) -> str:
    """Exists while a compile is wanted, and counts the attempts at it."""
    return f"{PREFIX}:order:{key}"


def claim(key: str) -> str:
    """The lock of the worker that compiles a key. A key that was promoted is in both queues."""
    return f"{PREFIX}:claim:{key}"


def module(key: str) -> str:
    """The blob with the canonical module, which can be too large for a queue's entry."""
    return f"module:{key}"


async def heartbeats(store: RedisStore) -> dict[str, Heartbeat]:
    """The live worker nodes, by name."""
    (now, _), stored = await store.send(("TIME",), ("HGETALL", WORKERS))
    live, stale = {}, []
    for name, document in stored.items():
        heartbeat = documents.read(Heartbeat, document)
        if heartbeat and heartbeat.heard >= now - SILENCE_SECONDS:
            live[name.decode()] = heartbeat
        elif not documents.is_newer(Heartbeat, document):
            stale.append(name)
    if stale:
        await store.send(("HDEL", WORKERS, *stale))
    return live
