"""The messages and Redis keys through which API nodes and worker nodes communicate.

A queue's name contains the compiler's fingerprint and the version of its messages. So a worker gets only jobs whose
key, target and options its own compiler knows, in a form that it can read.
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
"""The one pydocket task. Its arguments are a job's key, name, target and options, and the id of the request.

pydocket pickles them, so they must be built-in types: a class would tie the message to that class's import path.
"""
_MESSAGE_VERSION = 1  # Raise this whenever those arguments change.
WORKERS = f"{PREFIX}:workers"
"""The hash of heartbeats, by the name of the worker node."""
SILENCE_SECONDS = 5
"""A worker node counts as alive for this long after its last heartbeat."""


class Heartbeat(BaseModel):
    """What a worker node regularly reports about itself."""

    version: Literal[1] = 1
    compiler: str
    workers: int
    running: list[str]
    """The labels of what its processes are running. A job's label is its key."""
    tasks: list[JobSummary] = []
    """The running jobs, for the dashboard."""
    heard: float
    """When the heartbeat was sent, by Redis's clock."""


class JobEnded(BaseModel):
    """The announcement that a job has ended. Redis may drop it, so a node that waits for a job also polls."""

    key: str
    failure: Failure | None = None


def dockets(store: RedisStore) -> dict[Priority, Docket]:
    """Return pydocket's queue for each priority."""
    # Results go to the cache, so pydocket need not keep anything about a finished job.
    prefix = f"{PREFIX}:queue:{work.COMPILER}:v{_MESSAGE_VERSION}"
    return {each: Docket(f"{prefix}:{each}", store.url, execution_ttl=timedelta(0)) for each in PRIORITIES}


def channel(store: RedisStore) -> str:
    """Return the channel for JobEnded. Its name has the database's number, since a Redis's databases share channels."""
    return f"{PREFIX}:endings:{store.redis.connection_pool.connection_kwargs.get('db', 0)}"


def attempts(key: str) -> str:
    """Return the Redis key that counts the attempts at a job. It exists from when the job is queued until it ends."""
    return f"{PREFIX}:order:{key}"


def claim(key: str) -> str:
    """Return the Redis key of the lock that a worker holds during a job. A promoted job is in both queues."""
    return f"{PREFIX}:claim:{key}"


def module(key: str) -> str:
    """Return the name of the blob that holds a job's canonical module, which can be too large for a queue message."""
    return f"module:{key}"


async def heartbeats(store: RedisStore) -> dict[str, Heartbeat]:
    """Return the heartbeats of the live worker nodes by name, and delete those that are stale or damaged."""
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
