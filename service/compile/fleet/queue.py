"""An API node's side of the fleet's queue: placing orders, and waiting for them."""

import asyncio
import time
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict

from docket import Execution

from hlokiln.errors import ServiceUnavailable
from service.cache import failures
from service.cache.cache import Cache
from service.cache.stores.redis import PREFIX, REPLY_SECONDS, RedisStore, translated_errors
from service.common.concurrency import Flights, repeat
from service.common.settings import Settings
from service.compile import work
from service.compile.fleet import board
from service.compile.fleet.worker import FleetWorker
from service.compile.queue import PRIORITIES, CompileQueue, Load, Outcome, Priority, Progress, Ticket, WorkerNode
from service.compile.runner import Builder, Task
from service.observe import logs

_POLL_SECONDS = 2
_POLLS_A_SECOND = 10  # For all orders together, so that a long queue does not slow the node's hits.
_ORDER_SECONDS = 24 * 3600
_CONCURRENT_ADDS = 16  # pydocket's pool fails, rather than waits, past 100 connections.


class FleetQueue(CompileQueue):
    def __init__(self, settings: Settings, store: RedisStore, cache: Cache, builder: Builder) -> None:
        super().__init__(cache, settings.max_queue)
        self._store = store
        self._patience = settings.worker_wait_seconds
        self._dockets = board.dockets(store)
        self._worker = FleetWorker(settings, store, cache, builder) if settings.workers else None
        self._adding = asyncio.Semaphore(_CONCURRENT_ADDS)
        self._listener: Flights[None] = Flights()
        self._opened = AsyncExitStack()

    async def start(self) -> None:
        for docket in self._dockets.values():
            await self._opened.enter_async_context(docket)
            docket.register(_stand_in, [board.TASK])
        self._listener.start("endings", lambda: repeat(self._listen, 0.5))
        if self._worker:
            self._worker.start()

    async def close(self) -> None:
        await super().close()
        await self._listener.close()
        if self._worker:
            await self._worker.close()
        await self._opened.aclose()

    async def load(self) -> Load:
        presences = await self._presences()
        lengths = await self._store.send(*(("XLEN", self._dockets[each].stream_key) for each in PRIORITIES))
        running = sum(len(presence.running) for presence in presences)
        # A stream keeps a task until it ends. Heartbeats say how many run, and the interactive ones run first.
        waiting, unplaced = {}, running
        for priority, length in zip(PRIORITIES, lengths):
            waiting[priority], unplaced = max(length - unplaced, 0), max(unplaced - length, 0)
        return Load(sum(presence.workers for presence in presences), running - unplaced, waiting)

    async def workers(self) -> list[WorkerNode]:
        presences = sorted((await board.presences(self._store)).items())
        return [WorkerNode(name, each.compiler, each.workers, each.tasks) for name, each in presences]

    async def waiting(self, priority: Priority, count: int) -> list[Task]:
        docket, running = self._dockets[priority], {key for each in await self._presences() for key in each.running}
        # pydocket's own snapshot would make a round trip for each of a thousand tasks.
        (messages,) = await self._store.send(("XRANGE", docket.stream_key, "-", "+", "COUNT", count + len(running)))
        executions = [await Execution.from_message(docket, message, sync=False) for _, message in messages]
        tasks = [Task(each.args[0], each.args[1], each.args[2], each.when.timestamp()) for each in executions]
        return [task for task in tasks if task.key not in running][:count]

    async def progress(self, key: str) -> Progress | None:
        claimed, ordered = await self._store.send(("EXISTS", board.claim(key)), ("EXISTS", board.order(key)))
        return "running" if claimed else "queued" if ordered else None

    async def _compile(self, ticket: Ticket) -> Outcome:
        key, placed, attended = ticket.order.key, False, time.monotonic()
        if not await self.progress(key):
            await self.check_room(ticket.priority)
        # Placing an order twice does no harm, and doing so on every round makes up for whatever Redis has lost.
        while True:
            ticket.news.clear()
            placed |= await self._place(ticket)
            with suppress(TimeoutError):
                await asyncio.wait_for(ticket.news.wait(), max(_POLL_SECONDS, len(self._tickets) / _POLLS_A_SECOND))
            if entry := await self._cache.get(key):
                return Outcome(entry, "miss" if placed else "joined")
            if ticket.failure:
                raise ticket.failure.error()
            await failures.raise_remembered(self._store, key)
            if await self._presences():
                attended = time.monotonic()
            elif time.monotonic() - attended > self._patience:
                raise ServiceUnavailable("the fleet has no compile workers of this node's compiler version")

    async def _presences(self) -> list[board.Presence]:
        """The worker nodes that can take this node's orders."""
        return [each for each in (await board.presences(self._store)).values() if each.compiler == work.COMPILER]

    async def _place(self, ticket: Ticket) -> bool:
        """See that the order is in the queue, and say whether this call was the first in the fleet to ask."""
        order = ticket.order
        first, has_module = await self._store.send(
            ("SET", board.order(order.key), 0, "NX", "EX", _ORDER_SECONDS),
            ("EXISTS", f"{PREFIX}:blob:{board.module(order.key)}"),
        )
        # A worker stores the entry before it removes the order, so a compile that has just ended is seen here.
        if first and await self._store.present([order.key]):
            await self._store.send(("UNLINK", board.order(order.key)))
            ticket.news.set()
            return False
        try:
            if not has_module:
                await self._cache.keep_module(board.module(order.key), order.canonical, _ORDER_SECONDS)
            with translated_errors():
                async with self._adding, asyncio.timeout(REPLY_SECONDS):
                    add = self._dockets[ticket.priority].add(board.TASK, key=order.key)
                    await add(order.key, order.name, order.target, asdict(order.options), logs.REQUEST_ID.get())
        except ServiceUnavailable:
            if first:
                await self._store.send(("UNLINK", board.order(order.key)))
            raise
        return bool(first)

    async def _listen(self) -> None:
        with translated_errors():
            async with self._store.redis.pubsub(ignore_subscribe_messages=True) as channel:
                await channel.subscribe(board.endings(self._store))
                while True:
                    if message := await channel.get_message(timeout=_POLL_SECONDS):
                        ending = board.Ending.model_validate_json(message["data"])
                        if ticket := self._tickets.get(ending.key):
                            ticket.failure = ending.failure
                            ticket.news.set()


async def _stand_in(*arguments: object) -> None:
    """pydocket adds only tasks that it has a function for, though only workers call it."""
