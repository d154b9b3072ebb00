"""Turns what a worker node finds on the board into a job that it can safely compile and sign.

A job that a trusted key has signed comes from an API node, whose parser has verified the module. Any other may come
from an API node that has no key, or from anyone who can write to Redis. Its module must hash to its key, and must come
through the parser unchanged. Such a job can then only make the entry that a client's request would make.
"""

import asyncio
import logging
from functools import partial

import zstandard

from emitters import fingerprint
from emitters.options import Options
from hlokiln.errors import CompileFailed, ServiceUnavailable
from service.cache import compression
from service.cache.stores.redis import RedisStore
from service.cache.stores.signed import blob_subject
from service.common import documents
from service.common.concurrency import sized_call
from service.common.keys import NO_KEYS
from service.compile import work
from service.compile.fleet import board, protocol
from service.compile.job import CompileJob
from service.compile.runner import JobRunner
from service.observe import logs

_log = logging.getLogger(__name__)

UNSIGNED_MODULE_BYTES = 64 << 20
_NOT_SIGNED = "the job is not signed by a key that the worker trusts"


async def read_job(taken: board.Taken, store: RedisStore, runner: JobRunner, signed_only: bool) -> CompileJob | None:
    """Return the job, or None if a part of it is lost or was changed. Its API node then posts it again."""
    order = documents.read(protocol.Order, taken.order)
    if order is None or order.target == "host":
        return None
    is_trusted = runner.keys.verified(protocol.order_subject(taken.key), taken.order) is not None
    if signed_only and not is_trusted:
        raise ServiceUnavailable(f"{_NOT_SIGNED} (--signed-jobs-only)")
    name = board.module(taken.key)
    stored = await store.blob(name) or b""
    keys, limit = (runner.keys, None) if is_trusted else (NO_KEYS, UNSIGNED_MODULE_BYTES)
    packed = await sized_call(len(stored), partial(keys.verified, blob_subject(name), stored))
    try:
        canonical = await asyncio.to_thread(compression.decompress, packed or b"", limit)
    except zstandard.ZstdError:
        return None
    except OverflowError:
        raise ServiceUnavailable(f"{_NOT_SIGNED}, so its module may have only {limit} bytes") from None
    job = CompileJob(taken.key, order.name, canonical, order.target, Options.parse(order.options))
    if not is_trusted:
        if await sized_call(len(canonical), partial(fingerprint.key, canonical, job.target, job.options)) != job.key:
            return None
        await _vet(job, runner)
    logs.REQUEST_ID.set(order.request_id)
    return job


async def _vet(job: CompileJob, runner: JobRunner) -> None:
    try:
        async with runner.slots.acquire(lambda: True):
            if await runner.pool.run(job.key, work.comes_through_parser, job):
                return
    except CompileFailed as error:
        _log.warning("could not check the job %s: %s", job.key, error)
    raise ServiceUnavailable(f"{_NOT_SIGNED}, and its module is not what the parser makes of it")
