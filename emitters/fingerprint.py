"""The key of an artifact."""

import dataclasses
import functools
import hashlib
from pathlib import Path

import llvmlite.binding
import orjson

import hlokiln
from emitters.options import Options


def key(canonical: bytes, target: str, options: Options) -> str:
    """SHA-256, in hexadecimal, of all that decides an artifact's bytes. `target` is resolved, so never `host`."""
    digest = hashlib.sha256(orjson.dumps([compiler_fingerprint(), target, dataclasses.asdict(options)]))
    digest.update(canonical)
    return digest.hexdigest()


@functools.cache
def compiler_fingerprint() -> str:
    """SHA-256 of the compiler's source and its LLVM version. It does not depend on where they are installed."""
    digest = hashlib.sha256(orjson.dumps(llvmlite.binding.llvm_version_info))
    for folder in (Path(__file__).parent, Path(hlokiln.__path__[0])):
        for name in sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.py")):
            digest.update(orjson.dumps([folder.name, name, (folder / name).read_text(encoding="utf-8")]))
    return digest.hexdigest()
