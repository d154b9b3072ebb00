"""A CPU artifact as an object file and a C header, for a program with no Python in it.

The artifact's own objects export fixed names, so its LLVM listing is linked again, with the runtime and a small
loader that does what `Executable` does. One function is left visible, and the pool that all models share.
"""

import hashlib
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from emitters.cpu import backend
from emitters.cpu.runtime import runtime
from emitters.export import loader
from emitters.kernel import codegen
from emitters.kernel.ir.llvm_text import print_unit
from emitters.machine import MACHINES
from hlokiln.errors import ArtifactError
from hlokiln.format import targets
from hlokiln.format.container import unpack
from hlokiln.format.dtypes import itemsize
from hlokiln.runtime.artifact import Artifact

_LONGEST_NAME = 200  # It is a file's name too.

_HEADER = """\
/* Written by `hlokiln export` from the artifact {key}, for {target}. */
#ifndef HLOKILN_{name}_H
#define HLOKILN_{name}_H

#include <stdint.h>

#define HLOKILN_OK {status.OK}
#define HLOKILN_OUT_OF_MEMORY {status.OUT_OF_MEMORY}
#define HLOKILN_UNSUPPORTED_CPU {status.UNSUPPORTED_CPU}

{arrays}

#ifdef __cplusplus
extern "C"
#endif
/* Returns one of the codes above. Any number of threads may call it at once.
 * Each pointer is to a dense array, aligned for its elements, and row-major unless it says otherwise above.
 * Parameters are only read. A result overlaps no other array, unless it says so above. */
int {name}_run(const void *const *parameters, void *const *results{seed});

#endif
"""


class Exported(NamedTuple):
    name: str
    header: str
    object_file: bytes


def export(artifact: Artifact, name: str) -> Exported:
    """`name` may be any text. The result's is the C identifier made from it, which begins every symbol."""
    if artifact.target not in targets.CPU_FEATURES:
        raise ArtifactError(f"only a CPU artifact can be exported, and this one is for {artifact.target}")
    machine, name = MACHINES[artifact.target], _identifier(name)
    manifest, sections = unpack(bytes(artifact))
    pool = print_unit(runtime(machine.baseline))
    # The runtime's code is where the frame, the pool and the launch tables are laid out.
    if codegen.object_code(pool, machine.baseline) != sections["runtime"]:
        raise ArtifactError(
            "the artifact's runtime is not this release's, so its calling convention is unknown; "
            "export it with the release that compiled it, or compile it again"
        )
    loader_text = loader.text(
        f"{name}_run",
        f"hlokiln_runtime_{hashlib.sha256(pool.encode()).hexdigest()[:16]}",
        manifest,
        {side: [_size(array) for array in manifest[side]] for side in ("parameters", "results")},
        sections["constants"],
    )
    program = _linked([*backend.modules(artifact.text("llvm")), pool])
    return Exported(name, _header(name, manifest), codegen.object_code(program + loader_text, machine))


def _identifier(name: str) -> str:
    words = "_".join(re.findall(r"[A-Za-z0-9]+", name))[:_LONGEST_NAME]
    return words if words[:1].isalpha() else f"model_{words}".rstrip("_")


def _linked(modules: list[str]) -> str:
    """One module, in which nothing that these define can be seen from outside."""
    context = llvm.create_context()
    whole, *others = (llvm.parse_assembly(text, context) for text in modules)
    for other in others:
        whole.link_in(other)
    for function in whole.functions:
        if not function.is_declaration:
            function.linkage = "internal"
    return str(whole)


def _size(array: Mapping[str, Any]) -> int:
    return int(math.prod(array["shape"])) * itemsize(array["dtype"])


def _header(name: str, manifest: Mapping[str, Any]) -> str:
    donors = {alias["result"]: alias["parameter"] for alias in manifest["aliases"]}
    lines = []
    for side in ("parameter", "result"):
        arrays = manifest[f"{side}s"]
        lines.append(f"#define {name}_{side.upper()}S {len(arrays)}")
        for number, array in enumerate(arrays):
            notes = [f"{array['dtype']}[{','.join(map(str, array['shape']))}]"]
            if (order := array["major_to_minor"]) != sorted(order):
                notes.append(f"its axes from major to minor are {order}")
            if side == "result" and number in donors:
                notes.append(f"may be parameter {donors[number]} itself, which is then updated in place")
            lines.append(f"#define {name}_{side.upper()}_{number}_BYTES {_size(array)} /* {'; '.join(notes)} */")
    return _HEADER.format(
        name=name,
        key=manifest["key"],
        target=manifest["target"],
        status=loader.Status,
        arrays="\n".join(lines),
        seed=", uint64_t seed" if manifest["takes_seed"] else "",
    )
