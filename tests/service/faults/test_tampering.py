"""Someone who can write to a signing fleet's Redis. Each test edits it by hand, and then asks the fleet as a user."""

import os
import pickle
import time
from types import SimpleNamespace

import orjson
import pytest
import zstandard

from emitters import fingerprint, pipeline
from emitters.options import Options
from hlokiln.errors import ArtifactError
from hlokiln.format import compiled_unit, targets
from hlokiln.runtime import signatures
from service.compile.work import COMPILER
from tests.service.harness import BINARY, HOST_PREFIX, RedisServer, Server, Worker, create_key, problem, wait_for
from tests.service.load import module, shift_of

V1, HOST = "hlokiln:v1", targets.resolve("host")
BOARD = f"{V1}:queue:{COMPILER}:v2"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """The API node and the worker have a key each. The node keeps no entries in memory."""
    folder = tmp_path_factory.mktemp("signing")
    api_key, worker_key = create_key(folder / "api.key"), create_key(folder / "worker.key")
    trusting = {"HLOKILN_TRUSTED_KEYS": f"{api_key},{worker_key}"}
    flags = ["--workers=0", "--memory-cache-bytes=0"]
    with (
        RedisServer(folder) as redis,
        Worker(folder, redis, "--signing-key=worker.key", **trusting) as worker,
        Server(folder, f"--redis-url={redis.url}", *flags, "--signing-key=api.key", **trusting) as api,
        Server(folder / "b", f"--redis-url={redis.url}", *flags, **trusting) as keyless,
    ):
        yield SimpleNamespace(
            redis=redis.client, store=redis, worker=worker, api=api, keyless=keyless, worker_key=worker_key
        )
    assert "Traceback" not in api.log + keyless.log + worker.log


@pytest.fixture(autouse=True)
def trusting_the_worker(fleet, monkeypatch):
    monkeypatch.setenv("HLOKILN_TRUSTED_KEYS", fleet.worker_key)


@pytest.fixture(scope="module")
def bomb():
    """About 130 kB that decompress to 4 GiB."""
    compressor = zstandard.ZstdCompressor(level=1).compressobj()
    return b"".join([*(compressor.compress(bytes(1 << 24)) for _ in range(256)), compressor.flush()])


def identify(number):
    return pipeline.identify(module(number), HOST, Options())


def ask(node, number):
    reply = node.post(module(number), BINARY)
    assert reply.status == 200, reply.data
    assert shift_of(reply.data) == number
    return reply.headers["Hlokiln-Cache"]


def replace_list(redis, name, data):
    redis.pipeline().delete(name).rpush(name, data).execute()


def plant_job(redis, key, order, packed):
    replace_list(redis, f"{V1}:blob:module:{key}", packed)
    redis.hset(f"{BOARD}:orders", key, order)
    redis.zadd(f"{BOARD}:interactive", {key: 0})
    wait_for(lambda: not redis.hexists(f"{BOARD}:orders", key))


def test_clients_load_only_what_their_keys_have_signed(fleet, monkeypatch, tmp_path):
    artifact = fleet.api.client.compile(module(1))
    assert (artifact.signer, artifact.key) == (fleet.worker_key, identify(1).key)
    monkeypatch.setenv("HLOKILN_TRUSTED_KEYS", create_key(tmp_path / "another.key"))
    for get in (lambda: fleet.api.client.compile(module(1)), lambda: fleet.api.client.fetch(artifact.key)):
        with pytest.raises(ArtifactError, match="not in HLOKILN_TRUSTED_KEYS"):
            get()


def test_a_swapped_alias(fleet):
    def alias_of(number):
        name = f"{V1}:aliases:{identify(number).key}"
        (digest,) = wait_for(lambda: [each for each in fleet.redis.lrange(name, 0, -1) if b"name:" not in each])
        return f"{V1}:alias:{digest.decode()}"

    for number in (10, 11, 12):
        ask(fleet.api, number)
    fleet.redis.set(alias_of(10), fleet.redis.get(alias_of(12)))
    fleet.redis.set(alias_of(11), identify(12).key)
    before = fleet.keyless.metric("hlokiln_untrusted_total")
    assert [ask(fleet.keyless, number) for number in (10, 11, 12)] == ["hit"] * 3  # That node remembers no alias.
    assert fleet.keyless.metric("hlokiln_untrusted_total") == before + 2


@pytest.mark.parametrize("plant", ["another's", "unsigned", "bomb", "record"])
def test_a_planted_entry(fleet, bomb, plant):
    number = 20 + len(plant)
    ask(fleet.api, number), ask(fleet.api, 20)
    (key, _, canonical), other = identify(number), identify(20).key
    if plant == "another's":
        for kind in ("entry", "chunks"):
            fleet.redis.copy(f"{HOST_PREFIX}:{kind}:{other}", f"{HOST_PREFIX}:{kind}:{key}", replace=True)
    elif plant == "record":
        record = fleet.redis.hget(f"{HOST_PREFIX}:entry:{key}", "record")
        fleet.redis.hset(f"{HOST_PREFIX}:entry:{key}", "record", record.replace(b"shift", b"other"))
    else:
        unsigned = zstandard.compress(pipeline.build(canonical, HOST, Options()).artifact)
        replace_list(fleet.redis, f"{HOST_PREFIX}:chunks:{key}", bomb if plant == "bomb" else unsigned)
    assert fleet.api.get(f"/artifacts/{key}").status == 404
    assert [ask(fleet.api, number) for _ in range(2)] == ["miss", "hit"]
    assert fleet.api.peak_bytes() < 1 << 30


def test_a_swapped_job_result(fleet):
    mine, other = (fleet.api.submit(module(number)) for number in (40, 41))
    for url in (mine, other):
        assert fleet.keyless.wait_for_job(url)["state"] == "done"
    blob = f"{V1}:blob:job:{mine.rpartition('/')[2]}"
    (genuine,) = fleet.redis.lrange(blob, 0, -1)
    edited = genuine.replace(identify(40).key.encode(), identify(41).key.encode())
    for planted in (fleet.redis.lindex(f"{V1}:blob:job:{other[6:]}", 0), edited, signatures.detach(edited)[0]):
        replace_list(fleet.redis, blob, planted)
        assert fleet.keyless.get(mine).status == 404


def test_a_planted_failure(fleet):
    failure, key = {"type": "urn:hlokiln:invalid-module", "detail": "planted"}, identify(50).key
    replace_list(fleet.redis, f"{V1}:blob:failure:{key}", orjson.dumps(failure))
    with fleet.worker.stalled():
        job = fleet.api.submit(module(50))
        fleet.api.wait_for_job(job, "running")
        assert fleet.redis.publish(f"{V1}:endings:0", orjson.dumps({"key": key, "failure": failure})) == 2
        time.sleep(0.2)
    assert fleet.api.wait_for_job(job)["state"] == "done"


@pytest.mark.parametrize("part", ["module", "both", "bomb", "pickle"])
def test_a_changed_job(fleet, bomb, tmp_path, part):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    first = 100 + 10 * ["module", "both", "bomb", "pickle"].index(part)
    mine, other = identify(first + 1).key, identify(first + 2).key
    with fleet.worker.stalled():
        fleet.api.wait_for_job(fleet.api.submit(module(first)), "running")
        jobs = [fleet.api.submit(module(number)) for number in (first + 1, first + 2)]
        wait_for(lambda: fleet.api.stats()["queued"] == 2)
        packed = {"bomb": bomb, "pickle": pickle.dumps(Payload())}.get(part)
        replace_list(
            fleet.redis, f"{V1}:blob:module:{mine}", packed or fleet.redis.lindex(f"{V1}:blob:module:{other}", 0)
        )
        if part in ("both", "pickle"):
            fleet.redis.hset(f"{BOARD}:orders", mine, packed or fleet.redis.hget(f"{BOARD}:orders", other))
    results = [fleet.api.wait_for_job(job)["result"] for job in jobs]
    assert [shift_of(fleet.api.get(result["artifact_url"]).data) for result in results] == [first + 1, first + 2]
    assert f"dropping the job '{mine}'" in fleet.worker.log
    assert (fleet.worker.peak_bytes() < 1 << 30, (tmp_path / "unpickled").exists()) == (True, False)


def test_an_unsigned_job_can_only_do_what_a_request_could(fleet, bomb):
    assert ask(fleet.keyless, 200) == "miss"
    order = orjson.dumps({"name": "m", "target": HOST, "options": {}, "request_id": "-", "created": 0})
    # No reader would make this module, in which a scalar has become an array of two.
    crafted = identify(201).canonical.replace(b'["f32",[],null]', b'["f32",[2],[0]]')
    assert crafted != identify(201).canonical
    key = fingerprint.key(crafted, HOST, Options())
    for packed in (zstandard.compress(crafted), bomb):
        plant_job(fleet.redis, key, order, packed)
        assert not fleet.redis.exists(f"{HOST_PREFIX}:entry:{key}")
    assert "not what the parser makes" in fleet.worker.log and "may have only" in fleet.worker.log
    assert fleet.worker.peak_bytes() < 1 << 30


def test_a_planted_kernel(fleet):
    def text(unused):
        return f"ENTRY e {{ x = f32[77] parameter(0)  u = {unused}[] parameter(1)  ROOT y = f32[77] negate(x) }}"

    units = pipeline.build(
        pipeline.identify(text("f32"), HOST, Options()).canonical, HOST, Options(), lambda _: {}
    ).units
    key, name = next(iter(units)), "hlokiln:kernels:v1:units"
    fleet.api.compile(text("f32"))
    genuine, signature = signatures.detach(wait_for(lambda: fleet.redis.hget(name, key)))
    unit = compiled_unit.decode(key, genuine)
    planted = compiled_unit.encode(key, unit._replace(text=unit.text + "; planted\n"))
    for unused, stored in [("s32", planted), ("s8", signatures.attach(planted, signature))]:
        fleet.redis.hset(name, key, stored)
        assert "; planted" not in fleet.api.client.compile(text(unused)).text("llvm")
        wait_for(lambda stored=stored: fleet.redis.hget(name, key) != stored)  # The worker has compiled it again.


def test_a_changed_pin(fleet):
    for number in (300, 301):
        fleet.api.wait_for_job(*fleet.api.warm(module(number), pin=f"v{number}"))
    for pin_id, document in fleet.redis.hgetall(f"{HOST_PREFIX}:pins").items():
        fleet.redis.hset(
            f"{HOST_PREFIX}:pins", pin_id, document.replace(identify(300).key.encode(), identify(301).key.encode())
        )
    assert [pin["label"] for pin in fleet.keyless.get("/pins").json()["pins"]] == ["v301"]
    assert "cannot pin" in problem(fleet.keyless.request("PUT", f"/pins/more/{identify(301).key}"), 503)
