"""What earlier releases stored still opens whole. Real nodes wrote the files in released/, so never edit them."""

import shutil
from pathlib import Path

import pytest

from hlokiln.runtime.artifact import Artifact
from service.cache.stores.base import Changes, Selection, StoredEntry
from service.cache.stores.redis import PREFIX, RedisStore
from service.compile.work import COMPILER
from tests.service.harness import RedisServer, Server, wait_for

RELEASED = Path(__file__).parent / "released"
OPERATOR = {"Authorization": "Bearer hlk_T2T-_ydK_MpIfZLwt-NpWEjF6a2RXxbSRms9Gvdjue0"}


@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_a_cache_and_tokens_of_format_1(store, tmp_path):
    (tmp_path / "data").mkdir()
    shutil.copy(RELEASED / "tokens-1.json", tmp_path / "data" / "tokens.json")
    shutil.copy(RELEASED / "format-1.sqlite3", tmp_path / "data" / "cache.sqlite3")
    shutil.copy(RELEASED / "format-1.rdb", tmp_path / "dump.rdb")
    with RedisServer(tmp_path) as redis, Server(tmp_path, *[f"--redis-url={redis.url}"] * (store == "redis")) as server:
        assert server.get("/entries").status == 401
        (loose,) = server.get("/entries?search=LOOSE&target=aarch64", OPERATOR).json()["entries"]
        assert (loose["name"], loose["hits"], loose["pinned"]) == ("loose_module", 2, False)
        assert Artifact(server.get(f"/artifacts/{loose['key']}", OPERATOR).data).target == "aarch64"
        assert server.get("/stats", OPERATOR).json()["hits"] == 2
        assert b'<div class="launch">' in server.get(f"/admin/artifacts/{loose['key']}", OPERATOR).data

        def pinned_keys():
            (pin,) = server.get("/pins", OPERATOR).json()["pins"]
            return pin["keys"]

        wait_for(lambda: COMPILER in pinned_keys())  # This compiler makes its own artifact from the pin's module.
        pinned = server.get("/entries?search=pinned_module", OPERATOR).json()["entries"]
        assert {entry["key"] for entry in pinned if entry["pinned"]} == set(pinned_keys().values())


@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_namespace_2(store, tmp_path):
    """The fixtures hold a pinned and an unpinned entry, whose artifacts have the made-up format version 1000."""
    (tmp_path / "data").mkdir()
    shutil.copy(RELEASED / "namespace-2.sqlite3", tmp_path / "data" / "cache.v2.sqlite3")
    shutil.copy(RELEASED / "namespace-2.rdb", tmp_path / "dump.rdb")
    with RedisServer(tmp_path) as redis, Server(tmp_path, *[f"--redis-url={redis.url}"] * (store == "redis")) as server:
        # This compiler makes its own artifact from the module that the pin keeps in namespace 2.
        keys = wait_for(lambda: COMPILER in (keys := server.get("/pins").json()["pins"][0]["keys"]) and keys)
        statuses = {compiler == COMPILER: server.get(f"/artifacts/{key}").status for compiler, key in keys.items()}
        assert statuses == {True: 200, False: 404}
        entries = server.get("/entries").json()["entries"]
        found = sorted((entry["name"], entry["pinned"]) for entry in entries)
        assert found == [("loose_module", False), ("pinned_module", True), ("pinned_module", True)]
        assert server.stats()["bytes"] == sum(entry["stored_bytes"] for entry in entries)


@pytest.mark.anyio
async def test_the_index_catches_up_with_a_release_that_has_none(redis):
    store, gone, added = RedisStore(redis.url), "a" * 64, "b" * 64
    await store.write(Changes({gone: StoredEntry(b'{"name": "gone", "target": "sm_90"}', b"code")}))
    # One entry takes another's place, so the number of entries stays the same.
    await store.send(
        ("UNLINK", f"{PREFIX}:entry:{gone}"),
        ("ZREM", f"{PREFIX}:used", gone),
        ("HSET", f"{PREFIX}:entry:{added}", "record", '{"name": "added", "target": "sm_90"}', "hits", 0),
        ("HSET", f"{PREFIX}:sizes", added, 100),
        ("ZADD", f"{PREFIX}:used", 1, added),
        ("HSET", f"{PREFIX}:counters", "bytes", 100),
    )
    for selection in (Selection(sort="name"), Selection("added", sort="size"), Selection(folds=True)):
        page = await store.browse(selection, 0, 9)
        assert ([each.key for each in page.entries], page.total) == ([added], 1)
    await store.close()
