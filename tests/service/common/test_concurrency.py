"""Closing a group of tasks ends them all."""

import asyncio
import contextlib

from service.common import concurrency


def test_closing_ends_a_task_that_loses_its_first_cancellation(monkeypatch):
    monkeypatch.setattr(concurrency, "_CLEANUP_SECONDS", 0.01)

    async def swallow_one_cancellation():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.sleep(30)

    async def start_and_close():
        tasks = concurrency.SharedTasks()
        task = tasks.start("stubborn", swallow_one_cancellation)
        await tasks.close()
        return task.cancelled(), len(tasks)

    assert asyncio.run(start_and_close()) == (True, 0)
