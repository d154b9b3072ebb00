"""A Redis that is down, restarted, flushed or full, and a full disk."""

import subprocess

import psutil
import pytest

from tests.service.harness import HLOKILN, Server, Worker, new_module, problem, wait_for


def test_redis_fails_in_every_way_and_no_node_needs_a_restart(tmp_path, redis):
    with (
        Worker(tmp_path, redis) as worker,
        Server(tmp_path / "a", f"--redis-url={redis.url}", "--workers=0", "--memory-cache-bytes=0") as server,
    ):
        module = new_module()
        intact = bytes(server.client.compile(module))

        with worker.stalled():
            job = server.submit(new_module())
            server.wait_for_job(job, "running")
            redis.stop()
            for reply in (server.post(module), server.get("/readyz"), server.get("/stats")):
                assert ("Redis" in problem(reply, 503), reply.headers["Retry-After"]) == (True, "1")
            assert (server.get("/healthz").status, server.metric("hlokiln_cache_up")) == (200, 0)
        redis.start()
        ended = server.wait_for_job(job)
        assert ended["state"] == "done" or ended["error"]["status"] == 503
        assert [server.compile(body)["cache"] for body in (module, new_module())] == ["hit", "miss"]

        redis.client.config_set("maxmemory", 1)
        assert server.compile(module)["cache"] == "hit"
        assert "maxmemory" in problem(server.post(refused := new_module()), 503)
        assert server.get("/readyz").status == server.get("/stats").status == 200
        redis.client.config_set("maxmemory", 0)
        assert server.compile(refused)["cache"] == "miss"

        with worker.stalled():
            jobs = [server.submit(new_module()) for _ in range(3)]
            wait_for(lambda: (stats := server.stats())["running"] and stats["queued"] == 2)
            redis.client.flushall()
        assert [server.wait_for_job(job)["state"] for job in jobs] == ["done"] * 3
        again = server.client.compile(module)
        assert (again.cache, bytes(again)) == ("miss", intact)

        frozen = psutil.Process(redis.process.pid)
        frozen.suspend()
        reply = server.post(module)
        frozen.resume()
        assert "Redis" in problem(reply, 503)
        assert server.compile(new_module())["cache"] == "miss"
    logs = server.log + worker.log
    assert (redis.PASSWORD in logs, "Traceback" in logs) == (False, False), logs


def test_nodes_start_and_stop_without_redis(tmp_path, redis):
    redis.stop()
    with Worker(tmp_path, redis) as worker:
        worker.wait_for_log("keep trying")
        worker.worker()
        redis.start()
        with Server(tmp_path / "a", f"--redis-url={redis.url}", "--workers=0") as server:
            assert server.compile(new_module())["cache"] == "miss"
            redis.stop()
    assert (server.process.returncode, worker.process.returncode) == (0, 0)
    assert "Traceback" not in server.log + worker.log


def test_a_full_disk(tmp_path):
    # The server gets a mount namespace of its own, with a small disk as its data folder.
    (tmp_path / "data").mkdir()
    launcher = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=2m none data && exec "$@"', "sh"]
    if subprocess.run([*launcher, "true"], cwd=tmp_path).returncode:
        pytest.skip("this system does not allow user namespaces")
    with Server(tmp_path, "--memory-cache-bytes=0", program=[*launcher, HLOKILN]) as server:
        early, late = new_module(), new_module()
        server.compile(early)
        filler = f"/proc/{server.process.pid}/cwd/data/filler"
        assert subprocess.run(["dd", "if=/dev/zero", f"of={filler}", "bs=4k", "count=1024"]).returncode == 1
        assert [server.compile(body)["cache"] for body in (early, late, late)] == ["hit", "miss", "miss"]
        assert "disk is full" in server.log
        subprocess.run(["rm", filler], check=True)
        assert [server.compile(late)["cache"] for _ in range(2)] == ["miss", "hit"]
    assert "Traceback" not in server.log
