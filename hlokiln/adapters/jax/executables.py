"""Makes JAX's `Compiled` objects describe the program that a wrapper runs, and lets a serialised wrapper find it again.

A wrapper names its program by the artifact's key, so all of this is read from the disk cache when it is asked for.
"""

import contextlib
import re
from typing import Any

from jaxlib import _jax, xla_client

from hlokiln.adapters.jax import handler, seam
from hlokiln.embedded.disk_cache import DiskCache
from hlokiln.errors import ArtifactError
from hlokiln.names import WRAPPER_TARGET
from hlokiln.runtime.artifact import Artifact, contents_of
from hlokiln.runtime.program import LoadedProgram

_PROGRAM_NAME = re.compile(rb'\{program = "(([0-9a-f]{64})(?:\.\d+)?)"\}')


def install() -> None:
    """Hook into JAX where it is as expected. Programs run without these hooks, so a missing one is no error."""
    with contextlib.suppress(seam.SeamMoved):
        seam.amend_descriptions(as_text=_text, cost_analysis=_costs, memory_analysis=_memory)
    with contextlib.suppress(seam.SeamMoved):
        seam.surround_deserialization(_offering_program)


def _text(executable: Any, of_xla: str) -> str:
    """Return the wrapper, followed by the program as hlokiln optimised it."""
    artifact = _artifact_of(executable)
    return f"{of_xla.rstrip()}\n\n{artifact.text('optimized-hlo')}" if artifact else of_xla


def _costs(executable: Any, of_xla: Any) -> Any:
    """Return XLA's count of the operations and bytes in the program, before any of them were fused."""
    artifact = _artifact_of(executable)
    if artifact is None:
        return of_xla
    module = xla_client.hlo.hlo_module_from_text(artifact.text("hlo"))
    return _jax.hlo_module_cost_analysis(executable.client, module)


def _memory(executable: Any, of_xla: Any) -> Any:
    if artifact := _artifact_of(executable):
        manifest, sections = contents_of(artifact)
        of_xla.temp_size_in_bytes += manifest["arena_bytes"]
        of_xla.generated_code_size_in_bytes += sum(len(data) for name, data in sections.items() if "program" in name)
    return of_xla


def _artifact_of(executable: Any) -> Artifact | None:
    name = _program_name(executable.get_hlo_text().encode())
    return DiskCache().get(name[2].decode()) if name else None


def _program_name(executable: bytes) -> re.Match[bytes] | None:
    """Find the name, and within it the key, in an executable's text or serialised form, if that is a wrapper's."""
    return _PROGRAM_NAME.search(executable) if WRAPPER_TARGET.encode() in executable else None


def _offering_program(serialized: bytes) -> contextlib.AbstractContextManager[None]:
    found = _program_name(serialized)
    if found is None:
        return contextlib.nullcontext()
    name, key = found[1].decode(), found[2].decode()
    if name != key:
        raise ArtifactError("an executable that has Python callbacks cannot be deserialised")
    program = handler.loaded(name)
    if program is None:
        artifact = DiskCache().get(key)
        if artifact is None:
            raise ArtifactError(
                f"the serialised executable runs hlokiln's artifact {key}, which is not in the disk cache; compile the "
                "function again, or use jax.export to move it between machines"
            )
        program = LoadedProgram(*contents_of(artifact), bind=None)
    return handler.offering(name, program)
