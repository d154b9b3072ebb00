"""The compile queue: from an order to its entry, compiling each key once however many ask for it."""

import asyncio
import logging
import socket
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from hlokiln.errors import QueueFull, ServiceUnavailable
from service.cache import failures
from service.cache.cache import Cache, Entry
from service.common.concurrency import Flights
from service.compile import work
from service.compile.runner import Builder, Task

_log = logging.getLogger(__name__)

Priority = Literal["interactive", "warming"]
PRIORITIES: tuple[Priority, ...] = ("interactive", "warming")
Progress = Literal["queued", "running"]


@dataclass(frozen=True)
class Outcome:
    entry: Entry
    cache: Literal["miss", "hit", "joined"]

    @property
    def why(self) -> list[str]:
        return [] if self.cache == "hit" else self.entry.record.why

    def shared(self) -> "Outcome":
        """The outcome for a request that waited for this one."""
        return replace(self, cache="joined") if self.cache == "miss" else self


@dataclass
class Ticket:
    """An order that this node waits for. Its priority is the highest of those who asked."""

    order: work.Order
    priority: Priority
    news: asyncio.Event = field(default_factory=asyncio.Event)
    failure: failures.Failure | None = None
    since: float = field(default_factory=time.time)


class Load(NamedTuple):
    workers: int
    running: int
    waiting: dict[Priority, int]


class WorkerNode(NamedTuple):
    name: str
    compiler: str
    processes: int
    tasks: list[Task]


class CompileQueue(ABC):
    def __init__(self, cache: Cache, max_waiting: int) -> None:
        self._cache = cache
        self._max_waiting = max_waiting
        self._tickets: dict[str, Ticket] = {}
        self._orders: Flights[Outcome] = Flights()

    async def obtain(self, order: work.Order, priority: Priority) -> Outcome:
        joined = order.key in self._tickets
        ticket = self._tickets.setdefault(order.key, Ticket(order, priority))
        if priority == "interactive" != ticket.priority:
            ticket.priority = priority
            ticket.news.set()
        outcome = await self._orders.share(order.key, lambda: self._find_or_compile(ticket))
        return outcome.shared() if joined else outcome

    async def check_room(self, priority: Priority, promised: int = 0) -> None:
        """Raise unless one more job fits. `promised` counts jobs that were accepted but may not have arrived.

        Each priority has room of its own, so that warming cannot shut out a request that someone waits for.
        """
        load = await self.load()
        self._cache.gauge("queued", sum(load.waiting.values()))  # A burst can be over before the next sample.
        if max(load.waiting[priority] + load.running, promised) >= max(load.workers, 1) + self._max_waiting:
            raise QueueFull(f"the compile queue is full, at {self._max_waiting} waiting jobs")

    @abstractmethod
    async def start(self) -> None: ...

    async def close(self) -> None:
        await self._orders.close()

    @abstractmethod
    async def load(self) -> Load: ...

    @abstractmethod
    async def workers(self) -> list[WorkerNode]:
        """The live nodes that have workers, of any compiler version."""

    @abstractmethod
    async def waiting(self, priority: Priority, count: int) -> list[Task]:
        """The front of one priority's queue."""

    @abstractmethod
    async def progress(self, key: str) -> Progress | None:
        """How far the compile of a key has come, if one is under way."""

    @abstractmethod
    async def _compile(self, ticket: Ticket) -> Outcome: ...

    async def _find_or_compile(self, ticket: Ticket) -> Outcome:
        key = ticket.order.key
        try:
            # Looking is part of the flight. Otherwise a compile could end between the two, and run twice.
            if entry := await self._cache.get(key):
                return Outcome(entry, "hit")
            await failures.raise_remembered(self._cache.store, key)
            return await self._compile(ticket)
        finally:
            del self._tickets[key]


class LocalQueue(CompileQueue):
    """The embedded mode's queue, which is this process's memory."""

    def __init__(self, cache: Cache, max_waiting: int, builder: Builder) -> None:
        super().__init__(cache, max_waiting)
        self._builder = builder
        self._admitted: dict[str, Progress] = {}

    async def start(self) -> None:
        self._builder.pool.start()

    async def close(self) -> None:
        await super().close()
        await self._builder.pool.close()

    async def load(self) -> Load:
        queued = [ticket.priority for ticket in self._queued()]
        waiting = {priority: queued.count(priority) for priority in PRIORITIES}
        return Load(self._builder.pool.size, len(self._admitted) - len(queued), waiting)

    async def workers(self) -> list[WorkerNode]:
        size, tasks = self._builder.pool.size, list(self._builder.tasks.values())
        return [WorkerNode(socket.gethostname(), work.COMPILER, size, tasks)] if size else []

    async def waiting(self, priority: Priority, count: int) -> list[Task]:
        tickets = [ticket for ticket in self._queued() if ticket.priority == priority][:count]
        return [Task(each.order.key, each.order.name, each.order.target, each.since) for each in tickets]

    async def progress(self, key: str) -> Progress | None:
        return self._admitted.get(key)

    def _queued(self) -> list[Ticket]:
        return [self._tickets[key] for key, progress in self._admitted.items() if progress == "queued"]

    async def _compile(self, ticket: Ticket) -> Outcome:
        if not self._builder.pool.size:
            raise ServiceUnavailable("this node has no compile workers, and serves only what is cached")
        await self.check_room(ticket.priority)
        key = ticket.order.key
        self._admitted[key] = "queued"
        try:
            async with self._builder.turns.take(lambda: ticket.priority == "interactive"):
                self._admitted[key] = "running"
                entry = await self._builder.build(ticket.order)
        finally:
            del self._admitted[key]
        try:
            await self._cache.put(entry)
        except ServiceUnavailable as error:  # The request is still worth answering.
            _log.warning("could not store %s: %s", key, error)
        return Outcome(entry, "miss")
