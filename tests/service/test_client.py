"""hlokiln.Client, the commands and the examples, against a real server."""

import asyncio
import json

import ml_dtypes
import numpy as np
import pytest

import hlokiln
from hlokiln import errors
from hlokiln.format import targets
from service.cli import main
from tests.service.harness import ROOT, new_module, python

SOFTMAX = ROOT / "examples" / "softmax.hlo"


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
    assert client.compile(module).cache == "hit"  # Closing drops only the connections.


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
def test_the_servers_error_is_raised_here(server, arguments, error, status):
    with pytest.raises(error) as caught:
        server.client.compile(*arguments)
    assert (caught.value.problem["status"], caught.value.problem["detail"]) == (status, str(caught.value))


def test_a_service_that_is_not_there(unanswered_url):
    with pytest.raises(errors.ServiceUnavailable, match=r"no answer .*:\d+: \[Errno \d+\] Connection refused$"):
        hlokiln.Client(unanswered_url, retries=1).compile(new_module())
    with pytest.raises(ValueError, match="http://"):
        hlokiln.Client(unanswered_url.removeprefix("http://"))


def test_the_clients_time_out(server):
    with server.stalled(), pytest.raises(errors.ServiceUnavailable, match="timed out"):
        hlokiln.Client(server.url, timeout=0.1).compile(new_module())
    server.compile(new_module())  # Waits for the abandoned compile, which would upset another test's counts.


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
    # A folder that cannot be written costs only the copy.
    assert hlokiln.Client(server.url, local_cache=kept).compile(module).cache == "hit"


@pytest.mark.anyio
async def test_the_async_client_leaves_the_loop_free(server):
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


def test_the_examples(server):
    assert "sum to [1. 1. 1. 1. 1. 1. 1. 1.]" in python(server, ROOT / "examples" / "softmax.py")
    assert float(python(server, ROOT / "examples" / "from_jax.py").split()[-1]) < 1e-4


def test_compile_inspect_and_run(command):
    key = command("compile", SOFTMAX).splitlines()[0].split()[-1]
    assert "cache hit" in command("compile", SOFTMAX, "-o", "again.kiln")
    assert key not in command("compile", SOFTMAX, "-o", "wide.kiln", "--allow-excess-precision")
    assert "aarch64" in command("compile", SOFTMAX, "-o", "arm.kiln", "--target", "aarch64")

    assert "parameters  f32[8,64]" in command("inspect", "softmax.kiln")
    assert command("inspect", key).startswith(command("inspect", "again.kiln"))
    assert json.loads(command("inspect", key, "--part", "manifest"))["key"] == key
    assert "exponential" in command("inspect", key, "--part", "hlo")
    assert "ret" in command("inspect", "arm.kiln", "--part", "asm")

    np.save("x.npy", np.zeros((8, 64), np.float32))
    assert command("run", "softmax.kiln", "x.npy").startswith("f32[8,64]\n[[0.015625")
    command("run", key, "x.npy", "-o", "results.npz")
    np.testing.assert_array_equal(np.load("results.npz")["arr_0"], np.full((8, 64), 1 / 64))


def test_narrow_types_pass_through_files(command, tmp_path):
    (tmp_path / "negate.hlo").write_text(
        "HloModule m\nENTRY e {\n x = bf16[2] parameter(0)\n ROOT y = bf16[2] negate(x)\n}"
    )
    np.save("x.npy", np.array([1.5, -2], ml_dtypes.bfloat16))
    command("compile", "negate.hlo")
    command("run", "negate.kiln", "x.npy", "-o", "y.npz")
    assert np.load("y.npz")["arr_0"].view(ml_dtypes.bfloat16).tolist() == [-1.5, 2]


def test_the_commands_explain_mistakes(command, tmp_path, unanswered_url, monkeypatch):
    (tmp_path / "bad.hlo").write_text("HloModule m\nENTRY {{")
    np.save("short.npy", np.zeros(3, np.float32))
    command("compile", SOFTMAX)
    assert "line 2" in command("compile", "bad.hlo", status=1)
    assert "no answer" in command("compile", SOFTMAX, "--url", unanswered_url, status=1)
    assert "http://" in command("compile", SOFTMAX, "--url", "kiln", status=2)
    assert "No such file" in command("compile", SOFTMAX, "-o", "missing/out.kiln", status=1)
    assert "softmax.hlo: this is not an hlokiln artifact" in command("inspect", SOFTMAX, status=1)
    assert "b99367 is neither a file nor a key" in command("inspect", "b99367", status=1)
    assert "no artifact" in command("inspect", "0" * 64, status=1)
    assert "takes (f32[8,64])" in command("run", "softmax.kiln", status=2)
    mismatch = "short.npy holds float32 of shape (3,), not float32 of shape (8, 64)"
    assert mismatch in command("run", "softmax.kiln", "short.npy", status=1)
    assert "not a usable .npy" in command("run", "softmax.kiln", "bad.hlo", status=1)
    with open("vast.npy", "wb") as file:  # More than any address space holds.
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (1 << 58,)})
    assert "out of memory" in command("run", "softmax.kiln", "vast.npy", status=1)
    monkeypatch.setenv("HLOKILN_TOKEN", "“pasted”")
    assert "Error: the token has characters" in command("compile", SOFTMAX, status=2)


def test_the_help_shows_where_to_start(command):
    text = command("--help")
    assert "hlokiln serve\n    hlokiln compile examples/softmax.hlo\n" in text
    assert "..." not in text.partition("Commands:")[2]


@pytest.mark.parametrize("name", main.commands)
def test_every_command_and_setting_is_documented(command, name):
    assert f"Example: hlokiln {name}" in command(name, "--help")
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    flags = [flag for parameter in main.commands[name].params for flag in parameter.opts if flag.startswith("--")]
    assert [flag for flag in flags if flag not in manual] == []
