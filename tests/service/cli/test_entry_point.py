"""The commands start, and so do their child processes, beside a user's own `service` or `emitters`."""

import subprocess
import sys
import tomllib

import pytest

from tests.service.harness import ROOT, Server, environment, new_module


def plant(folder, *names):
    """Write the user's files. One that runs leaves a mark, since a child process might swallow its exception."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"open({str(folder / 'executed')!r}, 'w')\nraise ImportError('this is not hlokiln')")


@pytest.fixture
def script(tmp_path):
    """The script that pip writes for the entry in pyproject.toml. An installed one may be older than that entry."""
    module, function = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["hlokiln"].split(":")
    path = tmp_path / "hlokiln-script"
    path.write_text(f"from {module} import {function}\nif __name__ == '__main__':\n    {function}()\n")
    return path


@pytest.mark.parametrize(
    ("as_module", "files"),
    [(False, ["service.py", "emitters/__init__.py"]), (True, ["service/__init__.py", "emitters.py"])],
    ids=["script", "python -m"],
)
def test_a_users_own_modules_are_never_imported(tmp_path, script, as_module, files):
    program, project = [sys.executable, *(["-m", "hlokiln"] if as_module else [script])], tmp_path / "project"
    plant(project, *files)
    (project / "a.hlo").write_text(new_module())
    path = f"{project}:{ROOT}"  # The project is both the working directory and the first folder on the path.
    with Server(project, program=program, PYTHONPATH=path) as server:
        variables = environment(PYTHONPATH=path, HLOKILN_URL=server.url)
        for words, output in [("compile a.hlo", "cache miss"), ("inspect a.kiln --part asm", "ret")]:
            assert output in subprocess.check_output([*program, *words.split()], cwd=project, env=variables, text=True)
    assert ("Traceback" in server.log, (project / "executed").exists()) == (False, False)
