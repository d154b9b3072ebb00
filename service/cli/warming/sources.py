"""Expands the paths on the command line into a list of modules to warm."""

import glob
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import click
from pydantic import BaseModel, ConfigDict, ValidationError

from hlokiln.client.folders import MANIFEST_SUFFIX
from hlokiln.format import targets
from service.cli.warming import dumps

_MODULE_SUFFIXES = (".hlo", ".txt", ".json", ".pb", ".mlir", ".mlirbc", ".stablehlo")


@dataclass(frozen=True)
class WarmItem:
    """One module file to warm, for one target and one set of options."""

    path: Path
    target: str
    options: tuple[tuple[str, bool], ...]


class _ManifestItem(BaseModel):
    model_config = ConfigDict(extra="forbid")

    path: str
    targets: list[str] = []
    options: dict[str, bool] = {}


class _Manifest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    version: Literal[1] = 1
    modules: list[_ManifestItem]


def find(patterns: Sequence[str], chosen_targets: Sequence[str], options: Mapping[str, bool]) -> list[WarmItem]:
    """Return the items to warm, without duplicates.

    Targets from the command line replace a manifest's targets. Options from the command line are added to its options.
    """
    items = [
        WarmItem(path, targets.resolve(target), tuple(sorted({**listed.options, **options}.items())))
        for pattern in patterns
        for path, listed in _modules(pattern)
        for target in chosen_targets or listed.targets or ["host"]
    ]
    return list(dict.fromkeys(items))


def _modules(pattern: str) -> Iterator[tuple[Path, _ManifestItem]]:
    """Yield each module file that a pattern names, with its item in a manifest or else with an empty item."""
    paths = _files(Path(), pattern)
    manifests = list(filter(_is_manifest, paths))
    listed = [each for manifest in manifests for each in _listed_in(manifest)]
    yield from listed
    described = {*manifests, *(path for path, _ in listed)}
    yield from ((path, _ManifestItem(path=pattern)) for path in paths if path not in described)


def _is_manifest(path: Path) -> bool:
    return path.name.endswith(MANIFEST_SUFFIX)


def _listed_in(manifest: Path) -> Iterator[tuple[Path, _ManifestItem]]:
    for entry in _read(manifest).modules:
        modules = [path for path in _files(manifest.parent, entry.path) if not _is_manifest(path)]
        if not modules:
            raise click.UsageError(f"{manifest}: {entry.path} names only manifests, and one cannot include another")
        yield from ((path, entry) for path in modules)


def _files(base: Path, pattern: str) -> list[Path]:
    names = [pattern] if (base / pattern).exists() else sorted(glob.glob(pattern, root_dir=base, recursive=True))
    paths = []
    for name in names:
        paths += _in_folder(base / name) if (base / name).is_dir() else [base / name]
    if not paths:
        raise click.UsageError(f"there are no modules in {base / pattern}")
    return paths


def _in_folder(folder: Path) -> list[Path]:
    """Return the module files under a folder. From a folder of dumps, return only the unoptimised modules."""
    children = [path for path in sorted(folder.iterdir()) if not path.name.startswith(".")]
    if dumped := dumps.select(children):
        return dumped
    files = [path for path in children if path.suffix in _MODULE_SUFFIXES and path.is_file()]
    return files + [file for path in children if path.is_dir() and not path.is_symlink() for file in _in_folder(path)]


def _read(manifest: Path) -> _Manifest:
    try:
        return _Manifest.model_validate_json(manifest.read_text(encoding="utf-8-sig", errors="replace"))
    except ValidationError as error:
        first = error.errors()[0]
        raise click.UsageError(": ".join([str(manifest), *map(str, first["loc"]), first["msg"]])) from None
