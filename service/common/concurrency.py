"""Small tools for the event loop."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any, Generic, NoReturn, TypeVar

from hlokiln.errors import ServiceUnavailable

_log = logging.getLogger(__name__)

Result = TypeVar("Result")

_INLINE_BYTES = 256 << 10  # Hashing this much takes about as long as a trip to a thread and back.


async def sized_call(size: int, function: Callable[[], Result]) -> Result:
    """Call a function that takes time in proportion to `size` bytes: in a thread, unless that is slower."""
    return function() if size <= _INLINE_BYTES else await asyncio.to_thread(function)


class SharedTasks(Generic[Result]):
    """Work in flight, by name. Whoever asks for a name that is in flight shares its result."""

    def __init__(self) -> None:
        self._tasks: dict[str, asyncio.Task[Result]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._tasks

    def __len__(self) -> int:
        return len(self._tasks)

    def start(self, name: str, work: Callable[[], Coroutine[Any, Any, Result]]) -> asyncio.Task[Result]:
        async def fly() -> Result:
            try:
                return await work()
            finally:
                del self._tasks[name]  # Not in a callback, which would leave a moment to join work that has ended.

        if name not in self._tasks:
            self._tasks[name] = asyncio.create_task(fly())
        return self._tasks[name]

    async def share(self, name: str, work: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
        """The work's result. A caller that gives up does not cancel the work for the others."""
        return await asyncio.shield(self.start(name, work))

    async def close(self, seconds: float = 0) -> None:
        """Give the work so many seconds to finish, and cancel the rest."""
        tasks = list(self._tasks.values())
        if tasks:
            await asyncio.wait(tasks, timeout=seconds)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class PrioritySemaphore:
    """Lets so many callers work at once. Of those that wait, the urgent ones go first."""

    def __init__(self, size: int) -> None:
        self._free = size
        self._waiting: dict[asyncio.Future[None], Callable[[], bool]] = {}

    @asynccontextmanager
    async def acquire(self, is_urgent: Callable[[], bool]) -> AsyncIterator[None]:
        """Urgency is a function, since it can change during the wait."""
        turn = asyncio.get_running_loop().create_future()
        self._waiting[turn] = is_urgent
        self._hand_out()
        try:
            await asyncio.shield(turn)
            yield
        finally:
            if self._waiting.pop(turn, None) is None:
                self._free += 1
                self._hand_out()

    def _hand_out(self) -> None:
        if self._free and self._waiting:
            urgent = (turn for turn, is_urgent in self._waiting.items() if is_urgent())
            turn = next(urgent, next(iter(self._waiting)))
            del self._waiting[turn]
            self._free -= 1
            turn.set_result(None)


async def repeat(work: Callable[[], Awaitable[object]], seconds: float) -> NoReturn:
    """Do the work now and after each pause, whatever becomes of it. Requests report an outage, so this does not."""
    while True:
        try:
            await work()
        except ServiceUnavailable as error:
            _log.debug("background work must wait: %s", error)
        except Exception:
            _log.exception("background work met a bug")
        await asyncio.sleep(seconds)
