"""The messages that API nodes and worker nodes exchange through Redis. All of them are JSON."""

from typing import Literal

from pydantic import BaseModel, Field

from service.cache.failures import Failure
from service.cache.stores.redis import PREFIX, RedisStore
from service.common import documents
from service.compile.job import JobSummary

WORKERS = f"{PREFIX}:workers"
"""The hash of heartbeats, by the name of the worker node."""
SILENCE_SECONDS = 5
"""A worker node counts as alive for this long after its last heartbeat."""


class Order(BaseModel):
    """What a worker needs to know of a job, besides its key and its module."""

    version: Literal[1] = 1
    name: str = Field(max_length=1024)
    target: str
    options: dict[str, bool]
    request_id: str = Field(pattern=r"^[\w.:-]{0,64}$")
    created: float


class Heartbeat(BaseModel):
    """What a worker node regularly reports about itself. It is not signed, since it only informs."""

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


ENDING = "ending"
"""The subject of a JobEnded's signature."""


def order_subject(key: str) -> str:
    return f"order {key}"


def channel(store: RedisStore) -> str:
    """Return the channel for JobEnded. Its name has the database's number, since a Redis's databases share channels."""
    return f"{PREFIX}:endings:{store.link.address.database}"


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
