"""The kernel cache's stores. The files released/kernels-v1.* pin version 1, and are never written again."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from redis import Redis

from emitters import pipeline
from emitters.options import Options
from hlokiln.format import compiled_unit, targets
from service.cache.kernels import sqlite
from service.cache.kernels.sharing import KernelReader, Location
from tests.service.harness import wait_for

RELEASED = Path(__file__).with_name("released")


@pytest.fixture
def kernels(location):
    folder, url = location
    folder.mkdir()
    with closing(Location(url or folder).open()) as opened:
        yield opened


def test_the_least_recently_used_units_make_room(kernels):
    for key in "abc":
        kernels.put({key: key.encode() * 100}, [], 300)
    kernels.put({"b": b"B" * 100}, ["a", "gone"], 300)  # A unit that is replaced counts once.
    assert kernels.get(["a", "b", "c", "gone"]) == {"a": b"a" * 100, "b": b"B" * 100, "c": b"c" * 100}
    kernels.put({"d": b"d" * 100}, [], 300)
    assert kernels.get(list("abcd")).keys() == set("abd")
    kernels.put({"e": b"e" * 301}, [], 300)
    assert kernels.get(list("abcde")) == {}


def test_a_lowered_budget_is_met_at_the_next_write(kernels):
    many = {str(number): b"x" for number in range(1500)}
    kernels.put(many, [], 2000)
    assert kernels.get(list(many)) == many
    kernels.put({"new": b"y"}, [], 1)
    assert kernels.get([*many, "new"]) == {"new": b"y"}


def test_a_stored_cache_of_version_1_opens(location, kernels):
    folder, url = location
    if url:
        with Redis.from_url(url) as redis:
            for command in json.loads((RELEASED / "kernels-v1.redis.json").read_text()):
                redis.execute_command(*command)
    else:
        shutil.copy(RELEASED / "kernels-v1.sqlite3", folder / "cache.kernels-v1.sqlite3")
    assert kernels.get(["old", "new"]) == {"old": b"first", "new": b"second"}
    kernels.put({"newest": b"third"}, [], 11)
    assert kernels.get(["old", "new", "newest"]).keys() == {"new", "newest"}


def test_a_store_that_fails_has_no_units(tmp_path, unanswered_url):
    (tmp_path / sqlite.FILE_NAME).write_bytes(b"not a database" * 100)
    for place in (tmp_path, unanswered_url.replace("http", "redis")):
        assert KernelReader(Location(place))(["a"]) == {}


@pytest.mark.parametrize("name", ["server", "server_on_redis"])
def test_a_node_stores_its_kernels_and_its_worker_takes_them_from_there(name, request):
    def module(unused):
        return f"ENTRY e {{ x = f32[77] parameter(0)  u = {unused} parameter(1)  ROOT y = f32[77] negate(x) }}"

    server, host = request.getfixturevalue(name), targets.resolve("host")
    urls = [word.removeprefix("--redis-url=") for word in server.process.args if word.startswith("--redis-url=")]
    here = pipeline.build(pipeline.identify(module("f32[]"), host, Options()).canonical, host, Options(), lambda _: {})
    key = next(iter(here.units))
    with closing(Location(urls[0] if urls else server.data_dir).open()) as kernels:
        assert bytes(server.client.compile(module("f32[]"))) == here.artifact
        unit = compiled_unit.decode(key, wait_for(lambda: kernels.get([key]))[key])
        kernels.put({key: compiled_unit.encode(key, unit._replace(text=unit.text + "; stored\n"))}, [], 1 << 30)
    assert "; stored" in server.client.compile(module("s32[]")).text("llvm")
