"""The cache keys of artifacts and kernels, and the fingerprint of the compiler that goes into them.

The fingerprint is a hash of the compiler's source, so nobody has to remember to bump a version. It covers the code
that can change an artifact's bytes and no other, because each change to it empties every cache.
"""

import dataclasses
import functools
import hashlib
import os
from pathlib import Path

import llvmlite.binding
import orjson

import hlokiln.format
from emitters.machine import Machine
from emitters.options import Options

_COVERED_PACKAGES = {"emitters": Path(__file__).parent, "hlokiln/format": Path(hlokiln.format.__path__[0])}
_EXEMPT = (
    *("emitters/aten", "emitters/hlo/proto_writer.py", "emitters/weights.py"),  # These only make modules.
    *("emitters/debug", "emitters/hlo/readers/places.py"),  # These only explain a compile or a refusal.
    *("emitters/export", "emitters/simulator"),  # These work on an artifact that is already finished.
)
# Naming the kinds of source keeps out bytecode, and the backups that editors and merges leave behind.
_SOURCE_SUFFIXES = (".py", ".ll", ".s", ".c", ".h", ".hlo")


def key(canonical: bytes, target: str, options: Options) -> str:
    """Return the SHA-256, in hexadecimal, of all that decides an artifact's bytes. `target` is never "host"."""
    digest = hashlib.sha256(orjson.dumps([compiler_fingerprint(), target, dataclasses.asdict(options)]))
    digest.update(canonical)
    return digest.hexdigest()


def unit_key(identity: str, machine: Machine, options: Options) -> str:
    """Return the key, in the kernel cache, of the unit that `identity` decides for this compiler."""
    return hashlib.sha256(f"{compiler_fingerprint()} {machine} {options} {identity}".encode()).hexdigest()


@functools.cache
def compiler_fingerprint() -> str:
    """Return the SHA-256 of the compiler's source and its LLVM version, wherever they are installed."""
    digest = hashlib.sha256(orjson.dumps(llvmlite.binding.llvm_version_info))
    for name, path in sorted(covered_files().items()):
        source = path.read_bytes().replace(b"\r\n", b"\n")  # A checkout may have either kind of line end.
        digest.update(orjson.dumps([name, len(source)]) + source)
    return digest.hexdigest()


def covered_files() -> dict[str, Path]:
    """Return each file that the fingerprint covers, under its path from the top of the repository."""
    files = {}
    for package, root in _COVERED_PACKAGES.items():
        for folder, subfolders, names in os.walk(root):
            prefix = package + folder.removeprefix(str(root))
            subfolders[:] = [name for name in subfolders if name[0] != "." and f"{prefix}/{name}" not in _EXEMPT]
            for name in names:
                if name[0] != "." and name.endswith(_SOURCE_SUFFIXES) and f"{prefix}/{name}" not in _EXEMPT:
                    files[f"{prefix}/{name}"] = Path(folder, name)
    return files
