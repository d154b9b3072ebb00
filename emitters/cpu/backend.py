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
from hlokiln.format import imports

_BETWEEN_MODULES = "\n; next module\n"


class CpuCode(NamedTuple):
    """A module's code for a CPU, before LLVM has compiled it."""

    unit: Unit
    """The kernel IR of the kernels and the entry function."""
    program: str
    """The same as LLVM text."""
    manifest: dict[str, Any]
    """The back end's own entries in the artifact's manifest."""

    def units(self) -> list[Unit]:
        """Return the kernel IR of the program and of its routines."""
        return [self.unit, *(_emit_routine(routine, self.unit.machine) for routine in self.unit.routines)]

    def listing(self) -> str:
        """Return the LLVM text of the program and its routines, which `modules` can split again."""
        routines = [_compile_routine(routine, self.unit.machine).text for routine in self.unit.routines]
        return _BETWEEN_MODULES.join([self.program, *routines])

    def sections(self) -> dict[str, bytes]:
        """Compile the code, and return each object file under its section's name."""
        machine = self.unit.machine
        return {
            "runtime": _compile_runtime(machine.baseline),
            "program": codegen.object_code(self.program, machine),
            **{f"program/{each.name}": _compile_routine(each, machine).code for each in self.unit.routines},
        }


def emit(plan: Plan, parameters: int, machine: Machine, options: Options) -> CpuCode:
    """Emit the code that runs `plan`, for an entry computation with that many `parameters`."""
    program = ProgramEmitter(Unit(machine, options.allow_excess_precision, options.allow_contraction))
    program.emit_entry(plan, parameters)
    manifest: dict[str, Any] = {
        "arena_bytes": aligned(plan.arena_size) + program.scratch_in_arena,
        "scratch_bytes_per_thread": program.scratch_per_thread,
        "kernels": len(program.kernels),
    }
    if program.imports is not None:
        manifest |= {"hosted": True, "imports": imports.to_manifest(program.imports)}
    return CpuCode(program.unit, print_unit(program.unit), manifest)


def modules(listing: str) -> list[str]:
    """Split an artifact's listing into its LLVM modules: the program, then the routines that it calls."""
    return listing.split(_BETWEEN_MODULES)


class _CompiledRoutine(NamedTuple):
    text: str
    code: bytes


def _emit_routine(routine: Routine, machine: Machine) -> Unit:
    unit = Unit(machine)
    function = routine.emit(unit, routine.name, *routine.arguments)
    function.exported = True
    return unit


@functools.lru_cache(maxsize=512)
def _compile_routine(routine: Routine, machine: Machine) -> _CompiledRoutine:
    text = print_unit(_emit_routine(routine, machine))
    return _CompiledRoutine(text, codegen.object_code(text, machine))


@functools.cache
def _compile_runtime(machine: Machine) -> bytes:
    return codegen.object_code(print_unit(runtime(machine)), machine)
