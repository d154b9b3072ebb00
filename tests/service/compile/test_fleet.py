"""Two API-only nodes and a worker node on one Redis. The tests in faults/ kill and upgrade such fleets."""

import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from tests.service.harness import (
    ASYNC,
    BINARY,
    HOST_PREFIX,
    RedisServer,
    Server,
    Worker,
    new_module,
    problem,
    renamed,
    wait_for,
)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    with RedisServer(folder) as redis, Worker(folder, redis) as worker:
        flags = [f"--redis-url={redis.url}", "--workers=0"]
        with (
            Server(folder / "a", *flags, "--memory-cache-bytes=0", "--allow-unauthenticated") as a,
            Server(folder / "b", *flags, "--max-queue=2") as b,
        ):
            yield SimpleNamespace(redis=redis, worker=worker, a=a, b=b)
    logs = a.log + b.log + worker.log
    assert (redis.PASSWORD in logs, "Traceback" in logs, worker.process.returncode) == (False, False, 0), logs


def test_a_module_compiles_once_across_nodes_and_forms(fleet):
    module, before = new_module(), fleet.a.stats()["compiles"]
    requests = [(node, body) for body in (module, renamed(module), {"module": module}) for node in (fleet.a, fleet.b)]
    with ThreadPoolExecutor(12) as threads:
        replies = list(threads.map(lambda request: request[0].compile(request[1]), requests * 4))
    assert [reply["cache"] for reply in replies].count("miss") == 1
    assert fleet.worker.log.count(replies[0]["key"]) == 1
    assert fleet.b.stats()["compiles"] == before + 1


def test_a_request_joins_a_compile_that_another_node_queued(fleet):
    module = new_module()
    with fleet.worker.stalled():
        first = fleet.a.post(module, ASYNC | {"X-Request-Id": "traced-1"}).headers["Location"]
        fleet.b.wait_for_job(first, "running")
        second = fleet.b.submit(renamed(module))
        fleet.a.wait_for_job(second, "running")
    results = [fleet.b.wait_for_job(job)["result"]["cache"] for job in (first, second)]
    assert results[0] == "miss" != results[1]
    assert "traced-1 compiled" in fleet.worker.log


def test_the_limit_on_the_queue_counts_the_jobs_of_all_nodes(fleet):
    with fleet.worker.stalled():
        jobs = [fleet.a.submit(new_module()) for _ in range(3)]
        wait_for(lambda: (stats := fleet.b.stats())["running"] + stats["queued"] == 3)
        reply = fleet.b.post(new_module())
        assert ("full" in problem(reply, 429), reply.headers["Retry-After"]) == (True, "1")
    assert [fleet.b.wait_for_job(job)["state"] for job in jobs] == ["done"] * 3


def test_a_node_without_workers_derives_assembly(fleet):
    assert b"ret" in fleet.a.get(fleet.a.compile(new_module())["artifact_url"] + "/asm").data


def test_a_large_artifact_travels_in_chunks(fleet):
    values = random.Random(0).choices(range(1 << 31), k=600_000)
    module = f"HloModule m\nENTRY e {{\n ROOT c = s32[{len(values)}] constant({{{','.join(map(str, values))}}})\n}}"
    artifact = fleet.a.client.compile(module)
    assert fleet.redis.client.llen(f"{HOST_PREFIX}:chunks:{artifact.key}") == 3
    np.testing.assert_array_equal(artifact.load()()[0], values)


@pytest.mark.parametrize("damage", ["flipped bit", "chunks lost", "record lost"])
def test_a_damaged_entry_is_compiled_again(fleet, damage):
    module = new_module()
    intact = fleet.a.client.compile(module)
    chunks = f"{HOST_PREFIX}:chunks:{intact.key}"
    if damage == "flipped bit":
        data = fleet.redis.client.lindex(chunks, 0)
        fleet.redis.client.lset(chunks, 0, data[:99] + bytes([data[99] ^ 1]) + data[100:])
    else:
        fleet.redis.client.delete(chunks if damage == "chunks lost" else f"{HOST_PREFIX}:entry:{intact.key}")
    reply = fleet.a.post(module, BINARY)
    assert (reply.headers["Hlokiln-Cache"], reply.data) == ("miss", bytes(intact))


def test_a_deletion_reaches_another_nodes_memory(fleet):
    url = fleet.b.compile(module := new_module())["artifact_url"]
    assert fleet.a.request("DELETE", url.replace("artifacts", "entries")).status == 204
    wait_for(lambda: fleet.b.compile(module)["cache"] == "miss")


def test_allow_unauthenticated_serves_a_host_name_except_to_web_pages(fleet):
    assert fleet.a.get("/stats", {"Host": "kiln.example"}).status == 200
    assert fleet.a.post(new_module(), {"Host": "kiln.example", "Origin": "http://kiln.example"}).status == 403
