"""The job board in Redis, where API nodes post jobs and worker nodes take them. Its atomic steps are in board.lua.

A job waits in the sorted set of its priority until a worker node takes it on a lease. The node renews the lease while
it works, so the job of a dead node is soon taken again. The board holds only plain data, and does not check it.

The board's name contains the compiler's fingerprint and the version of its layout. So a worker gets only jobs whose
key, target and options its own compiler knows, in a form that it can read.
"""

from importlib.resources import files
from typing import Any, NamedTuple

from service.cache.stores.redis import PREFIX, RedisStore
from service.compile import work
from service.compile.job import PRIORITIES, Priority, Progress

JOB_SECONDS = 24 * 3600
"""How long Redis keeps a job that no worker takes."""
LEASE_SECONDS = 3

_NAME = f"{PREFIX}:queue:{work.COMPILER}:v2"
_STEPS = files(__package__).joinpath("board.lua").read_text()
_BELL_SECONDS = 0.5


class Taken(NamedTuple):
    key: str
    order: bytes
    attempt: int
    """How many times the job has been taken, including this one."""


class Board:
    """The jobs of this node's compiler. A job's `order:` and `claim:` keys are where every release looks for them."""

    def __init__(self, store: RedisStore) -> None:
        self._store = store

    async def reserve(self, key: str) -> tuple[bool, bool]:
        """Mark a job as queued. Return whether it was not marked yet, and whether its module is stored."""
        is_first, has_module = await self._store.send(
            ("SET", f"{PREFIX}:order:{key}", 0, "NX", "EX", JOB_SECONDS), ("EXISTS", f"{PREFIX}:blob:{module(key)}")
        )
        return bool(is_first), bool(has_module)

    async def add(self, key: str, order: bytes, priority: Priority) -> None:
        """Post a job, unless it is posted already. Its priority can only rise."""
        await self._step("add", key, order, priority, JOB_SECONDS)

    async def take(self, holder: str) -> Taken | None:
        """Lease the next job. If there is none, wait a moment for one to be posted, and return None."""
        if taken := await self._step("take", holder, LEASE_SECONDS):
            key, order, attempt = taken
            return Taken(key.decode(errors="replace"), order, attempt)
        await self._store.send(("BLPOP", f"{_NAME}:bell", _BELL_SECONDS))
        return None

    async def renew(self, key: str, holder: str) -> None:
        await self._step("renew", key, holder, LEASE_SECONDS)

    async def remove(self, key: str) -> None:
        """Remove a job and its module."""
        await self._step("remove", key)

    async def count(self) -> tuple[int, dict[Priority, int]]:
        """Return the number of running jobs, and of waiting jobs at each priority."""
        running, *waiting = await self._step("count")
        return running, dict(zip(PRIORITIES, waiting))

    async def waiting(self, priority: Priority, count: int) -> dict[str, bytes]:
        """Return the orders of the first `count` jobs that wait at this priority, by key."""
        return {key.decode(errors="replace"): order for key, order in await self._step("list", priority, count)}

    async def progress(self, key: str) -> Progress | None:
        claimed, queued = await self._store.send(*(("EXISTS", f"{PREFIX}:{kind}:{key}") for kind in ("claim", "order")))
        return "running" if claimed else "queued" if queued else None

    async def _step(self, step: str, *arguments: str | bytes | int) -> Any:
        return await self._store.run_script(_STEPS, _NAME, PREFIX, step, *arguments)


def module(key: str) -> str:
    """Return the name of the blob that holds a job's canonical module, which can be too large for an order."""
    return f"module:{key}"
