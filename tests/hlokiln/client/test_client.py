"""`Client` and `AsyncClient`, against a real server."""

import asyncio
import json

import numpy as np
import pytest

import hlokiln
from hlokiln import errors
from hlokiln.format import targets
from hlokiln.format.container import FORMAT_VERSION
from tests.hlokiln.support import with_format_version
from tests.service.harness import ROOT, new_module, python


def test_every_kind_of_module_argument(server, tmp_path):
    module, path = new_module(), tmp_path / "module.hlo"
    path.write_text(module)
    with hlokiln.Client(server.url + "/") as client:
        artifacts = [client.compile(form) for form in (module, module.encode(), path)]
        assert [artifact.cache for artifact in artifacts] == ["miss", "hit", "hit"]
        assert {bytes(artifact) for artifact in artifacts} == {bytes(client.fetch(artifacts[0].key))}
        assert artifacts[0].target == targets.resolve("host")
        with pytest.raises(TypeError, match="not int"):
            client.compile(3)
        with pytest.raises(errors.MalformedModule, match="To compile the file, pass Path"):
            client.compile(str(path))
    assert client.compile(module).cache == "hit"  # A closed client connects again.


def test_a_dict_compiles_saves_and_loads(server, tmp_path):
    request = json.loads((ROOT / "examples" / "request.json").read_text())
    artifact = server.client.compile(request["module"])
    assert server.compile(request)["key"] == artifact.key
    artifact.save(tmp_path / "saved.kiln")
    x = np.linspace(-1, 1, 4, dtype=np.float32)
    for run in (artifact.load(), hlokiln.load(bytes(artifact)), hlokiln.load(tmp_path / "saved.kiln")):
        np.testing.assert_allclose(run(x, x + 1)[0], np.tanh(x * (x + 1)), rtol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "error", "status"),
    [
        (["nonsense"], errors.MalformedModule, 400),
        ([new_module().replace("y = f32[4]", "y = f32[5]")], errors.InvalidModule, 422),
        ([new_module(), "z80&target=host"], errors.InvalidRequest, 422),
        ([new_module(), "host", {"fast": True}], errors.InvalidRequest, 422),
        ([b" " * 20_000_000], errors.ModuleTooLarge, 413),
    ],
)
def test_the_client_raises_the_error_that_the_service_reports(server, arguments, error, status):
    with pytest.raises(error) as caught:
        server.client.compile(*arguments)
    assert (caught.value.problem["status"], caught.value.problem["detail"]) == (status, str(caught.value))


def test_an_absent_service_or_a_bad_url_gives_a_clear_error(unanswered_url):
    with pytest.raises(errors.ServiceUnavailable, match=r"no answer .*:\d+: \[Errno \d+\] Connection refused$"):
        hlokiln.Client(unanswered_url, retries=1).compile(new_module())
    with pytest.raises(ValueError, match="http://"):
        hlokiln.Client(unanswered_url.removeprefix("http://"))


def test_the_wait_for_a_reply_times_out(server):
    with server.stalled(), pytest.raises(errors.ServiceUnavailable, match="timed out"):
        hlokiln.Client(server.url, timeout=0.1).compile(new_module())
    server.compile(new_module())  # This waits for the abandoned compile, so that no other test counts it.


def test_the_local_cache_stands_in_for_the_service(server, unanswered_url, tmp_path, monkeypatch):
    module = new_module()
    served = hlokiln.Client(server.url, local_cache=tmp_path).compile(module)
    monkeypatch.setenv("HLOKILN_LOCAL_CACHE", str(tmp_path))
    assert hlokiln.Client(server.url).compile(module).cache == "hit"
    offline = hlokiln.Client(unanswered_url, retries=0)
    assert (offline.compile(module).cache, bytes(offline.compile(module))) == ("local", bytes(served))
    for other in ([new_module()], [module, "aarch64"], [module, "host", {"allow_excess_precision": True}]):
        with pytest.raises(errors.ServiceUnavailable):
            offline.compile(*other)
    (kept,) = tmp_path.rglob("*.kiln")
    kept.write_bytes(kept.read_bytes()[:-1])
    with pytest.raises(errors.ServiceUnavailable):
        offline.compile(module)
    # If the folder cannot be written, the compile still succeeds.
    assert hlokiln.Client(server.url, local_cache=kept).compile(module).cache == "hit"


def test_the_local_cache_serves_host_with_any_level_of_the_machine(server, unanswered_url, tmp_path, monkeypatch):
    module, offline = new_module(), hlokiln.Client(unanswered_url, retries=0, local_cache=tmp_path)
    for target in ("x86-64-v3", "x86-64-v4"):
        hlokiln.Client(server.url, local_cache=tmp_path).compile(module, target)
    monkeypatch.setattr(targets, "why_not_runnable", lambda target: target == "aarch64")
    assert (targets.resolve("host"), offline.compile(module).target) == ("x86-64-zen4", "x86-64-v4")
    monkeypatch.setattr(targets, "why_not_runnable", lambda target: target != "x86-64-v2")
    with pytest.raises(errors.ServiceUnavailable):
        offline.compile(module)


def test_the_local_cache_leaves_the_entry_of_a_later_release_alone(server, unanswered_url, tmp_path):
    module = new_module()
    online, offline = (hlokiln.Client(url, retries=0, local_cache=tmp_path) for url in (server.url, unanswered_url))
    served = bytes(online.compile(module))
    (kept,) = tmp_path.rglob("*.kiln")
    kept.write_bytes(newer := with_format_version(served, FORMAT_VERSION + 1))
    with pytest.raises(errors.ServiceUnavailable):
        offline.compile(module)
    online.compile(module)
    assert (kept.read_bytes(), bytes(offline.compile(module))) == (newer, served)


@pytest.mark.anyio
async def test_the_async_client_does_not_block_the_event_loop(server):
    async with hlokiln.AsyncClient(server.url, retries=0) as client:
        cached = await client.compile(new_module())
        with server.stalled():
            waiting = asyncio.gather(*map(client.compile, [new_module()] * 20))
            assert bytes(await client.fetch(cached.key)) == bytes(cached)
            assert not waiting.done()
        assert [artifact.cache for artifact in await waiting].count("miss") == 1
        with pytest.raises(errors.MalformedModule):
            await client.compile("nonsense")


def test_a_forked_child_does_not_use_its_parents_connection(server):
    program = f"""
import os, psutil, hlokiln
client = hlokiln.Client()
client.compile({new_module()!r})
inherited = psutil.Process().net_connections()
if os.fork() == 0:
    client.compile({new_module()!r})
    print(len({{each.laddr for each in psutil.Process().net_connections()}} - {{inherited[0].laddr}}), flush=True)
    os._exit(0)
os.wait()
"""
    assert python(server, "-c", program) == "1\n"


def test_the_compiler_and_the_client_load_none_of_the_services_libraries(server):
    program = f"""
import sys, emitters, hlokiln
emitters.compile({new_module()!r}).load()
hlokiln.Client().compile({new_module()!r})
print(sorted({{"fastapi", "jax", "jaxlib", "pydantic", "redis", "service"}} & sys.modules.keys()))
"""
    assert python(server, "-c", program) == "[]\n"
