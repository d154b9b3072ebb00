"""The CPU back end's entry point: it turns a plan into LLVM text, and that into the code sections of an artifact.

An artifact holds three kinds of object file. The program has the module's kernels and its entry function. The runtime
has the thread pool. A routine, such as a matmul's micro-kernel, depends on no module, so a process compiles each once
and copies it into every artifact that calls it.
"""

import functools
from typing import Any, NamedTuple

from emitters.cpu.driver import ProgramEmitter
from emitters.cpu.runtime import runtime
from emitters.indexing.sizes import aligned
from emitters.kernel import codegen
from emitters.kernel.ir.builder import Routine, Unit
from emitters.kernel.ir.llvm_text import print_unit
from emitters.machine import Machine
from emitters.options import Options
from emitters.planning.plan import Plan

_BETWEEN_MODULES = "\n; next module\n"


class CpuCode(NamedTuple):
    """A module's code for a CPU, before LLVM has compiled it."""

    machine: Machine
    program: str
    """The LLVM text of the kernels and the entry function."""
    routines: list[Routine]
    manifest: dict[str, Any]
    """The back end's own entries in the artifact's manifest."""

    def listing(self) -> str:
        """Return the LLVM text of the program and its routines, which `modules` can split again."""
        routines = [_compile_routine(routine, self.machine).text for routine in self.routines]
        return _BETWEEN_MODULES.join([self.program, *routines])

    def sections(self) -> dict[str, bytes]:
        """Compile the code, and return each object file under its section's name."""
        return {
            "runtime": _compile_runtime(self.machine.baseline),
            "program": codegen.object_code(self.program, self.machine),
            **{f"program/{each.name}": _compile_routine(each, self.machine).code for each in self.routines},
        }


def emit(plan: Plan, parameters: int, machine: Machine, options: Options) -> CpuCode:
    """Emit the code that runs `plan`, for an entry computation with that many `parameters`."""
    program = ProgramEmitter(Unit(machine, options.allow_excess_precision, options.allow_contraction))
    program.emit_entry(plan, parameters)
    manifest = {
        "arena_bytes": aligned(plan.arena_size) + program.scratch_in_arena,
        "scratch_bytes_per_thread": program.scratch_per_thread,
        "kernels": len(program.kernels),
    }
    return CpuCode(machine, print_unit(program.unit), list(program.unit.routines), manifest)


def modules(listing: str) -> list[str]:
    """Split an artifact's listing into its LLVM modules: the program, then the routines that it calls."""
    return listing.split(_BETWEEN_MODULES)


class _CompiledRoutine(NamedTuple):
    text: str
    code: bytes


@functools.lru_cache(maxsize=512)
def _compile_routine(routine: Routine, machine: Machine) -> _CompiledRoutine:
    unit = Unit(machine)
    function = routine.emit(unit, routine.name, *routine.arguments)
    function.exported = True
    text = print_unit(unit)
    return _CompiledRoutine(text, codegen.object_code(text, machine))


@functools.cache
def _compile_runtime(machine: Machine) -> bytes:
    return codegen.object_code(print_unit(runtime(machine)), machine)
