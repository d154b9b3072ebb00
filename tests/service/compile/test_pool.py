"""The worker pool, with functions that crash or run out of memory more reliably than any module would."""

import asyncio
import multiprocessing
import operator
import os
import signal
import time

import pytest

from hlokiln.errors import CompileFailed
from service.compile.pool import WorkerPool

pytestmark = pytest.mark.anyio


@pytest.fixture
async def pool():
    multiprocessing.set_forkserver_preload([__name__])
    started = WorkerPool("test", 2, os.getpid, seconds=60, memory_bytes=1 << 28)
    started.start()
    yield started
    await started.close()


def die_once(marker):
    if not marker.exists():
        marker.touch()
        signal.raise_signal(signal.SIGKILL)
    return "survived"


def wait_until_exists(marker):
    while not marker.exists():
        time.sleep(0.01)
    return "undisturbed"


async def test_a_job_that_kills_its_workers_fails_alone(pool, tmp_path):
    bystander = asyncio.create_task(pool.run("bystander", wait_until_exists, tmp_path / "go"))
    assert await pool.run("unlucky", die_once, tmp_path / "died") == "survived"
    with pytest.raises(CompileFailed, match=r"2 test workers died on this module \(Killed\)"):
        await pool.run("deadly", signal.raise_signal, signal.SIGKILL)
    (tmp_path / "go").touch()
    assert await bystander == "undisturbed"
    assert (pool.waiting, pool.running) == (0, [])


async def test_a_job_past_the_memory_limit_fails_alone(pool):
    with pytest.raises(CompileFailed, match=f"limit of {1 << 28} bytes"):
        await pool.run("greedy", bytearray, 1 << 29)
    assert len(await pool.run("modest", bytearray, 1 << 20)) == 1 << 20


async def test_an_exception_reaches_the_caller_and_spares_the_worker(pool):
    while not pool.warm:
        await asyncio.sleep(0.01)
    process = await pool.run("who", operator.call, os.getpid)
    with pytest.raises(ValueError, match="invalid literal"):
        await pool.run("bad", int, "x")
    assert await pool.run("who", operator.call, os.getpid) == process
