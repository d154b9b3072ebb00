"""One suite for both stores."""

import asyncio
import itertools
import json
import random
import sqlite3
import time
from collections import Counter

import pytest

from hlokiln.errors import ServiceError
from hlokiln.names import EAGER_OPERATIONS
from service.cache.cache import Cache
from service.cache.stores.base import ALIASES_PER_KEY, HISTORY, JOURNAL_LENGTH, Changes, Selection, StoredEntry, slot
from service.cache.stores.redis import RedisStore
from tests.service.cache.support import EMPTY, KEY, open_namespaces

pytestmark = pytest.mark.anyio


async def test_an_empty_store_has_nothing(store):
    await store.ping()
    await store.write(Changes())
    assert [await store.entry(KEY), *await store.aliases([KEY]), await store.blob(KEY)] == [None] * 3
    assert (await store.counters(), await store.browse(Selection(), 0, 9), await store.pins()) == (
        EMPTY,
        ([], 0, 0),
        {},
    )


async def test_an_entry_of_any_size_replaces_the_one_before(store):
    for size in (12 << 20, (1 << 20) + 1, 1 << 20, 1):
        stored = StoredEntry(b"record %d" % size, random.Random(size).randbytes(size))
        await store.write(Changes(entries={KEY: stored}))
        assert await store.entry(KEY) == stored
    assert await store.counters() == {"artifacts": 1, "bytes": stored.size}


async def test_two_nodes_see_and_add_to_each_others_writes(store, location):
    other = open_namespaces(*location)
    await store.write(Changes({KEY: StoredEntry(b"r", b"a")}, {"digest": KEY}))
    await asyncio.gather(*(node.write(Changes(counts=Counter(hits=2))) for node in [store, other] * 100))
    assert (await other.entry(KEY), *await other.aliases(["digest"])) == (StoredEntry(b"r", b"a"), KEY)
    assert await other.counters() == {"hits": 400, "artifacts": 1, "bytes": 2}
    await other.close()


async def test_blobs_expire(store):
    large = random.Random(0).randbytes(3 << 20)
    await store.write_blob("kept", b"queued", 0.05)
    await store.write_blob("kept", large, None)
    await store.write_blob("dropped", b"queued", 0.05)
    await asyncio.sleep(0.1)
    await store.evict(0, 0)
    assert (await store.blob("kept"), await store.blob("dropped")) == (large, None)
    await store.delete_blob("kept")
    assert await store.blob("kept") is None


async def test_eviction_takes_the_least_recently_used_and_spares_pins(store):
    await store.write_pin("early", b"{}", ["a"])
    for key in "abcdef":
        await store.write(Changes({key: StoredEntry(b"r", b"x" * 9)}, {f"digest-{key}": key}))
    await store.write_pin("late", b"{}", ["a", "c"])
    await store.write(Changes(uses=Counter(b=3, absent=1)))
    assert [(each.key, each.hits, each.pinned) for each in (await store.browse(Selection(), 0, 2)).entries] == [
        ("b", 3, False),
        ("f", 0, False),
    ]
    assert await store.evict(60, 0) == []
    assert await store.evict(45, 0) == ["d", "e"]
    assert await store.aliases(["digest-d", "digest-f"]) == [None, "f"]
    assert await store.evict(0, 0) == ["f"]  # The last is spared the budget, but not its time to live.
    assert await store.evict(100, time.time()) == ["b"]
    await store.write_pin("late", None, [])
    assert await store.evict(100, time.time()) == ["c"]
    assert (await store.pins(), await store.present("abc")) == ({"early": b"{}"}, {"a"})
    assert [await store.delete("a"), await store.delete("a"), await store.counters()] == [True, False, EMPTY]


@pytest.mark.parametrize(
    "used_namespaces", [[1], [2], [1, 2], [1] * 7 + [2]], ids=["first", "second", "even", "uneven"]
)
async def test_every_selection_pages_through_its_entries_in_order(namespaces, used_namespaces):
    rng, rows = random.Random(0), []
    names = ["Straße", "STRASSE_2", "step", "step 1", "a%_[b]*", "x\0y", "aarch64", "", *[EAGER_OPERATIONS] * 3]
    for _ in range(40):
        key, name, target = rng.randbytes(32).hex(), rng.choice(names), rng.choice(["aarch64", "sm_90"])
        stored = StoredEntry(
            json.dumps({"name": name, "target": target}).encode(), b"x" * rng.randint(1, 5), rng.choice(used_namespaces)
        )
        hits = rng.randint(1, 4)
        await namespaces.write(Changes({key: stored}, uses=Counter({key: hits})))
        row = {"key": key, "name": name.casefold(), "target": target, "size": stored.size, "hits": hits}
        rows.append(row | {"used": len(rows)})
    await namespaces.delete(rows.pop(7)["key"])
    pinned = {row["key"] for row in rows[::3]}
    for namespace in namespaces.by_number.values():
        await namespace.write_pin("pin", b"{}", pinned)
    by_key = {row["key"]: row for row in rows}

    searches = ["", "strasse", "P 1", "%_[", "\0y", "aarch", "absent", rows[0]["key"][:9]]
    sorts = itertools.cycle(itertools.product(["name", "target", "size", "hits", "used"], [False, True]))
    filters = [("", "", False)] * 10 + [*itertools.product(searches, ["", "sm_90"], [False, True])]
    for ((search, target, only_pinned), (sort, descending)), folds in itertools.product(
        zip(filters, sorts), [False, True]
    ):
        selection = Selection(search, True, target, only_pinned, sort, descending, folds)
        expected = {
            row["key"]
            for row in rows
            if search.casefold() in row["name"] or row["key"].startswith(search)
            if target in ("", row["target"]) and (row["key"] in pinned or not only_pinned)
        }
        folded = {key for key in expected if folds and by_key[key]["name"] == EAGER_OPERATIONS}
        expected -= folded
        pages = [await namespaces.browse(selection, skip, 6) for skip in range(0, 48, 6)]
        found = [each.key for page in pages for each in page.entries]
        assert (sorted(found), {page.total for page in pages}) == (sorted(expected), {len(expected)}), selection
        assert {page.folded for page in pages} == {len(folded)}, selection
        values = [by_key[key][sort] for key in found]
        assert values == sorted(values, reverse=descending), selection
    assert (await namespaces.browse(Selection(rows[0]["key"][:9], by_key=False), 0, 9)).total == 0


async def test_the_namespaces_share_one_budget_and_one_order_of_eviction(namespaces):
    for key, namespace in zip("abcdefgh", [2, 1, 1, 2, 2, 1, 2, 1]):
        await namespaces.write(Changes({key: StoredEntry(b"r", b"x" * 9, namespace)}, {f"digest-{key}": key}))
    await namespaces.write(Changes(uses=Counter(d=1)))
    assert await namespaces.counters() == {"artifacts": 8, "bytes": 80}
    for budget, kept in [(80, "abcdefgh"), (65, "cdefgh"), (40, "dfgh"), (30, "dgh"), (0, "dh")]:
        await Cache(namespaces, 0).evict(budget, 0)
        assert await namespaces.present("abcdefgh") == set(kept)
    assert await namespaces.aliases(["digest-a", "digest-b", "digest-d"]) == [None, None, "d"]
    assert sorted(await namespaces.evict(100, time.time())) == ["d", "h"]


async def test_the_history_adds_counts_and_keeps_peaks(store, monkeypatch):
    midnight = slot(max(HISTORY), time.time())
    for seconds, hits, queued in [(1, 2, 7), (9, 3, 4), (21, 1, 0)]:
        monkeypatch.setattr(time, "time", lambda seconds=seconds: midnight + seconds)
        await store.write(Changes(counts=Counter(hits=hits), peaks={"queued": queued}))
    slots = await store.history(10, range(midnight, midnight + 30, 10))
    assert slots == [{"hits": 5, "queued": 7}, {}, {"hits": 1, "queued": 0}]
    assert await store.history(60, range(midnight, midnight + 60, 60)) == [{"hits": 6, "queued": 7}]


async def test_a_journal_keeps_its_latest_notes(store):
    notes = [("long", str(number)) for number in range(JOURNAL_LENGTH + 2)]
    await store.write(Changes(notes=[("short", "é"), *notes]))
    assert await store.notes("long", 2 * JOURNAL_LENGTH) == [note for _, note in reversed(notes[2:])]
    assert (await store.notes("short", 5), await store.notes("long", 1)) == (["é"], [notes[-1][1]])


async def test_a_key_keeps_only_its_latest_aliases(store):
    digests = [str(number) for number in range(ALIASES_PER_KEY + 1)]
    await store.write(Changes(aliases={digests[0]: KEY}))
    await store.write(Changes(aliases=dict.fromkeys(digests[1:], KEY)))
    assert await store.aliases(digests) == [None] + [KEY] * ALIASES_PER_KEY


async def test_a_full_redis_can_still_be_evicted_from(redis):
    store = RedisStore(redis.url)
    await store.write(Changes({KEY: StoredEntry(b"r", b"a")}))
    redis.client.config_set("maxmemory", 1)
    assert await store.evict(0, time.time()) == [KEY]
    assert await store.counters() == EMPTY
    await store.close()


async def test_the_data_folder_is_private(tmp_path):
    await open_namespaces(tmp_path / "data", None).close()
    assert (tmp_path / "data").stat().st_mode & 0o077 == 0


def test_a_database_from_a_newer_release_is_refused(tmp_path):
    sqlite3.connect(tmp_path / "cache.sqlite3").execute("PRAGMA user_version = 99")
    with pytest.raises(ServiceError, match="format version 99"):
        open_namespaces(tmp_path, None)


def test_a_cache_that_cannot_be_opened(tmp_path):
    (tmp_path / "cache.sqlite3").write_text("not a database" * 100)
    with pytest.raises(ServiceError, match="cannot open the cache"):
        open_namespaces(tmp_path, None)


def test_a_bad_redis_url_is_not_quoted(tmp_path):
    with pytest.raises(ServiceError, match="must look like") as caught:
        open_namespaces(tmp_path, "redis://user:secret/rest-of-it@127.0.0.1")
    assert "secret" not in str(caught.value)
