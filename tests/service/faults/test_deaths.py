"""Nodes that are killed, stopped and upgraded."""

import shutil

from tests.service.harness import ROOT, Server, Worker, new_module, problem, renamed, wait_for


def api_node(folder, redis, *flags, **variables):
    return Server(folder, f"--redis-url={redis.url}", "--workers=0", *flags, **variables)


def begin(server, worker, module):
    """Start a job that stays in the middle of its compile until the returned process is resumed."""
    process = worker.worker()
    process.suspend()
    job = server.submit(module)
    wait_for(lambda: server.stats()["running"])
    return job, process


def test_a_job_survives_its_worker_node_and_its_api_node(tmp_path, redis):
    with Worker(tmp_path / "w1", redis) as doomed, api_node(tmp_path / "a", redis) as a:
        module = new_module()
        job, _ = begin(a, doomed, module)
        with Worker(tmp_path / "w2", redis) as heir, api_node(tmp_path / "b", redis) as b:
            doomed.kill()
            assert b.wait_for_job(job)["result"]["cache"] == "miss"

            wait_for(lambda: b.stats()["workers"] == 1 and not b.stats()["running"])
            queued, process = begin(a, heir, new_module())
            a.worker("parse").suspend()
            unread = a.submit(new_module())
            wait_for(lambda: len(redis.client.keys("hlokiln:v1:alias:[^n]*")) == 2)
            a.kill()
            process.resume()
            assert b.wait_for_job(queued)["state"] == "done"
            assert "send the request again" in b.wait_for_job(unread)["error"]["detail"]
            assert b.stats()["compiles"] == 2


def test_a_module_whose_nodes_keep_dying_is_refused(tmp_path, redis):
    with Worker(tmp_path / "w1", redis) as third, api_node(tmp_path / "a", redis) as server:
        module = new_module()
        job, _ = begin(server, third, module)
        (attempts,) = redis.client.keys("hlokiln:v1:order:*")
        assert redis.client.incrby(attempts, 2) == 3  # This pretends that two nodes died before this one.
        third.kill()
        with Worker(tmp_path / "w2", redis):
            assert "3 worker nodes" in server.wait_for_job(job)["error"]["detail"]
            assert server.compile(new_module())["cache"] == "miss"


def test_sigterm_finishes_the_compile_and_leaves_the_queue_to_others(tmp_path, redis):
    with Worker(tmp_path / "w1", redis, "--drain-seconds=60") as leaving, api_node(tmp_path / "a", redis) as server:
        begun, process = begin(server, leaving, new_module())
        waiting = [server.submit(new_module()), *server.warm(new_module())]
        wait_for(lambda: server.stats()["queued"] == 2)
        leaving.process.terminate()
        leaving.wait_for_log("draining")
        process.resume()
        assert (leaving.process.wait(30), server.wait_for_job(begun)["state"]) == (0, "done")
        assert (leaving.log.count(" compiled "), "Traceback" in leaving.log) == (1, False), leaving.log
        with Worker(tmp_path / "w2", redis):
            assert [server.wait_for_job(job)["state"] for job in waiting] == ["done", "done"]


def test_a_rolling_upgrade(tmp_path, redis):
    release = tmp_path / "release"
    for package in ("emitters", "hlokiln", "service"):
        shutil.copytree(ROOT / package, release / package)
    (release / "emitters" / "improvement.py").touch()
    module, pinned, upgraded = new_module(), renamed(new_module()), {"PYTHONPATH": str(release)}
    with Server(tmp_path / "old", f"--redis-url={redis.url}") as old:
        before = old.client.compile(module)
        pinned_key = old.wait_for_job(*old.warm(pinned, pin="v1", target="aarch64"))["result"]["key"]
        with api_node(tmp_path / "early", redis, "--worker-wait-seconds=0.1", **upgraded) as early:
            assert "no compile workers" in problem(early.post(module), 503)
        with Worker(tmp_path / "w", redis, **upgraded), api_node(tmp_path / "new", redis, **upgraded) as new:
            after = new.client.compile(module)
            assert (after.key != before.key, after.manifest["compiler"] != before.manifest["compiler"]) == (True, True)
            assert "compiler's version" in new.get(f"/entries/{after.key}").json()["why"][0]
            assert bytes(old.client.fetch(after.key)) == bytes(after)
            assert bytes(old.client.compile(module)) == bytes(before)
            keys = wait_for(lambda: len(keys := new.get("/pins").json()["pins"][0]["keys"]) == 2 and keys)
            renewed = new.client.compile(pinned, "aarch64")
            assert (renewed.cache, [*keys.values()]) == ("hit", [pinned_key, renewed.key])
        assert old.log.count(" compiled ") == 2
