"""From a plan to the code sections of a CPU artifact."""

import functools
from typing import Any, NamedTuple

from emitters.cpu.driver import Program
from emitters.cpu.runtime import runtime
from emitters.indexing.sizes import aligned
from emitters.kernel import codegen
from emitters.kernel.ir.builder import Routine, Unit
from emitters.kernel.ir.llvm_text import print_unit
from emitters.machine import Machine
from emitters.options import Options
from emitters.planning.plan import Plan

_BETWEEN_MODULES = "\n; next module\n"


class Emitted(NamedTuple):
    machine: Machine
    program: str
    routines: list[Routine]
    manifest: dict[str, Any]

    def listing(self) -> str:
        return _BETWEEN_MODULES.join([self.program, *(_routine(each, self.machine)[0] for each in self.routines)])

    def sections(self) -> dict[str, bytes]:
        return {
            "runtime": _runtime(self.machine.baseline),
            "program": codegen.object_code(self.program, self.machine),
            **{f"program/{each.name}": _routine(each, self.machine)[1] for each in self.routines},
        }


def emit(plan: Plan, parameters: int, machine: Machine, options: Options) -> Emitted:
    program = Program(Unit(machine, options.allow_excess_precision, options.allow_contraction))
    program.emit_entry(plan, parameters)
    manifest = {
        "arena_bytes": aligned(plan.arena_size) + program.scratch_in_arena,
        "scratch_bytes_per_thread": program.scratch_per_thread,
        "kernels": len(program.kernels),
    }
    return Emitted(machine, print_unit(program.unit), list(program.unit.routines), manifest)


def modules(listing: str) -> list[str]:
    """The LLVM modules of an artifact's listing: the program, then the routines that it calls."""
    return listing.split(_BETWEEN_MODULES)


@functools.lru_cache(maxsize=512)
def _routine(routine: Routine, machine: Machine) -> tuple[str, bytes]:
    unit = Unit(machine)
    routine.emit(unit, routine.name, *routine.arguments).exported = True
    text = print_unit(unit)
    return text, codegen.object_code(text, machine)


@functools.cache
def _runtime(machine: Machine) -> bytes:
    return codegen.object_code(print_unit(runtime(machine)), machine)
