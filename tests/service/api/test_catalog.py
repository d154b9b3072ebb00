"""The budget, pins, and the routes that manage the cache, on both stores."""

import hashlib

import pytest

from tests.service.harness import RedisServer, Server, new_module, problem, renamed, wait_for


@pytest.fixture(scope="module", params=["sqlite", "redis"])
def tight(request, tmp_path_factory):
    """A server whose budget is too small for any entry, so it keeps only the latest entry and the pinned ones."""
    folder = tmp_path_factory.mktemp("tight")
    with RedisServer(folder) as redis:
        flags = [f"--redis-url={redis.url}"] if request.param == "redis" else []
        with Server(folder, "--cache-bytes=1", *flags) as running:
            yield running
    assert "Traceback" not in running.log


def test_the_budget_evicts_all_but_the_pinned(tight):
    by_key, warmed, loose, latest = (new_module() for _ in range(4))
    first = tight.compile(by_key)["key"]
    assert tight.request("PUT", f"/pins/v1.0/{first}").json()["label"] == "v1.0"
    second = tight.wait_for_job(*tight.warm(warmed, pin="v1.0"))["result"]["key"]
    tight.compile(loose)
    last = tight.compile(latest)["key"]
    wait_for(lambda: set(tight.cached_keys()) == {first, second, last})
    assert [tight.compile(module)["cache"] for module in (by_key, warmed)] == ["hit", "hit"]
    wait_for(lambda: tight.metric("hlokiln_evictions_total"))
    assert tight.compile(loose)["cache"] == "miss"
    assert "pinned as v1.0" in problem(tight.request("DELETE", f"/entries/{first}"), 409)

    assert tight.request("DELETE", f"/pins/v1.0/{first}").status == 204
    assert [[*pin["keys"].values()] for pin in tight.get("/pins").json()["pins"]] == [[second]]
    assert [tight.request("DELETE", "/pins/v1.0").status for _ in range(2)] == [204, 404]
    last = tight.compile(new_module())["key"]
    wait_for(lambda: tight.cached_keys() == [last])


def test_a_deleted_entry_is_compiled_again(tight):
    module = new_module()
    key = tight.compile(module)["key"]
    assert [tight.request("DELETE", f"/entries/{key}").status for _ in range(2)] == [204, 404]
    assert tight.get(f"/artifacts/{key}").status == 404
    assert tight.compile(module)["cache"] == "miss"


def test_missing_reports_the_digests_that_are_not_cached(tight):
    sent, unsent = new_module(), new_module()
    digests = [hashlib.sha256(module.encode()).hexdigest() for module in (sent, unsent)]

    def missing(**fields):
        return tight.request("POST", "/missing", json={"digests": digests, **fields}).json()["missing"]

    key = tight.compile(sent, query="?target=aarch64")["key"]
    assert missing(target="aarch64") == digests[1:]
    assert missing(target="x86-64-v2") == missing(target="aarch64", options={"allow_excess_precision": True}) == digests
    tight.request("DELETE", f"/entries/{key}")
    assert missing(target="aarch64") == digests


def test_listing_and_searching(server):
    modules = [renamed(new_module(), f"Sought_{number}") for number in range(3)]
    keys = [server.compile(module)["key"] for module in modules]
    server.compile(modules[0])

    def page(query):
        return server.get(f"/entries?{query}").json()

    wait_for(lambda: page(f"search={keys[0][:20]}")["entries"][0]["hits"] == 1)
    first = page("search=sought_&limit=2")
    second = page(f"search=sought_&limit=2&cursor={first['next']}")
    assert [entry["key"] for entry in first["entries"] + second["entries"]] == [keys[0], keys[2], keys[1]]
    assert "next" not in second
    assert page("search=sought_&target=aarch64") == {"entries": []}


def test_a_pin_needs_the_whole_module(server):
    values = ", ".join(map(str, range(20_000)))
    module = f"HloModule m\nENTRY e {{\n ROOT c = s32[20000] constant({{{values}}})\n}}"
    assert "POST /warm" in problem(server.request("PUT", f"/pins/big/{server.compile(module)['key']}"), 409)


@pytest.mark.parametrize(
    ("method", "route", "body", "words"),
    [
        ("GET", "/entries?limit=0", None, "limit"),
        ("DELETE", "/pins/a%20b", None, "label"),
        ("POST", "/missing", {"digests": ["abc"]}, "digests.0"),
        ("POST", "/missing", {"digests": ["0" * 64], "target": "z80"}, "z80"),
        ("POST", "/warm", {"modules": ["a"]}, "modules.0"),
        ("POST", "/warm", {"modules": [], "pinn": "a"}, "pinn"),
    ],
)
def test_a_bad_request_gets_an_error_that_names_the_cause(server, method, route, body, words):
    assert words in problem(server.request(method, route, json=body), 422)


def test_an_entry_expires_after_its_time_to_live(tmp_path):
    with Server(tmp_path, "--cache-ttl-seconds=0.2") as server:
        module = new_module()
        server.compile(module)
        wait_for(lambda: server.stats()["evictions"] == 1)
        assert server.compile(module)["cache"] == "miss"
