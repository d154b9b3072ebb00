"""Waiting, sharing, and the loss of workers, through a server with one compile worker."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

import hlokiln
from hlokiln.errors import QueueFull
from tests.service.harness import ASYNC, Server, has_ended, new_module, problem, renamed, wait_for

WAITING, RUNNING = 'hlokiln_jobs_waiting{pool="compile"}', 'hlokiln_jobs_running{pool="compile"}'


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("small"), HLOKILN_MAX_QUEUE="1", HLOKILN_JOB_SECONDS="3") as running:
        yield running


def test_equal_requests_in_flight_compile_once(server):
    module, before = new_module(), server.stats()
    with server.stalled():
        jobs = [server.submit(body) for body in [module, renamed(module), {"module": module}] * 4]
        for job in jobs:
            server.wait_for_job(job, "running")
    results = [server.wait_for_job(job)["result"] for job in jobs]
    assert sorted(result["cache"] for result in results) == ["joined"] * 11 + ["miss"]
    assert len({result["key"] for result in results}) == 1
    assert server.stats()["compiles"] == before["compiles"] + 1


def test_many_overlapping_requests_compile_each_module_once(server_on_redis):
    modules, before = [new_module() for _ in range(4)], server_on_redis.stats()
    bodies = [renamed(module, f"m{number % 10}") for module in modules for number in range(40)]
    with ThreadPoolExecutor(16) as threads:
        artifacts = list(threads.map(server_on_redis.client.compile, bodies))
    assert [len({bytes(each) for each in artifacts[start : start + 40]}) for start in range(0, 160, 40)] == [1] * 4
    assert [artifact.cache for artifact in artifacts].count("miss") == 4
    assert server_on_redis.stats()["compiles"] == before["compiles"] + 4


def test_hits_and_refusals_do_not_wait_behind_a_compile(server):
    cached = new_module()
    server.compile(cached)
    with server.stalled():
        first = server.submit(new_module())
        server.wait_for_job(first, "running")
        second = server.submit(new_module())
        assert server.compile(cached)["cache"] == server.compile(renamed(cached))["cache"] == "hit"
        assert server.post("nonsense").status == 400
        assert [server.get(job).json()["state"] for job in (first, second)] == ["running", "queued"]
    assert server.wait_for_job(second)["state"] == "done"


@pytest.mark.parametrize("fixture", ["server", "server_on_redis"])
def test_interactive_requests_go_before_warming(request, fixture):
    server, promoted = request.getfixturevalue(fixture), new_module()
    with server.stalled():
        jobs = server.warm(new_module())
        server.wait_for_job(jobs[0], "running")
        jobs += server.warm(new_module(), new_module(), promoted)
        wait_for(lambda: server.metric(WAITING) == 3)
        # There is one parser, so the later jobs are queued only after the first request has promoted its job.
        jobs += [server.submit(promoted), *(server.submit(new_module()) for _ in range(4))]
        wait_for(lambda: server.metric(WAITING) == 7)
    results = [server.wait_for_job(job)["result"] for job in jobs]
    created = {entry["key"]: entry["created"] for entry in server.get("/entries").json()["entries"]}
    times = [created[result["key"]] for result in results]
    assert times[3] == times[4] <= max(times[4:]) < min(times[1:3])
    assert [server.log.count(f"as {result['key']}") for result in results] == [1] * 9


def test_a_repeated_request_is_not_parsed(server):
    module = new_module()
    server.compile(module)
    with server.stalled("parse"):
        assert server.compile(module)["cache"] == "hit"


def test_a_client_that_hangs_up_does_not_cancel_the_compile(server):
    module, address = new_module(), urlsplit(server.url)
    with server.stalled():
        with socket.create_connection((address.hostname, address.port)) as connection:
            head = f"POST /compile HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(module)}\r\n\r\n"
            connection.sendall((head + module).encode())
            wait_for(lambda: server.metric(RUNNING))
        job = server.submit(module)
    assert server.wait_for_job(job)["result"]["cache"] == "joined"


def test_a_full_queue_answers_429_with_retry_after(small):
    cached = new_module()
    small.compile(cached)
    with ThreadPoolExecutor(1) as threads, small.stalled():
        jobs = [small.submit(new_module()), small.submit(new_module())]
        wait_for(lambda: small.metric(WAITING))
        for headers in (None, ASYNC):
            reply = small.post(new_module(), headers)
            assert ("full" in problem(reply, 429), reply.headers["Retry-After"]) == (True, "1")
        with pytest.raises(QueueFull):
            small.client.compile(new_module())
        assert small.compile(renamed(cached))["cache"] == "hit"
        refused = small.metric("hlokiln_failures_total")
        patient = threads.submit(hlokiln.Client(small.url, retries=30).compile, new_module())
        wait_for(lambda: small.metric("hlokiln_failures_total") > refused)
    assert patient.result().cache == "miss"
    assert [small.wait_for_job(job)["state"] for job in jobs] == ["done", "done"]


def test_a_time_out_fails_only_its_own_job(small):
    module = new_module()
    with small.stalled() as worker:
        stuck = small.submit(module)
        small.wait_for_job(stuck, "running")
        behind = small.submit(new_module())
        error = small.wait_for_job(stuck)["error"]
    assert (error["status"], error["type"]) == (422, "urn:hlokiln:compile-failed")
    assert "limit of 3 seconds" in error["detail"]
    assert small.wait_for_job(behind)["state"] == "done"
    wait_for(lambda: has_ended(worker))
    # The failure is remembered, so a retry occupies no worker.
    assert problem(small.post(renamed(module)), 422) == error["detail"]


def test_a_job_survives_the_death_of_its_worker(small):
    with small.stalled() as worker:
        job = small.submit(new_module())
        small.wait_for_job(job, "running")
        worker.kill()
    assert small.wait_for_job(job)["state"] == "done"


@pytest.mark.parametrize(("role", "pause"), [("parse", 0), ("compile", 0.3)])
def test_an_idle_worker_that_is_killed_is_replaced(small, role, pause):
    small.worker(role).kill()
    time.sleep(pause)  # pebble notices a death only at its next poll, so the cases come before and after that poll.
    assert small.compile(new_module())["cache"] == "miss"
