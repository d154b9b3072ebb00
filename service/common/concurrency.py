"""Helpers for asyncio: sharing work between callers, limiting it, repeating it, and keeping it off the event loop."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any, Generic, NoReturn, TypeVar

from hlokiln.errors import ServiceUnavailable

_log = logging.getLogger(__name__)

Result = TypeVar("Result")

_CLEANUP_SECONDS = 3.0  # A cancelled task has this long to end before it is cancelled again.
_INLINE_BYTES = 256 << 10  # Hashing this many bytes takes about as long as handing the work to a thread.


async def sized_call(size: int, function: Callable[[], Result]) -> Result:
    """Call a function whose time grows with `size`, in bytes. A large call runs in a thread, and a small one inline."""
    return function() if size <= _INLINE_BYTES else await asyncio.to_thread(function)


class SharedTasks(Generic[Result]):
    """Running asyncio tasks, by name. A caller that names a task that is still running shares it."""

    def __init__(self) -> None:
        self._tasks: dict[str, asyncio.Task[Result]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._tasks

    def __len__(self) -> int:
        return len(self._tasks)

    def start(self, name: str, work: Callable[[], Coroutine[Any, Any, Result]]) -> asyncio.Task[Result]:
        """Return the running task of this name, first starting it from `work` if there is none."""

        async def run_and_forget() -> Result:
            try:
                return await work()
            finally:
                # A done callback would run later, and a caller could meanwhile join a task that has ended.
                del self._tasks[name]

        if name not in self._tasks:
            self._tasks[name] = asyncio.create_task(run_and_forget())
        return self._tasks[name]

    async def share(self, name: str, work: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
        """Start or join a task, and return its result. Cancelling a caller does not cancel the shared task."""
        return await asyncio.shield(self.start(name, work))

    def cancel(self) -> None:
        """Ask the tasks to stop, without waiting for them."""
        for task in self._tasks.values():
            task.cancel()

    async def close(self, seconds: float = 0) -> None:
        """Wait up to `seconds` for the tasks to finish, and then cancel those that remain, until they have ended.

        One cancellation can be lost. Python 3.11's `wait_for`, which redis-py uses, drops one that arrives just as the
        awaited operation finishes.
        """
        tasks = list(self._tasks.values())
        while tasks and (remaining := (await asyncio.wait(tasks, timeout=seconds))[1]):
            for task in remaining:
                task.cancel()
            seconds = _CLEANUP_SECONDS
        await asyncio.gather(*tasks, return_exceptions=True)


class PrioritySemaphore:
    """A semaphore that serves urgent waiters before the others, and otherwise serves them in order of arrival."""

    def __init__(self, size: int) -> None:
        self._free = size
        self._waiting: dict[asyncio.Future[None], Callable[[], bool]] = {}

    @asynccontextmanager
    async def acquire(self, is_urgent: Callable[[], bool]) -> AsyncIterator[None]:
        """Hold one slot. `is_urgent` is a function because a waiter can become urgent while it waits."""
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
    """Run `work` for ever, pausing `seconds` between runs.

    An exception never ends the loop. An outage of the store is logged only at debug level, because the requests that it
    fails already report it.
    """
    while True:
        try:
            await work()
        except ServiceUnavailable as error:
            _log.debug("a background task found the store unavailable: %s", error)
        except Exception:
            _log.exception("a background task failed because of a bug")
        await asyncio.sleep(seconds)
