"""Searching a store that has changed many times, and the names of an entry's twins."""

import json
import random
import shutil
import sqlite3
from collections import Counter
from pathlib import Path

import pytest

from service.cache.stores.base import TWINS_PER_KEY, Changes, Selection, StoredEntry
from tests.service.cache.support import KEY, OTHER_KEY, open_namespaces
from tests.service.harness import RedisServer

RELEASED = Path(__file__).parent / "released"

pytestmark = pytest.mark.anyio


def named(name, size=1, namespace=1):
    return StoredEntry(json.dumps({"name": name, "target": "sm_90"}).encode(), b"x" * size, namespace)


async def found(store, search):
    return [(row.key, row.twins) for row in (await store.browse(Selection(search), 0, 9)).entries]


async def test_a_search_follows_removals_replacements_and_hits(store):
    rng, names, hits = random.Random(0), {}, Counter()
    for added, removed in [(600, 80), (40, 20), (90, 0)]:  # In Redis, these cross a page of names and reuse rows.
        keys = [rng.randbytes(32).hex() for _ in range(added)] + list(names)[:5]
        batch = {key: f"{rng.choice('xyz')}ÿ\n{rng.randrange(10**6)}" for key in keys}
        await store.write(Changes({key: named(name) for key, name in batch.items()}))
        names, hits = names | batch, Counter({key: count for key, count in hits.items() if key not in batch})
        for key in rng.sample(sorted(names), removed):
            await store.delete(key)
            del names[key]
        uses = Counter({key: rng.randrange(1, 99) for key in rng.sample(sorted(names), 50)})
        await store.write(Changes(uses=uses))
        hits += uses

        matching = [key for key in names if names[key].startswith("y")]
        for sort, values in [("name", names), ("hits", hits)]:
            page = await store.browse(Selection("Yÿ\n", sort=sort), 5, 30)
            assert page.total == len(matching)
            assert [values[row.key] for row in page.entries] == sorted(map(values.__getitem__, matching))[::-1][5:35]
        assert (await store.browse(Selection(target="sm_90"), 0, 1)).total == len(names)
        assert await found(store, matching[-1]) == [(matching[-1], [])]


@pytest.mark.parametrize("namespace", [1, 2])
async def test_an_entry_is_found_by_its_latest_twins_until_it_is_removed(namespaces, namespace):
    await namespaces.write(Changes({KEY: named("original", namespace=namespace)}))
    await namespaces.write(Changes(twins=[(KEY, "Straße"), (KEY, "copy"), (KEY, "Straße"), (OTHER_KEY, "copy")]))
    await namespaces.write(Changes({KEY: named("original", size=2, namespace=namespace)}))
    for search in ("STRASSE", "copy", "origin"):
        assert await found(namespaces, search) == [(KEY, ["copy", "Straße"])]
    assert await found(namespaces, "originalcopy") == []

    more = [f"more_{number}" for number in range(TWINS_PER_KEY - 1)]
    await namespaces.write(Changes(twins=[(KEY, name) for name in more]))
    assert [await found(namespaces, search) for search in ("copy", "more")] == [[], [(KEY, ["Straße", *more])]]
    await namespaces.delete(KEY)
    await namespaces.write(Changes({key: named("original", namespace=namespace) for key in (KEY, OTHER_KEY)}))
    assert [await found(namespaces, search) for search in ("copy", "more")] == [[], []]


async def test_a_release_that_knows_no_twins_removes_them_with_their_entry(tmp_path):
    store = open_namespaces(tmp_path, None)
    await store.write(Changes({KEY: named("original")}, twins=[(KEY, "copy")]))
    await store.close()
    database = sqlite3.connect(tmp_path / "cache.sqlite3")
    assert database.execute("SELECT name FROM twins_v1").fetchall() == [("copy",)]
    database.execute("DELETE FROM entries WHERE key = ?", (KEY,))
    assert database.execute("SELECT name FROM twins_v1").fetchall() == []
    database.close()


async def test_a_full_redis_can_be_searched_although_its_columns_have_yet_to_be_built(redis):
    store = open_namespaces(None, redis.url)
    await store.write(Changes({KEY: named("original")}, twins=[(KEY, "copy")]))
    redis.client.delete(*redis.client.keys("*:columns:*"))
    redis.client.config_set("maxmemory", 1)
    assert await found(store, "copy") == [(KEY, ["copy"])]
    await store.close()


@pytest.mark.parametrize("kind", ["sqlite", "redis"])
async def test_version_1_of_the_twins_and_the_columns_is_read_whole(kind, tmp_path):
    """The fixtures have two entries, and in Redis the free row of a third."""
    shutil.copy(RELEASED / "twins-1.sqlite3", tmp_path / "cache.sqlite3")
    shutil.copy(RELEASED / "twins-1.rdb", tmp_path / "dump.rdb")
    with RedisServer(tmp_path) as redis:
        store = open_namespaces(tmp_path, redis.url if kind == "redis" else None)
        assert await found(store, "strasse") == [(KEY, ["Copy", "Straße"])]
        await store.write(Changes({"d" * 64: named("newcomer", size=99)}))
        page = await store.browse(Selection("o", target="sm_90", sort="size"), 0, 9)
        assert [(row.key[0], row.hits) for row in page.entries] == [("d", 0), ("a", 0), ("b", 3)]
        await store.close()
