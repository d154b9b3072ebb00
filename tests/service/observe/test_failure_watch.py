"""How a node records requests that fail again and again."""

import pytest

from service.cache.cache import Cache
from service.cache.stores import sqlite
from service.observe import journal, logs
from service.observe.failure_watch import FailureWatch
from service.observe.metrics import Metrics

pytestmark = pytest.mark.anyio


async def test_retries_share_a_note_that_counts_them_all(tmp_path):
    cache = Cache(sqlite.open_namespaces(tmp_path), 0)
    watch = FailureWatch(cache, Metrics(cache))
    for number, cause in enumerate(["once", *["again"] * 1000]):
        logs.REQUEST_ID.set(str(number))
        watch.note("m", "sm_90", "urn:hlokiln:invalid-module", cause)
    await watch.close()
    assert (await cache.counters())["failures"] == 1001
    *again, once = await journal.FAILURES.latest(cache)
    assert (once.cause, once.kind, once.count, once.request_ids) == ("once", "invalid-module", 1, ["0"])
    assert (len(again) < 9, sum(note.count for note in again)) == (True, 1000)
    assert again[0].merged_with(again[1]).request_ids == [str(number) for number in range(1000, 980, -1)]
    await cache.close()
    await cache.store.close()
