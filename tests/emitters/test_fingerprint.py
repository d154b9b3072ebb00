"""The fingerprint covers the source that decides an artifact's bytes, and nothing else."""

import json
import shutil
from pathlib import Path

import pytest

from emitters import fingerprint
from tests.hlokiln.support import MODULES_OF_NUMPY_TYPES, in_new_process

ROOT = Path(__file__).parents[2]


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """A copy of the source, which the fingerprint reads in place of the real one."""
    for package in ("emitters", "hlokiln"):
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    moved = {name: tmp_path / name for name in fingerprint._COVERED_PACKAGES}
    monkeypatch.setattr(fingerprint, "_COVERED_PACKAGES", moved)
    return tmp_path


def is_changed_by(path):
    before = fingerprint.compiler_fingerprint.__wrapped__()
    path.parent.mkdir(exist_ok=True)
    with path.open("a") as source:
        source.write("# A change.\n")
    return fingerprint.compiler_fingerprint.__wrapped__() != before


def test_neither_the_folder_nor_the_line_ends_matter(request):
    before, copy = fingerprint.compiler_fingerprint(), request.getfixturevalue("copy")
    source = copy / "emitters/pipeline.py"
    source.write_bytes(source.read_bytes().replace(b"\n", b"\r\n"))
    assert fingerprint.compiler_fingerprint.__wrapped__() == before


def test_a_change_to_the_compiler_or_the_format_counts(copy):
    names = ["emitters/pipeline.py", "emitters/hlo/rules/checks.py", "emitters/cpu/pool.ll", "hlokiln/format/abi.py"]
    assert [name for name in names if not is_changed_by(copy / name)] == []


def test_other_code_and_stray_files_do_not_count(copy):
    other_code = """hlokiln/__init__.py hlokiln/adapters/jitted.py hlokiln/client/transport.py hlokiln/runtime/linker.py
        emitters/debug/__init__.py emitters/export/__init__.py emitters/simulator/__init__.py"""
    strays = """pipeline.py~ pipeline.py.orig .pipeline.py.swp .#pipeline.py #pipeline.py# __pycache__/pipeline.pyc
        .ipynb_checkpoints/pipeline-checkpoint.py"""
    names = [*other_code.split(), *(f"emitters/{name}" for name in strays.split())]
    assert [name for name in names if is_changed_by(copy / name)] == []


def test_the_covered_files_are_those_that_a_compile_uses():
    program = """
import json, sys
opened, called = set(), set()
sys.addaudithook(lambda event, arguments: event == "open" and opened.add(str(arguments[0])))
import emitters
from emitters import fingerprint
fingerprint.compiler_fingerprint = lambda: "It would open every covered file."
sys.setprofile(lambda frame, event, _: event == "call" and called.add(frame.f_code.co_filename))
for text in sys.argv[1:]:
    for target in ("x86-64-v3", "sm_90"):
        emitters.compile(text, target)
sys.setprofile(None)
imported = [getattr(module, "__file__", None) or "" for module in list(sys.modules.values())]
print(json.dumps([imported, [*called], [name for name in opened if ".py" not in name.rpartition("/")[2]]]))
"""
    modules = *MODULES_OF_NUMPY_TYPES, "func.func @main(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }"
    imported, called, read = (
        {name.removeprefix(f"{ROOT}/") for name in names if name.startswith((f"{ROOT}/emitters/", f"{ROOT}/hlokiln/"))}
        for names in json.loads(in_new_process(program, *modules, PYTHONPATH=str(ROOT)))
    )
    covered = fingerprint.covered_files().keys()
    assert {name for name in covered if name.endswith(".py")} <= imported

    # Importing any part of `hlokiln` imports most of it, so there it is the calls that show what a compile uses.
    used = {name for name in imported if name.startswith("emitters/")} | called | read
    # These wrap the finished bytes, count the threads, or take part in imports, so they have no say in the bytes.
    names = ("runtime/__init__", "runtime/artifact", "runtime/cores", "runtime/signatures", "forks", "_old_paths")
    wrappers = {f"hlokiln/{name}.py" for name in names}
    assert {name for name in used - covered - wrappers if not name.startswith("emitters/debug/")} == set()
