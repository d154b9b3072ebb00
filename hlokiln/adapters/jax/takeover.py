"""Compiles a module with hlokiln in XLA's place, and hands it back to XLA if hlokiln cannot."""

import functools
import itertools
import logging
import time
from dataclasses import dataclass
from typing import Any

from jax.errors import JaxRuntimeError

from hlokiln.adapters import jax_hlo
from hlokiln.adapters.jax import callbacks, check, handler, modules, naming
from hlokiln.adapters.jax.seam import CompileCall
from hlokiln.adapters.jax.wrapper import OperandMaker, wrapper_for
from hlokiln.adapters.repeatable import repeatable
from hlokiln.embedded import tally
from hlokiln.embedded.disk_cache import DiskCache
from hlokiln.embedded.supplier import FrameworkModule, Supplier
from hlokiln.errors import Error, UnsupportedModule
from hlokiln.names import EAGER_OPERATIONS
from hlokiln.runtime.artifact import Artifact, contents_of
from hlokiln.runtime.program import LoadedProgram

_log = logging.getLogger("hlokiln")
_serial_numbers = itertools.count()


@dataclass(frozen=True)
class Takeover:
    """The settings that `hlokiln.enable` was given, and what follows from them for each module."""

    supplier: Supplier
    falls_back: bool
    checks: bool

    def compile(self, call: CompileCall) -> Any:
        """Return an executable of XLA's that runs hlokiln's code, or else, if that is allowed, XLA's own code."""
        try:
            return self._compile_with_hlokiln(call)
        except Exception as error:
            reason = str(error) if isinstance(error, Error) else f"hlokiln failed with {type(error).__name__}: {error}"
            place = naming.calling_place(call.function)
            if not self.falls_back:
                if isinstance(error, JaxRuntimeError):
                    call.compile_with_xla()  # XLA refused the wrapper. If that is for a bad option, this raises it too.
                raise UnsupportedModule(f"hlokiln cannot compile {place}: {reason}") from error
            _log.debug("hlokiln cannot compile %s", place, exc_info=True)
        # If XLA refuses the module too, the fault is the program's, and the user sees only XLA's error.
        executable = call.compile_with_xla()
        tally.count_handed_back(reason, place, "XLA")
        return executable

    def _compile_with_hlokiln(self, call: CompileCall) -> Any:
        if call.devices > 1:
            raise UnsupportedModule("it runs on several devices, and hlokiln compiles for one")
        start = time.perf_counter()
        bytecode = modules.to_bytecode(call.module)
        name = naming.module_name(call.function, len(bytecode))
        is_eager = name == EAGER_OPERATIONS
        to_hlo = functools.cache(lambda: repeatable(jax_hlo.to_hlo(bytecode), name))
        artifact, was_compiled = self.supplier.supply(FrameworkModule(bytecode, to_hlo, is_eager))

        executable = executable_for(call, artifact, disk=self.supplier.disk)
        tally.count_module(was_compiled, time.perf_counter() - start)
        if self.checks and check.is_repeatable(call, artifact):
            check.on_first_call(executable, call, call.function.name if call.function and is_eager else name)
        return executable


def executable_for(
    call: CompileCall, artifact: Artifact, operands_for: OperandMaker = list, disk: DiskCache | None = None
) -> Any:
    """Load the artifact, and return an executable of XLA's that runs it in place of the call's module."""
    program = LoadedProgram(*contents_of(artifact), callbacks.binder(call.callbacks))
    # Wrappers share a loaded program by its key, unless it is bound to callbacks of their own.
    program_name = f"{artifact.key}.{next(_serial_numbers)}" if call.callbacks else artifact.key
    with handler.offering(program_name, program):
        return call.compile_wrapper(wrapper_for(call.module, artifact.manifest, program_name, operands_for), disk)
