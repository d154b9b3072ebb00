"""What a node with keys believes of its store, and how a store gets another key. Each test runs on both stores."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from redis import Redis

from hlokiln.errors import ServiceError, ServiceUnavailable
from hlokiln.runtime.artifact import Artifact
from service.cache import signing
from service.cache.cache import Cache
from service.cache.entry import Entry
from service.cache.kernels.sharing import Location
from service.cache.pins import PinStore
from service.cache.stores.base import Changes
from service.cache.stores.signed import UntrustedEntry, refusals, signed_store
from service.common import keys
from service.common.keys import NO_KEYS, Keys
from tests.service.cache.support import EMPTY, KEY, OTHER_KEY, entry, open_namespaces

pytestmark = pytest.mark.anyio

RELEASED = Path(__file__).with_name("released")
RELEASED_KEYS = Keys(frozenset(["ed25519:i54stsgMoXijPmKXkd6m0Nk0DTybcl6likAPr9PC2OE"]))
EVERYTHING = {"entry", "alias", "pin", "kernel"}


@pytest.fixture
def new_keys(tmp_path, monkeypatch):
    def make(name, *also_trusted):
        keys.create(tmp_path / name)
        monkeypatch.setenv("HLOKILN_TRUSTED_KEYS", ",".join(key for each in also_trusted for key in each.trusted))
        return Keys.of_node(tmp_path / name, compiles=True)

    return make


async def fill(namespaces, location, node_keys, key=KEY):
    """Store an entry, an alias of it, a pin on it and a kernel, as a node with these keys would."""
    store, made = signed_store(namespaces, node_keys), entry(key)
    cache, made = Cache(store, 0), Entry(Artifact(node_keys.signed_artifact(bytes(made.artifact))), made.record)
    cache.alias(f"digest of {key}", key)
    await cache.put(made)
    cache.use(made)
    await PinStore(store).add("v1", f"module {key}".encode(), made)
    with closing(Location(location[1] or location[0], node_keys).open()) as kernels:
        kernels.put({key: f"unit {key}".encode()}, [], 1 << 20)
    await cache.close()


async def believed(namespaces, location, node_keys, key=KEY):
    """Return which of the things from `fill` a node with these keys finds. Each must be right if it is found."""
    store = signed_store(namespaces, node_keys)
    pins, found = PinStore(store), await Cache(store, 0).get(key)
    modules = [await pins.module(pin_id) for pin_id, pin in (await pins.all()).items() if key in pin.keys.values()]
    with closing(Location(location[1] or location[0], node_keys).open()) as kernels:
        unit = kernels.get([key]).get(key)
    things = {
        "entry": (found and found.artifact.key, key),
        "alias": ((await store.aliases([f"digest of {key}"]))[0], key),
        "pin": (modules[0] if modules else None, f"module {key}".encode()),
        "kernel": (unit, f"unit {key}".encode()),
    }
    assert all(value in (None, right) for value, right in things.values()), things
    return {name for name, (value, _) in things.items() if value}


async def test_a_node_believes_only_the_keys_that_it_trusts_and_deletes_nothing(namespaces, location, new_keys):
    ours, theirs = new_keys("ours"), new_keys("theirs")
    await fill(namespaces, location, ours)
    await fill(namespaces, location, NO_KEYS, OTHER_KEY)
    assert await believed(namespaces, location, theirs) == set()
    assert await believed(namespaces, location, ours, OTHER_KEY) == set()
    await PinStore(signed_store(namespaces, theirs)).drop_damaged()
    assert await believed(namespaces, location, ours) == EVERYTHING
    for key in (KEY, OTHER_KEY):
        assert await believed(namespaces, location, NO_KEYS, key) == EVERYTHING


async def test_what_is_signed_cannot_be_moved_to_another_name(namespaces, store, location, new_keys):
    ours = new_keys("ours")
    for key in (KEY, OTHER_KEY):
        await fill(namespaces, location, ours, key)
    (alias,) = await store.aliases([f"digest of {OTHER_KEY}"])
    stored, pins = await store.entry(OTHER_KEY), await store.pins()
    await store.write(Changes({KEY: stored}, {f"digest of {KEY}": alias}))
    mine, other = sorted(pins, key=lambda pin_id: OTHER_KEY.encode() in pins[pin_id])
    await store.write_blob(f"pinned:{mine}", await store.blob(f"pinned:{other}"), None)
    with closing(Location(location[1] or location[0]).open()) as kernels:
        kernels._raw.put({KEY: kernels._raw.get([OTHER_KEY])[OTHER_KEY]}, [], 1 << 20)
    assert await believed(namespaces, location, ours) == set()
    await store.write_pin(mine, pins[other], [OTHER_KEY])
    signed = signed_store(namespaces, ours)
    assert ((await PinStore(signed).all()).keys(), refusals(signed)) == ({other}, 1)


async def test_nothing_unsigned_is_decompressed(namespaces, store, location, new_keys, monkeypatch):
    ours = new_keys("ours")
    await fill(namespaces, location, ours)
    stored, (pin_id,) = await store.entry(KEY), await store.pins()
    await store.write(Changes({KEY: stored._replace(artifact=stored.artifact + b"more")}))
    await store.write_blob(f"pinned:{pin_id}", b"more" + await store.blob(f"pinned:{pin_id}"), None)
    monkeypatch.setattr("zstandard.ZstdDecompressor", None)
    assert await believed(namespaces, location, ours) == {"alias", "kernel"}
    with pytest.raises(UntrustedEntry):
        await Cache(signed_store(namespaces, ours), 0).get(KEY, is_own_key=True)
    assert {name: (await store.counters())[name] for name in EMPTY} == EMPTY
    assert await store.aliases([f"digest of {KEY}"]) == [None]  # A signed alias goes with its entry too.


async def test_a_store_is_adopted_and_then_changes_its_key(namespaces, location, new_keys):
    def outcomes(counts):
        assert {kind for kind, _ in counts} == set(signing.KINDS)
        return {outcome for _, outcome in counts}

    first, place = new_keys("first"), location[1] or location[0]
    for key in (OTHER_KEY, KEY):
        await fill(namespaces, location, NO_KEYS, key)
    assert outcomes(await signing.sign_store(place, first, adopt_unsigned=False)) == {"skipped"}
    assert await believed(namespaces, location, first) == set()
    assert outcomes(await signing.sign_store(place, first, adopt_unsigned=True)) == {"signed"}
    assert outcomes(await signing.sign_store(place, first, adopt_unsigned=True)) == {"signed already"}

    both = new_keys("second", first)
    second = Keys(both.trusted - first.trusted)
    assert await believed(namespaces, location, both) == EVERYTHING
    assert outcomes(await signing.sign_store(place, both, adopt_unsigned=False)) == {"signed"}
    assert [await believed(namespaces, location, each) for each in (first, second)] == [set(), EVERYTHING]
    found = await Cache(signed_store(namespaces, second), 0).get(KEY)
    assert ({found.artifact.signer}, found.record.size) == (second.trusted, len(bytes(found.artifact)))
    older, newer = await namespaces.listed([OTHER_KEY, KEY])
    assert (older.used < newer.used, newer.hits, newer.pinned) == (True, 1, True)


async def test_a_signed_store_of_version_1_opens(location):
    folder, url = location
    if url:
        with Redis.from_url(url) as redis:
            for name, dumped in json.loads((RELEASED / "signed-1.redis.json").read_text()).items():
                redis.restore(name, 0, bytes.fromhex(dumped))
    else:
        shutil.unpack_archive(RELEASED / "signed-1.tar.gz", folder, filter="data")
    namespaces = open_namespaces(folder, url)
    assert await believed(namespaces, location, RELEASED_KEYS) == EVERYTHING
    await namespaces.close()


async def test_a_node_with_public_keys_only_may_neither_compile_nor_pin(namespaces, location, new_keys):
    await fill(namespaces, location, ours := new_keys("ours"))
    new_keys("unused", ours)
    with pytest.raises(ServiceError, match="needs --signing-key"):
        Keys.of_node(None, compiles=True)
    verifying = Keys.of_node(None, compiles=False)
    with pytest.raises(ServiceUnavailable, match="cannot pin"):
        await PinStore(signed_store(namespaces, verifying)).add("v1", b"module", entry(KEY))
    assert await believed(namespaces, location, verifying) == await believed(namespaces, location, ours) == EVERYTHING
