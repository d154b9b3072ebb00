"""The commands and the examples, against a real server."""

import json

import ml_dtypes
import numpy as np
import pytest

from service.cli import main
from tests.service.harness import ROOT, python

SOFTMAX = ROOT / "examples" / "softmax.hlo"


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
    with open("vast.npy", "wb") as file:  # The header claims more data than any address space holds.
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
