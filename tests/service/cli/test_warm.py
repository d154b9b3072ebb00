"""`hlokiln warm` and HLOKILN_RECORD, against a real server."""

import codecs
import json
from xml.etree import ElementTree

import hlokiln
from tests.service.harness import Server, new_module, python


def states(output):
    return {(module["path"], module["target"]): module["state"] for module in json.loads(output)["modules"]}


def save(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(new_module())


def test_only_what_is_missing_is_sent_and_a_bad_module_fails_alone(server, command, tmp_path):
    save(tmp_path, "models/a.hlo", "models/deep/b [1].txt", "models/.hidden.hlo", "models/README.md")
    words = ["warm", "models", "--target=aarch64", "--target=x86-64-v2", "--json"]
    everything = [
        (f"models/{name}", target) for name in ("a.hlo", "deep/b [1].txt") for target in ("aarch64", "x86-64-v2")
    ]
    assert states(command(*words, "--check", status=1)) == dict.fromkeys(everything, "missing")
    assert states(command(*words)) == dict.fromkeys(everything, "compiled")
    before = server.stats()
    assert states(command(*words)) == states(command(*words, "--check")) == dict.fromkeys(everything, "cached")
    assert server.stats() == before

    save(tmp_path, "models/c.hlo")
    (tmp_path / "models/bad<&\x1b.hlo").write_text("HloModule m\nENTRY {{")
    (tmp_path / "models/empty.hlo").touch()
    (tmp_path / "models/huge.hlo").write_text(new_module().ljust(4_000_001))
    table = command("warm", "models/*.hlo", "--target=aarch64", "--junit=report.xml", status=1)
    assert table.splitlines()[-1] == "1 cached, 3 failed, 1 compiled"
    report = ElementTree.parse(tmp_path / "report.xml").getroot()
    assert (report.get("tests"), report.get("failures")) == ("5", "3")
    assert "line 2" in report.find("testcase/failure").get("message")


def test_a_manifest_and_a_pin(server, command, tmp_path):
    save(tmp_path, "release/a.hlo", "release/b.hlo")
    wide = {"allow_excess_precision": True}
    manifest = {"modules": [{"path": "a.*", "targets": ["aarch64"], "options": wide}]}
    (tmp_path / "release/all.warm.json").write_bytes(codecs.BOM_UTF8 + json.dumps(manifest).encode())
    assert states(command("warm", "release/all.warm.json", "--json")) == {("release/a.hlo", "aarch64"): "compiled"}
    assert server.client.compile(tmp_path / "release/a.hlo", "aarch64", wide).cache == "hit"
    assert command("warm", "release", "--pin=v2").endswith("1 cached, 1 compiled\n")
    assert [pin["label"] for pin in server.get("/pins").json()["pins"]].count("v2") == 2


def test_contraction_can_be_turned_off_and_is_only_named_then(server, command, tmp_path, monkeypatch):
    save(tmp_path, "a.hlo")
    command("warm", "a.hlo", "--pin=contracted")
    command("warm", "a.hlo", "--pin=uncontracted", "--no-allow-contraction")
    options = {pin["label"]: pin["options"] for pin in server.get("/pins").json()["pins"]}
    assert options["contracted"] == {"allow_excess_precision": False}  # A released node can renew this pin.
    assert options["uncontracted"] == {"allow_excess_precision": False, "allow_contraction": False}

    monkeypatch.setenv("HLOKILN_ALLOW_CONTRACTION", "0")
    assert "cache hit" in command("compile", "a.hlo")
    assert hlokiln.Artifact((tmp_path / "a.kiln").read_bytes()).manifest["options"]["allow_contraction"] is False

    # A released service refuses an option that it does not know, so the default must not be sent.
    monkeypatch.setenv("HLOKILN_RECORD", "sent")
    command("compile", "a.hlo", "--allow-contraction")
    (manifest,) = (tmp_path / "sent").glob("*.warm.json")
    assert json.loads(manifest.read_text())["modules"][0]["options"] == {"allow_excess_precision": False}


def test_wrong_usage_gets_an_error_that_names_the_cause(command, tmp_path, unanswered_url):
    save(tmp_path, "a.hlo")
    (tmp_path / "bad.warm.json").write_text('{"modules": [{"paht": "a.hlo"}]}')
    assert "no modules in absent" in command("warm", "absent", status=2)
    assert "modules: 0: path" in command("warm", "bad.warm.json", status=2)
    assert "cannot --pin" in command("warm", "a.hlo", "--check", "--pin=v1", status=2)
    assert "pin" in command("warm", "a.hlo", "--pin=no spaces", status=1)
    command("warm", "a.hlo")
    # An empty label comes from a variable that CI left unset.
    assert "pin" in command("warm", "a.hlo", "--pin=", status=1)
    (tmp_path / "outer.warm.json").write_text('{"modules": [{"path": "bad.warm.json"}]}')
    assert "cannot include another" in command("warm", "outer.warm.json", status=2)
    assert "no answer" in command("warm", "a.hlo", "--url", unanswered_url, status=1)


def test_a_warmed_jax_program_compiles_nothing(server, command, tmp_path):
    program = """
import hlokiln, jax, numpy as np
def step(x):
    return jax.numpy.tanh(x) * np.arange(100, dtype=np.float32)
print(hlokiln.jit(step)(np.ones(100, np.float32))[7])
"""
    printed = python(server, "-c", program, HLOKILN_RECORD="recorded")
    with Server(tmp_path / "fresh", "--max-queue=1") as fresh:
        # These are more modules than the server's queue holds.
        save(tmp_path, *(f"more/{number}.hlo" for number in range(3)))
        assert set(states(command("warm", "recorded", "more", "--json", "--url", fresh.url)).values()) == {"compiled"}
        before = fresh.stats()
        assert python(fresh, "-c", program) == printed
        assert (fresh.stats()["compiles"], fresh.stats()["hits"]) == (before["compiles"], before["hits"] + 1)
