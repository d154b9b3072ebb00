"""Each file in `file_tests/` holds a small module, and below it what some passes make of that module.

A line `// ==== NAME` starts the expected contents of the file NAME in the compile's dump, without its number. A line
`// target: NAME` picks a target other than x86-64-v3. To add a test, write the module and the `====` lines, run
`UPDATE_FILE_TESTS=1 pytest tests/emitters/test_file_tests.py`, and read what that wrote.
"""

import os
import re
from pathlib import Path

import pytest

import emitters

FILES = sorted(Path(__file__).with_name("file_tests").glob("*.hlo"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_passes_make_what_the_file_shows(path, tmp_path, monkeypatch):
    module, *sections = re.split(r"(?m)^// ==== (\S+)\n", path.read_text())
    target = re.search(r"// target: (\S+)", module)
    monkeypatch.setenv("HLOKILN_DUMP", str(tmp_path))
    emitters.compile(module, target[1] if target else "x86-64-v3")

    dumped = {file.name.partition("-")[2]: file.read_text() for file in tmp_path.glob("*/*")}
    names = sections[::2]
    assert names, "the file expects nothing"
    actual = module + "\n".join(f"// ==== {name}\n{dumped[name]}" for name in names)
    if os.environ.get("UPDATE_FILE_TESTS"):
        path.write_text(actual)
    assert actual == path.read_text()
