"""What a newer release has stored is skipped and left alone. Only real damage is dropped."""

import hashlib
from dataclasses import dataclass

import orjson
import pytest

from hlokiln.errors import CompileFailed
from service.cache import compression, failures
from service.cache.cache import Cache
from service.cache.entry import Entry
from service.cache.pins import PinStore
from service.cache.stores.base import Changes, Selection
from service.cache.stores.redis import RedisStore
from service.compile.fleet import protocol
from service.observe import journal
from service.web.schemas import Listing
from tests.service.cache.support import EMPTY, KEY, OTHER_KEY, artifact_bytes, entry, open_namespaces, stored_entry
from tests.service.harness import Server, new_module, problem, renamed

pytestmark = pytest.mark.anyio

FUTURE = 1000
NEWER_ENTRIES = {
    "format": stored_entry(artifact_bytes(KEY, FUTURE)),
    "target": stored_entry(artifact_bytes(KEY, target="z80"), target="z80"),
    "option": stored_entry(artifact_bytes(KEY, options={"effort": 3}), options={"effort": 3}),
    "compression": stored_entry(b"", version=FUTURE)._replace(artifact=b"not zstd"),
}
NEWER_FIELDS = [{"version": FUTURE, "keys": "elsewhere"}, {"target": "z80"}, {"options": {"effort": 3}}]


@dataclass
class FutureArtifact:
    """Stands in for an Artifact of a later release, which this release would refuse to construct."""

    key: str
    target: str = "aarch64"
    version: int = FUTURE

    def __bytes__(self):
        return artifact_bytes(self.key, self.version, target=self.target)


def future_entry(key, compiler):
    return Entry(FutureArtifact(key), entry(key, compiler).record)


@pytest.mark.parametrize("kind", NEWER_ENTRIES)
async def test_a_newer_entry_is_neither_served_nor_deleted(namespaces, kind):
    await namespaces.write(Changes({KEY: NEWER_ENTRIES[kind]}, {"digest": KEY}))
    cache = Cache(namespaces, 1 << 20)
    assert [await cache.get(KEY), await cache.find("digest"), await cache.delete(KEY)] == [None, None, False]
    assert await namespaces.entry(KEY) == NEWER_ENTRIES[kind]
    listed = Listing.of((await namespaces.browse(Selection(), 0, 9)).entries)
    assert len(listed) == (kind == "format")  # Only the record is read for a list, and that one's record is readable.


async def test_a_newer_record_does_not_cost_a_readable_artifact(namespaces):
    stored = stored_entry(artifact_bytes(KEY), version=FUTURE, timings="elsewhere")
    await namespaces.write(Changes({KEY: stored}))
    found = await Cache(namespaces, 0).get(KEY, is_own_key=True)
    assert (bytes(found.artifact), found.record.target) == (artifact_bytes(KEY), "aarch64")
    assert await namespaces.entry(KEY) == stored


async def test_an_artifact_under_this_compilers_key_cannot_be_newer(namespaces):
    await namespaces.write(Changes({KEY: NEWER_ENTRIES["format"]}))
    assert await Cache(namespaces, 0).get(KEY, is_own_key=True) is None
    assert await namespaces.counters() == EMPTY


async def test_an_entry_that_the_first_releases_cannot_read_goes_to_the_second_namespace(namespaces):
    first, second = namespaces.by_number.values()
    new_target = Entry(FutureArtifact(KEY, "z80", version=1), entry(KEY).record)
    new_record = Entry(FutureArtifact(KEY, version=1), entry(KEY).record.model_copy(update={"version": FUTURE}))
    assert [
        each.namespace for each in (Entry(FutureArtifact(KEY, version=1), entry(KEY).record), new_target, new_record)
    ] == [1, 2, 2]
    await Cache(namespaces, 0).put(future_entry(KEY, "future"))
    assert (await first.entry(KEY), await first.counters(), await second.present([KEY])) == (None, EMPTY, {KEY})


async def test_each_namespace_has_a_whole_copy_of_a_pin(namespaces):
    pins, (first, second) = PinStore(namespaces), namespaces.by_number.values()
    await pins.add("v1", b"module", entry(KEY, "old"))
    ((pin_id, before),) = (await first.pins()).items()
    for number in "123":
        await pins.extend(pin_id, b"module", future_entry(number * 64, f"future {number}"))
    assert await first.pin(pin_id) == before
    assert [*(await pins.all())[pin_id].keys] == ["old", "future 2", "future 3"]

    # This is all that a node of the first releases can do to the pin.
    await first.write_pin(pin_id, None, ())
    await first.delete_blob(f"pinned:{pin_id}")
    assert ([*(await pins.all())[pin_id].keys], await pins.module(pin_id)) == (["future 2", "future 3"], b"module")
    assert (await pins.remove("v1", None), await second.pins(), await pins.module(pin_id)) == (1, {}, None)
    await pins.extend(pin_id, b"module", entry(KEY, "old"))
    assert await pins.all() == {}


async def test_a_newer_pin_is_left_alone_and_a_damaged_one_is_dropped(namespaces, store):
    pins = PinStore(namespaces)
    await pins.add("v1", b"module", entry(KEY))
    ((pin_id, document),) = (await store.pins()).items()
    for fields in NEWER_FIELDS:
        newer = orjson.dumps(orjson.loads(document) | fields)
        await store.write_pin(pin_id, newer, [KEY])
        await pins.drop_damaged()
        await pins.add("v1", b"other module", entry(KEY))
        assert (await pins.all(), await pins.remove("v1", None), await store.pin(pin_id)) == ({}, 0, newer)

    await store.write_pin(pin_id, orjson.dumps(orjson.loads(document) | {"added_later": 1}), [KEY])
    assert await pins.module(pin_id) == b"module"
    await pins.extend(pin_id, b"module", entry(OTHER_KEY, "another"))
    assert orjson.loads(await store.pin(pin_id))["added_later"] == 1

    await store.write_pin(pin_id, document[:-1], [KEY])
    await pins.drop_damaged()
    assert (await store.pins(), await store.blob(f"pinned:{pin_id}")) == ({}, None)


async def test_newer_notes_and_failures_are_skipped(namespaces):
    note = journal.CompileNote(name="m", target="z80", key=KEY, seconds=1, why=[])
    documents = [note.model_dump_json(), f'{{"version": {FUTURE}}}', "{"]
    await namespaces.write(Changes(notes=[("compiles", document) for document in documents]))
    assert await journal.COMPILES.latest(Cache(namespaces, 0)) == [note]

    await namespaces.write_blob(f"failure:{KEY}", f'{{"version": {FUTURE}}}'.encode(), 60)
    await failures.raise_remembered(namespaces, KEY)
    await namespaces.write_blob(f"failure:{KEY}", b'{"type": "urn:hlokiln:added-later", "detail": "too hard"}', 60)
    with pytest.raises(CompileFailed, match="too hard"):
        await failures.raise_remembered(namespaces, KEY)


async def test_a_newer_heartbeat_is_left_alone(redis):
    live = protocol.Heartbeat(compiler="c", workers=1, running=[], heard=redis.client.time()[0] + 60)
    stored = {"live": live.model_dump_json(), "newer": f'{{"version": {FUTURE}}}', "damaged": "{"}
    redis.client.hset(protocol.WORKERS, mapping=stored)
    store = RedisStore(redis.url)
    assert await protocol.heartbeats(store) == {"live": live}
    assert sorted(redis.client.hkeys(protocol.WORKERS)) == [b"live", b"newer"]
    await store.close()


async def test_no_route_fails_on_what_is_newer_or_removes_it(redis, tmp_path):
    namespaces, newer = open_namespaces(None, redis.url), orjson.dumps({"version": FUTURE})
    first = namespaces.by_number[1]
    name_alias = "name:" + hashlib.sha256(b"namesake").hexdigest()
    notes = [("compiles", newer.decode()), ("failures", newer.decode())]
    await first.write(Changes({KEY: NEWER_ENTRIES["format"]}, {name_alias: KEY}, notes=notes))
    await first.write_pin("newer", newer, [KEY])
    for name in ("job:newer", f"batch:{KEY}"):
        await first.write_blob(name, newer, 60)
    await compression.write_blob(first, f"draft:{KEY}", newer, 60)
    redis.client.hset(protocol.WORKERS, "newer", newer)

    with Server(tmp_path, f"--redis-url={redis.url}") as server:
        redis.client.publish(protocol.channel(first), newer)
        assert "why" not in server.compile(renamed(new_module(), "namesake"))
        pages = ["/admin", "/admin/jobs", "/admin/recompiles", "/admin/artifacts"]
        for route in ["/stats", "/entries", "/pins", *pages]:
            assert server.get(route).status == 200, route
        pages = [f"/admin/artifacts/{KEY}", f"/admin/warm?batch={KEY}", f"/admin/playground?draft={KEY}"]
        for route in [f"/artifacts/{KEY}", f"/entries/{KEY}", "/jobs/newer", *pages]:
            assert server.get(route).status == 404, route
        assert "newer release" in problem(server.request("DELETE", f"/entries/{KEY}"), 409)
    assert "Traceback" not in server.log
    assert (await first.entry(KEY), await first.pins()) == (NEWER_ENTRIES["format"], {"newer": newer})
    await namespaces.close()
