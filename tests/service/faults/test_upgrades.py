"""Real nodes of three releases on one store: the first release, this one, and one with a made-up artifact format."""

import re
import shutil
from contextlib import ExitStack

import pytest

from hlokiln.errors import InvalidRequest
from tests.service.harness import BINARY, FIRST_HOST, PACKAGES, PROGRAM, ROOT, Server, new_module, renamed, wait_for

QUERY = f"?target={FIRST_HOST}"


@pytest.fixture(scope="module")
def future(tmp_path_factory):
    folder = tmp_path_factory.mktemp("future")
    for package in PACKAGES:
        shutil.copytree(ROOT / package, folder / package)
    container = folder / "hlokiln" / "format" / "container.py"
    source, count = re.subn(r"(?m)^(FORMAT_VERSION|    version) = \d.*", r"\1 = 1000", container.read_text())
    assert count == 2
    container.write_text(source)
    return {"program": PROGRAM, "PYTHONPATH": str(folder)}


def pinned_keys(server):
    return {(pin["label"], key) for pin in server.get("/pins").json()["pins"] for key in pin["keys"].values()}


@pytest.mark.parametrize("store", ["redis", "sqlite"])
def test_older_nodes_leave_a_newer_format_and_its_pins_alone(tmp_path, request, released, future, store):
    shared = f"--data-dir={tmp_path / 'data'}"
    if store == "redis":
        shared = f"--redis-url={request.getfixturevalue('redis').url}"
    early, late, loose = (renamed(new_module(), name) for name in ("early", "late", "loose"))

    with ExitStack() as running:
        # With this budget, the released node evicts everything that it can reach.
        old = running.enter_context(Server(tmp_path / "old", shared, "--cache-bytes=1", **released))
        old_key = old.wait_for_job(*old.warm(early, pin="before", target=FIRST_HOST))["result"]["key"]
        new = running.enter_context(Server(tmp_path / "new", shared, "--memory-cache-bytes=0", **future))
        wait_for(lambda: len(pinned_keys(new)) == 2)
        job = new.warm(late, pin="after", target=FIRST_HOST)[0]
        new.wait_for_job(job)
        artifacts = {module: new.post(module, BINARY, QUERY).data for module in (early, late, loose)}
        keys = [new.compile(module, query=QUERY)["key"] for module in artifacts]
        pins = {("before", keys[0]), ("after", keys[1])}
        assert pinned_keys(new) == pins | {("before", old_key)}
        assert (set(new.cached_keys()), old.cached_keys()) == ({old_key, *keys}, [old_key])

        current = running.enter_context(Server(tmp_path / "current", shared))
        for older in (old, current):
            for module in (late, loose):  # A compile looks up the last module of the same name.
                assert older.post(module, query=QUERY).status == 200
            for key in keys:
                for route in ("/artifacts/{}", "/artifacts/{}/hlo", "/entries/{}", "/admin/artifacts/{}"):
                    assert older.get(route.format(key)).status == 404
                assert older.request("PUT", f"/pins/other/{key}").status == 404
                assert older.request("DELETE", f"/entries/{key}").status in (404, 409)
            for route in (job, "/pins", "/entries", "/stats", "/admin", "/admin/artifacts", "/admin/recompiles"):
                assert older.get(route).status == 200, route
        wait_for(lambda: old.metric("hlokiln_evictions_total"))
        wait_for(lambda: len(pinned_keys(current)) == 5)  # This release has compiled both pins for itself.
        for label in ("before", "after"):
            assert old.request("DELETE", f"/pins/{label}").status == 204

        assert pinned_keys(new) == pins
        for module, data in artifacts.items():
            reply = new.post(module, BINARY, QUERY)
            assert (reply.headers["Hlokiln-Cache"], reply.data) == ("hit", data)
    assert not re.search("Traceback|damaged", old.log + current.log + new.log)


def test_a_released_node_leaves_alone_what_carries_a_later_option(tmp_path, redis, released):
    shared, strict = f"--redis-url={redis.url}", {"allow_contraction": False}
    with Server(tmp_path / "new", shared) as new:
        new.wait_for_job(*new.warm(new_module(), pin="default", target=FIRST_HOST))
        key = new.wait_for_job(*new.warm(new_module(), pin="strict", options=strict, target=FIRST_HOST))["result"][
            "key"
        ]
        with new.stalled():
            queued = new.warm(new_module(), new_module(), options=strict, target=FIRST_HOST)
            with Server(tmp_path / "old", shared, **released) as old:
                old.wait_for_log("pinned as 'strict': unknown option")
                wait_for(lambda: len(pinned_keys(old)) == 3)  # It has renewed the pin that has default options.
                assert [old.get(route).status for route in (f"/artifacts/{key}", "/admin/jobs", *queued)] == [200] * 4
        assert [new.wait_for_job(job)["state"] for job in queued] == ["done", "done"]
        assert ("strict", key) in pinned_keys(new)
    assert (old.log.count(" compiled "), "Traceback" in old.log) == (1, False)


def test_a_client_on_a_newer_cpu_takes_the_best_level_that_a_released_node_knows(tmp_path, released, monkeypatch):
    monkeypatch.setattr("hlokiln.format.targets.why_not_runnable", lambda target: target == "aarch64")
    with Server(tmp_path, **released) as old:
        assert [old.client.compile(new_module()).target for _ in range(2)] == ["x86-64-v4"] * 2
        assert old.log.count("with 422") == 2  # Each of the two newer levels is asked for once.
        with pytest.raises(InvalidRequest, match="unknown target"):
            old.client.compile(new_module(), "x86-64-zen4")
