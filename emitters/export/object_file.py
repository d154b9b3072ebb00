"""Turns a CPU artifact into an object file and a C header.

The object file holds the artifact's own ELF objects and constants, combined with a small loader. No kernel is compiled
again, so the results match the artifact's bit for bit, whichever release compiled it.
"""

import hashlib
import re
from collections.abc import Mapping
from importlib import resources
from typing import Any, NamedTuple

import jinja2

from emitters.cpu import elf
from emitters.cpu.elf import Binding
from emitters.export import linking, loader
from hlokiln.errors import ArtifactError
from hlokiln.format import imports, targets
from hlokiln.format.container import unpack
from hlokiln.runtime.artifact import Artifact

_LONGEST_NAME = 200  # The name is also the stem of two file names, which Linux limits to 255 bytes.


class Exported(NamedTuple):
    """The two files of an exported model."""

    name: str
    """The C identifier that starts the names of the function and of the header's macros."""
    header: str
    object_file: bytes


def export(artifact: Artifact, name: str) -> Exported:
    """Return the header and the object file for `artifact`. `name` may be any text, and is made a C identifier."""
    if artifact.target not in targets.CPU_FEATURES:
        raise ArtifactError(f"only a CPU artifact can be exported, and this one is for {artifact.target}")
    manifest, sections = unpack(bytes(artifact))
    if calls := imports.of_manifest(manifest):
        named = ", ".join(sorted({repr(call.target) for call in calls}))
        raise ArtifactError(
            f"the module calls {named}, which only a Python process can provide, so it cannot be exported"
        )
    name = _identifier(name)
    return Exported(name, _header(name, manifest), _object_file(name, manifest, sections))


def _identifier(name: str) -> str:
    words = "_".join(re.findall(r"[A-Za-z0-9]+", name))[:_LONGEST_NAME]
    return words if words[:1].isalpha() else f"model_{words}".rstrip("_")


def _header(name: str, manifest: Mapping[str, Any]) -> str:
    source = resources.files(__package__).joinpath("header.h.jinja").read_text()
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string(source)
    return template.render(name=name, manifest=manifest, statuses=loader.Status, array_bytes=loader.array_bytes)


def _object_file(name: str, manifest: Mapping[str, Any], sections: Mapping[str, memoryview]) -> bytes:
    runtime = bytes(sections["runtime"])
    program = [bytes(code) for section, code in sections.items() if section.partition("/")[0] == "program"]
    objects = [elf.read(code) for code in (*program, runtime, *loader.objects(manifest))]

    # The user's linker keeps one of each weak symbol, so models share a pool if they name it alike. The name is a hash
    # of what they must agree on: the runtime's code, which lays the pool out, and the pool's size.
    digest = hashlib.sha256(runtime + str(loader.POOL_BYTES).encode()).hexdigest()[:16]
    visible = {each: (f"hlokiln_runtime_{digest}.{each}", Binding.WEAK) for each in (loader.POOL, loader.POOL_ONCE)}
    visible[loader.RUN] = f"{name}_run", Binding.GLOBAL
    return elf.write(linking.combine(objects, loader.data(sections["constants"]), visible))
