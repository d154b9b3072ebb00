"""A CPU artifact's code and constants in this process's memory, with its imports bound.

`executable.py` and `bare.py` call a loaded program from Python. The JAX adapter calls one from native code.
"""

import ctypes
import importlib.util
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from hlokiln import forks
from hlokiln.errors import ArtifactError, CallFailed
from hlokiln.format import abi, imports, targets
from hlokiln.format.abi import Frame
from hlokiln.format.imports import Import
from hlokiln.runtime.host import interrupts
from hlokiln.runtime.host.structures import Code, Host, take_failure
from hlokiln.runtime.linker import Library
from hlokiln.runtime.memory import AlignedBuffer
from hlokiln.runtime.threads import runtime_for

Binder: TypeAlias = Callable[[Import], ctypes.Structure | None]
"""Returns an import's entry for the table of imports, or None to have it looked up among the FFI's targets."""
_Entry = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
"""The hosted entry function. A plain one ignores the host, and its result means nothing. ctypes releases the GIL."""


class LoadedProgram:
    """All that a call needs, apart from its arguments, results, arena and scratch."""

    def __init__(self, manifest: Mapping[str, Any], sections: Mapping[str, memoryview], bind: Binder | None) -> None:
        if reason := targets.why_not_runnable(manifest["target"]):
            raise ArtifactError(f"the artifact is for {manifest['target']}, and {reason}")
        self._imports = [(bind and bind(call)) or _bind_library_call(call) for call in imports.of_manifest(manifest)]
        self._table = (ctypes.c_void_p * len(self._imports))(*map(ctypes.addressof, self._imports))
        self.host = Host(interrupts.poll_function(), ctypes.addressof(self._table)) if manifest.get("hosted") else None
        """What each call's second argument starts as, or None if the entry function has no such parameter."""

        symbol = abi.ENTRY if self.host is None else abi.HOSTED_ENTRY
        routines = [bytes(data) for name, data in sections.items() if name.startswith("program/")]
        self._library = Library(bytes(sections["program"]), symbol, routines)
        self.entry = self._library.address(symbol)
        self._call = _Entry(self.entry)
        self._constants = AlignedBuffer(len(sections["constants"]))
        self._constants.bytes.data[:] = sections["constants"]

        runtime, scratch = runtime_for(bytes(sections["runtime"])), manifest["scratch_bytes_per_thread"]
        self.frame = {
            Frame.LAUNCH: runtime.launch,
            Frame.POOL: runtime.pool.address,
            Frame.SCRATCH_STRIDE: scratch,
            Frame.CONSTANTS: self._constants.address,
        }
        """The words of the frame that are the same in every call."""
        self.arena_bytes: int = manifest["arena_bytes"]
        self.scratch_bytes: int = scratch * runtime.threads
        self.takes_seed: bool = manifest["takes_seed"]

    def run(self, frame: int | ctypes.Array[ctypes.c_uint64]) -> None:
        """Run the program from Python on a frame or its address, and raise the exception for a call that ends early."""
        status = self._call(frame, self.host and ctypes.byref(Host.from_buffer_copy(self.host)))
        if self.host and status:
            code, message = take_failure(status)  # On the main thread, Python raises its own error for Ctrl-C first.
            raise KeyboardInterrupt(message) if code == Code.CANCELLED and "Ctrl-C" in message else CallFailed(message)


def _bind_library_call(call: Import) -> ctypes.Structure:
    if importlib.util.find_spec("jaxlib") is None:
        raise ArtifactError(f"the module calls {call.target!r}, and library calls need JAX: pip install 'hlokiln[jax]'")
    with forks.postponed():
        from hlokiln.runtime.host import ffi
    return ffi.bind(call)
