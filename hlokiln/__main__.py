"""The entry point of the `hlokiln` command and of `python -m hlokiln`.

The commands live in the top-level package `service`, and they import `emitters`. A user may well have a module of
either name in the working directory or on PYTHONPATH, where Python would look first. Importing this module makes both
names resolve to the packages that were installed beside `hlokiln`. The fork server of the worker processes imports it
for the same reason.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path


class _SiblingFinder:
    """A finder for `sys.meta_path` that looks for our other two packages only in the folder that holds `hlokiln`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in ("emitters", "service"):
            return None
        return PathFinder.find_spec(name, [str(Path(__file__).parents[1])])


sys.meta_path.insert(0, _SiblingFinder())

from service.cli import main  # noqa: E402

__all__ = ["main"]

if __name__ == "__main__":
    main(prog_name="hlokiln")
