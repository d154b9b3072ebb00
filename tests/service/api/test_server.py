"""Starting, stopping and restarting."""

import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.service.harness import (
    HLOKILN,
    Server,
    environment,
    has_ended,
    new_module,
    problem,
    renamed,
    wait_for,
)


@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_a_restart_keeps_the_cache(tmp_path, request, store):
    redis = request.getfixturevalue("redis") if store == "redis" else None
    flags, module = [f"--redis-url={redis.url}"] if redis else [], new_module()
    with Server(tmp_path, *flags) as first:
        artifact = first.client.compile(module)
        children = psutil.Process(first.process.pid).children(recursive=True)
        first.process.kill()  # The node can write nothing more, so whatever it answered must already be stored.
        wait_for(lambda: all(map(has_ended, children)))
    if redis:
        redis.stop()
        redis.start()
    # The second server has no workers, so it can answer only from the cache.
    with Server(tmp_path, *flags, "--workers=0", "--worker-wait-seconds=0.1") as second:
        for body in (module, renamed(module)):
            again = second.client.compile(body)
            assert (again.cache, bytes(again)) == ("hit", bytes(artifact))
        assert second.stats()["compiles"] == 1
        reply = second.post(new_module())
        assert ("no compile workers" in problem(reply, 503), reply.headers["Retry-After"]) == (True, "1")
    assert second.data_dir.exists() == (store == "sqlite")


def test_sigterm_finishes_accepted_work_and_leaves_nothing_behind(tmp_path):
    # The folder will hold a Unix socket, and `tmp_path` can be too long for a socket's path.
    temporary = tempfile.mkdtemp()
    with Server(tmp_path, TMPDIR=temporary) as server, ThreadPoolExecutor(1) as threads:
        children = psutil.Process(server.process.pid).children(recursive=True)
        with server.stalled():
            waiting = threads.submit(server.compile, new_module())
            wait_for(lambda: server.metric('hlokiln_jobs_running{pool="compile"}'))
            server.process.terminate()
            server.wait_for_log("Shutting down")
        assert waiting.result()["cache"] == "miss"
        assert server.process.wait(30) == 0
    wait_for(lambda: all(map(has_ended, children)))
    os.rmdir(temporary)  # This fails unless the folder is empty.
    assert all(" INFO " in line for line in server.log.splitlines()), server.log


def test_a_stopping_node_answers_503_for_what_it_cannot_finish(tmp_path):
    with Server(tmp_path, "--drain-seconds=0") as server, server.stalled(), ThreadPoolExecutor(1) as threads:
        job, waiting = server.submit(new_module()), threads.submit(server.post, new_module())
        wait_for(lambda: server.metric('hlokiln_jobs_waiting{pool="compile"}'))
        server.process.terminate()
        assert "shutting down" in problem(waiting.result(), 503)
    assert server.process.returncode == 0
    with Server(tmp_path, "--workers=0") as server:
        assert "shutting down" in server.wait_for_job(job)["error"]["detail"]


def test_the_limit_on_memory(tmp_path):
    table = f"HloModule m\nENTRY e {{\n ROOT c = f64[7000000] constant({{{'1,' * 6_999_999}1}})\n}}"
    with Server(tmp_path, f"--job-memory-bytes={64 << 20}") as server:
        assert f"limit of {64 << 20} bytes" in problem(server.post(table), 422)
        assert "--job-memory-bytes" in problem(server.post(new_module().ljust(17 << 20)), 413)
        assert server.compile(new_module())["cache"] == "miss"


def refusal(folder, *flags, **variables):
    command = [HLOKILN, "serve", "--port=0", f"--data-dir={folder}", *flags]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60, env=environment(**variables))
    assert ended.returncode != 0
    assert "Traceback" not in ended.stderr
    return ended.stderr


def test_serving_beyond_loopback_takes_a_flag(tmp_path):
    assert "--allow-unauthenticated" in refusal(tmp_path, "--host=0.0.0.0")
    assert "--allow-unauthenticated" in refusal(tmp_path, HLOKILN_HOST="::")


def test_a_port_that_is_taken(tmp_path, server):
    assert "already in use" in refusal(tmp_path, "--port=" + server.url.rpartition(":")[2])
