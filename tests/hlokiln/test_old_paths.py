"""Every module that a release had still imports, with every public name that it defined.

Each line of released_names.txt is a module and its names. That file may gain lines and words, but never loses one.
"""

import importlib.util
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import hlokiln
from tests.hlokiln.support import in_new_process

ROOT = Path(__file__).parents[2]
LINES = Path(__file__).with_name("released_names.txt").read_text().splitlines()
RELEASED = {path: names for path, *names in map(str.split, LINES)}
PRESENT = {"hlokiln", *(module.name for module in pkgutil.walk_packages(hlokiln.__path__, "hlokiln."))}
FRAMEWORKS = {"hlokiln.adapters.tf_function": "tensorflow", "hlokiln.adapters.torch_module": "torch"}


@pytest.mark.parametrize("path", RELEASED)
def test_a_released_module_has_its_names(path):
    if path in FRAMEWORKS:
        assert importlib.util.find_spec(path)
        pytest.importorskip(FRAMEWORKS[path])
    module = importlib.import_module(path)
    for value in (getattr(module, name) for name in RELEASED[path]):
        if inspect.isclass(value) or inspect.isfunction(value):
            assert value.__module__ in PRESENT
            assert pkgutil.resolve_name(f"{value.__module__}:{value.__name__}") is value


def test_an_old_path_is_an_attribute_too_and_costs_nothing_until_it_is_used():
    program = """
import sys, hlokiln
print(sorted(set(sys.argv[1:]) & sys.modules.keys()))
print(hlokiln.targets.resolve("sm_90"), hlokiln.gpu.plan.ARENA, hlokiln.adapters.stages.Jitted.__name__)
from hlokiln.artifact import *
print(Artifact is hlokiln.Artifact, unpack.__module__, hasattr(hlokiln, "nothing"), hasattr(hlokiln.gpu, "nothing"))
"""
    printed = in_new_process(program, *RELEASED.keys() - PRESENT)
    assert printed.splitlines() == ["[]", "sm_90 0 Jitted", "True hlokiln.format.container False False"]


def test_nothing_else_in_the_repository_uses_an_old_path():
    old = [path.rpartition(".") for path in RELEASED.keys() - PRESENT]
    use = re.compile("|".join(rf"\b{package}(\.|\ import (\w+, )*){name}\b" for package, _, name in old))
    allowed = {"hlokiln/_old_paths.py", "tests/hlokiln/test_old_paths.py", "tests/test_public_surface.py"}
    folders = ("benchmarks", "emitters", "examples", "hlokiln", "scripts", "service", "tests")
    files = {str(path.relative_to(ROOT)): path for folder in folders for path in (ROOT / folder).rglob("*.py")}
    assert {name for name, path in files.items() if use.search(path.read_text())} <= allowed
