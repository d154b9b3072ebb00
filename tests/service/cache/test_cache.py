"""The cache, on top of each store."""

import pytest
import zstandard

from hlokiln.errors import ServiceUnavailable
from service.cache.cache import Cache
from service.cache.stores.base import Changes, StoredEntry
from tests.service.cache.support import EMPTY, KEY, OTHER_KEY, entry, open_namespaces

pytestmark = pytest.mark.anyio


async def test_closing_the_cache_writes_what_was_waiting(namespaces):
    cache = Cache(namespaces, 1 << 20)
    await cache.put(entry(KEY))
    cache.alias("digest", KEY)
    cache.count("hits")
    await cache.close()
    later = Cache(namespaces, 1 << 20)
    assert (await later.find("digest")).record == entry(KEY).record
    assert (await later.counters())["hits"] == 1


async def test_a_damaged_entry_is_dropped(namespaces):
    record, data = entry(KEY).record.model_dump_json().encode(), bytes(entry(KEY).artifact)
    for damaged in [
        StoredEntry(record, zstandard.compress(data[:-1] + b"!")),
        StoredEntry(record, zstandard.compress(data[:-1])),
        StoredEntry(record, zstandard.compress(data)[:-1]),
        StoredEntry(record, b"noise"),
        StoredEntry(record, zstandard.compress(bytes(entry(OTHER_KEY).artifact))),
        StoredEntry(record[:-1], zstandard.compress(data)),
    ]:
        await namespaces.write(Changes(entries={KEY: damaged}))
        assert await Cache(namespaces, 1 << 20).get(KEY) is None
        assert await namespaces.counters() == EMPTY


async def test_a_record_may_gain_fields(namespaces):
    record = entry(KEY).record.model_dump_json().encode()[:-1] + b', "added_later": 1}'
    await namespaces.write(Changes(entries={KEY: StoredEntry(record, zstandard.compress(bytes(entry(KEY).artifact)))}))
    assert (await Cache(namespaces, 1 << 20).get(KEY)).record.name == "m"


async def test_counts_outlast_an_outage(redis, tmp_path):
    namespaces = open_namespaces(tmp_path, redis.url)
    cache = Cache(namespaces, 1 << 20)
    redis.stop()
    cache.count("hits")
    with pytest.raises(ServiceUnavailable):
        await cache.counters()
    redis.start()
    assert (await cache.counters())["hits"] == 1
    await cache.close()
    await namespaces.close()
