"""The routes, as any HTTP client sees them."""

import codecs
import gzip
import json
from urllib.parse import quote

import pytest
import yaml
import zstandard

from hlokiln import Artifact
from hlokiln.format import targets
from tests.service.harness import BINARY, ROOT, new_module, problem, renamed

EXCESS = {"allow_excess_precision": True}
EXCESS_QUERY = "options=" + quote(json.dumps(EXCESS))
CODINGS = {"gzip": gzip.compress, "zstd": zstandard.compress}


def test_a_miss_and_then_a_hit(server):
    module, before = renamed(new_module(), "first_of_its_name"), server.stats()
    first, second = server.compile({"module": module}), server.compile({"module": module})
    array = {"dtype": "f32", "shape": [4]}
    assert first == {
        "key": first["key"],
        "cache": "miss",
        "target": targets.resolve("host"),
        "artifact_url": f"/artifacts/{first['key']}",
        "signature": {"parameters": [array], "results": [array]},
        "size": len(server.get(first["artifact_url"]).data),
    }
    assert second == first | {"cache": "hit"}
    gained = {name: total - before[name] for name, total in server.stats().items()}
    assert gained.pop("saved_seconds") > 0
    assert 0 < gained.pop("bytes") < first["size"]
    assert {name: gain for name, gain in gained.items() if gain} == {
        "compiles": 1,
        "hits": 1,
        "misses": 1,
        "artifacts": 1,
    }


def test_the_same_module_however_it_was_saved_or_sent(server):
    module = new_module()
    key, envelope = server.compile(module)["key"], json.dumps({"module": module}, indent=2).encode()
    for body, media_type in [
        (module, "text/plain; charset=utf-8"),
        (module, "application/x-www-form-urlencoded"),  # This is curl's default Content-Type.
        (codecs.BOM_UTF8 + module.replace("\n", "\r\n").encode(), "text/plain"),
        (json.dumps(module), "application/json"),
        (codecs.BOM_UTF8 + b"\r\n" + envelope.replace(b"\n", b"\r\n"), "application/json"),
        (envelope.decode().encode("utf-16"), "application/json"),  # Windows PowerShell saves files as UTF-16.
        (json.dumps({"module": module, "target": None, "options": None}), "application/json"),
        (iter([envelope[:9], envelope[9:]]), "application/json"),
    ]:
        reply = server.compile(body, {"Content-Type": media_type})
        assert (reply["key"], reply["cache"]) == (key, "hit")


def test_the_query_and_the_envelope_give_the_same_key(server):
    module = new_module()
    key = server.compile({"module": module, "target": "aarch64", "options": EXCESS})["key"]
    for body in (module, {"module": module}):
        assert server.compile(body, query=f"?target=aarch64&{EXCESS_QUERY}")["key"] == key
        assert server.compile(body, query="?target=aarch64")["key"] != key
        assert server.compile(body, query=f"?{EXCESS_QUERY}")["key"] != key


def test_host_does_not_conflict_with_the_target_that_it_resolves_to(server):
    assert (
        server.post({"module": new_module(), "target": "host"}, query=f"?target={targets.resolve('host')}").status
        == 200
    )


def test_the_artifact_in_one_round_trip(server):
    module = new_module()
    reply = server.post(module, BINARY)
    assert (reply.headers["Content-Type"], reply.headers["Hlokiln-Cache"]) == ("application/octet-stream", "miss")
    assert reply.data == server.get(reply.headers["Content-Location"]).data
    for accept in ("*/*", "application/json, application/octet-stream;q=0.5", "application/octet-stream;q=0"):
        assert server.compile(module, {"Accept": accept})["key"] == Artifact(reply.data).key


def test_artifacts_and_their_parts_are_immutable(server):
    compiled = server.compile(new_module(), query="?target=x86-64-v3")
    url = compiled["artifact_url"]
    for part, content in {
        "": b"HLOKILN",
        "/manifest": compiled["key"].encode(),
        "/hlo": b"ENTRY",
        "/optimized-hlo": b"ENTRY",
        "/llvm": b"define",
        "/asm": b"ret",
    }.items():
        reply = server.get(url + part)
        assert (reply.status, content in reply.data) == (200, True), part
        assert "immutable" in reply.headers["Cache-Control"]
        again = server.get(url + part, {"If-None-Match": reply.headers["ETag"]})
        assert (again.status, again.data) == (304, b"")
        assert server.get(url + part, {"If-None-Match": '"another"'}).status == 200
    assert server.request("HEAD", url).headers["Content-Length"] == str(compiled["size"])
    assert "optimized-hlo" in problem(server.get(url + "/source"), 404)


@pytest.mark.parametrize("route", ["/artifacts/" + "0" * 64, "/artifacts/%ff/hlo", "/jobs/none", "/nowhere"])
def test_an_unknown_artifact_job_or_route_gets_404(server, route):
    assert problem(server.get(route), 404).startswith("there is no")


def test_a_wrong_method(server):
    reply = server.get("/compile")
    assert "GET /compile" in problem(reply, 405)
    assert reply.headers["Allow"] == "POST"


@pytest.mark.parametrize(
    ("body", "query", "status", "words"),
    [
        (b"", "", 400, "empty"),
        ({}, "", 400, '"module"'),
        ({"target": "host"}, "", 400, '"module"'),
        ({"module": 3}, "", 400, '"module" must be'),
        ('{"module":\n oops}', "", 400, "line 2"),
        (new_module().replace("wide)", "wide"), "", 400, "line "),
        (new_module().replace("y = f32[4]", "misfit = f32[5]"), "", 422, "misfit"),
        (new_module().replace("y =", "mystery =").replace("add(", "frobnicate("), "", 422, "frobnicate"),
        ({"module": new_module(), "taget": "host"}, "", 422, "'taget'"),
        ({"module": new_module(), "target": "z80"}, "", 422, "'z80'"),
        ({"module": new_module(), "target": ""}, "", 422, "unknown target"),
        ({"module": new_module(), "target": []}, "", 422, '"target" must be'),
        ({"module": new_module(), "target": "x86-64-v2"}, "?target=aarch64", 422, "'aarch64'"),
        ({"module": new_module(), "options": []}, "", 422, '"options" must be'),
        ({"module": new_module(), "options": {"fast": True}}, "", 422, "'fast'"),
        ({"module": new_module(), "options": {"allow_excess_precision": "no"}}, "", 422, "true or false"),
        (new_module(), "?target=z80", 422, "'z80'"),
        (new_module(), "?options=yes", 422, "JSON object"),
        (new_module(), "?allow_excess_precision=true", 422, "unknown query parameter"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_bad_request_gets_an_error_that_names_the_cause(server, body, query, status, words):
    assert words in problem(server.post(body, query=query), status)


@pytest.mark.parametrize(
    "body", [b"\xff\xfe\x00", b"\x0a\xff\xff\xff", b"[]", b"null", b'"\\ud800"', b"[" * 100_000], ids=len
)
def test_noise_is_refused(server, body):
    assert problem(server.post(body), 400)


@pytest.mark.parametrize("coding", CODINGS)
def test_compressed_bodies(server, coding):
    compress, headers = CODINGS[coding], {"Content-Encoding": coding}
    module = (new_module() + "".join(f"// {number**5}\n" for number in range(1000))).encode()
    key = server.compile(module)["key"]
    assert server.compile(compress(module), headers)["key"] == key
    assert server.compile(compress(module[:50]) + compress(module[50:]), headers)["key"] == key
    assert "ends early" in problem(server.post(compress(module)[:-2], headers), 400)
    assert f"not valid {coding}" in problem(server.post(module, headers), 400)
    assert "once decompressed" in problem(server.post(compress(module + b" " * 4_000_000), headers), 413)


def test_an_unknown_coding(server):
    assert "'br'" in problem(server.post(b"data", {"Content-Encoding": "br"}), 415)


def test_the_body_limit_holds_with_and_without_a_length(server):
    largest = new_module().ljust(4_000_000).encode()
    assert server.compile(largest)["cache"] == "miss"
    for body in (largest + b" ", iter([largest, b" "])):
        assert "4000000 bytes" in problem(server.post(body), 413)


def test_a_job_ends_with_the_reply_or_the_problem(server):
    module = renamed(new_module(), "a_jobs_own")
    job = server.wait_for_job(server.submit(module))
    assert (job["state"], job["result"]) == ("done", server.compile(module) | {"cache": "miss"})
    assert server.wait_for_job(server.submit(module))["result"]["cache"] == "hit"
    job = server.wait_for_job(server.submit("nonsense"))
    assert (job["state"], job["error"]) == ("failed", server.post("nonsense").json())


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://pages.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"},
        {"Host": "rebound.example", "Origin": "http://rebound.example"},
        {"Host": "rebound.example"},
    ],
    ids=str,
)
def test_pages_of_other_origins_are_refused(server, headers):
    module = new_module()
    assert "refused" in problem(server.post(module, headers), 403)
    assert "refused" in problem(server.get("/stats", headers), 403)
    assert server.compile(module)["cache"] == "miss"


def test_our_own_origin_and_links_are_served(server):
    for headers in (
        {"Origin": server.url, "Sec-Fetch-Site": "same-origin"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"},
        {"Host": "LOCALHOST:8000"},
        {"Host": "[::1]:8000"},
    ):
        assert server.get("/stats", headers).status == 200


def test_targets_health_and_metrics(server):
    assert server.get("/targets").json() == {"targets": list(targets.TARGETS), "host": targets.resolve("host")}
    assert server.get("/healthz").json() == {"status": "ok"}
    before = server.metric("hlokiln_misses_total")
    server.compile(new_module())
    assert server.metric("hlokiln_misses_total") == before + 1
    assert b"hlokiln_stage_seconds_bucket" in server.get("/metrics").data


def test_openapi_yaml_is_current(server):
    document = yaml.safe_load((ROOT / "openapi.yaml").read_text())
    assert document == server.get("/openapi.json").json(), "openapi.yaml is stale: run `make openapi`"


def test_the_examples_of_openapi_yaml_compile(server):
    document = yaml.safe_load((ROOT / "openapi.yaml").read_text())
    content = document["paths"]["/compile"]["post"]["requestBody"]["content"]
    examples = [example["value"] for form in content.values() for example in form.get("examples", {}).values()]
    assert [server.post(example).status for example in examples] == [200] * 5
