"""The CPU back end's entry point: it turns a plan into LLVM text, and that into the code sections of an artifact.

An artifact holds an object file for the entry function, one for its launch tables, and one for each kernel that it
launches. Each routine, such as a matmul's micro-kernel, has another. The last is the runtime, with the thread pool.
"""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from emitters.cpu.driver import KernelFunction, emit_entry, emit_kernel_function
from emitters.cpu.in_line import launches_in_line
from emitters.cpu.units import UnitSupplier
from emitters.indexing.sizes import aligned
from emitters.kernel.ir.builder import Unit
from emitters.planning.isolation import isolate
from emitters.planning.kernels import Kernel
from emitters.planning.plan import Launch, Plan, launches
from hlokiln.format import imports

_BETWEEN_MODULES = "\n; next module\n"
_TABLES = "launch-tables"
"""The name of the launch tables' section. It also serves as their key, since they are never cached."""
_DIGITS_IN_NAME = 16


class CpuCode(NamedTuple):
    """A module's code for a CPU, which LLVM may still be compiling."""

    supplier: UnitSupplier
    program: dict[str, str]
    """The key of each unit apart from the runtime, by its section's name. The entry function's comes first."""
    runtime: str
    manifest: dict[str, Any]
    """The back end's own entries in the artifact's manifest."""
    functions: dict[Hashable, list[str]]
    """The name of the function of each kernel that is not in line, by the kernel's key."""

    def units(self) -> list[Unit]:
        """Return the kernel IR of the units that were not cached."""
        return self.supplier.emitted

    def listing(self) -> str:
        """Return the LLVM text of the program, its kernels and its routines, which `modules` can split again."""
        return _BETWEEN_MODULES.join(self.supplier.units[key].text for key in self.program.values())

    def sections(self) -> dict[str, bytes]:
        """Wait for LLVM, and return each object file under its section's name."""
        self.supplier.finish()
        return {name: self.supplier.units[key].code for name, key in {"runtime": self.runtime, **self.program}.items()}


def emit(plan: Plan, parameters: int, supplier: UnitSupplier) -> CpuCode:
    """Emit the code that runs `plan`, for an entry computation with that many `parameters`."""
    in_line = launches_in_line(plan.steps, supplier.machine)
    launched = {step.kernel.key: step.kernel for step in launches(plan.steps) if id(step) not in in_line}
    functions, kernels = _supply_kernels(launched, supplier)
    entry = emit_entry(supplier.new_unit(), plan, parameters, in_line, functions)
    entry_key = supplier.add_entry(entry.unit, is_common=all(isinstance(step, Launch) for step in plan.steps))
    named = kernels | _routines_of([entry_key, *kernels.values()], supplier)
    if kernels:
        named[_TABLES] = _TABLES
        supplier.units[_TABLES] = entry.tables.compiled(supplier.machine)

    manifest: dict[str, Any] = {
        "arena_bytes": aligned(plan.arena_size) + entry.scratch_in_arena,
        "scratch_bytes_per_thread": entry.scratch_per_thread,
        "kernels": len(kernels),
        "borrows_threads": True,
    }
    if entry.imports is not None:
        manifest |= {"hosted": True, "imports": imports.to_manifest(entry.imports)}
    program = {"program": entry_key} | {f"program/{name}": key for name, key in named.items()}
    names = {key: [function.name] for key, function in functions.items()}
    return CpuCode(supplier, program, supplier.add_runtime(), manifest, names)


def modules(listing: str) -> list[str]:
    """Split an artifact's listing into its LLVM modules."""
    return listing.split(_BETWEEN_MODULES)


def _supply_kernels(
    kernels: dict[Hashable, Kernel], supplier: UnitSupplier
) -> tuple[dict[Hashable, KernelFunction], dict[str, str]]:
    """Return the function of each of the `kernels`, and the key of each function's unit by the function's name."""
    isolated = list(map(isolate, kernels.values()))
    names = [f"{kernel.hero.opcode.replace('-', '_')}.{digest[:_DIGITS_IN_NAME]}" for kernel, digest in isolated]
    keys = {name: supplier.key(f"kernel {digest}") for name, (_, digest) in zip(names, isolated)}
    supplier.fetch(keys.values())
    # The longest kernels go to LLVM first, so that its threads finish at about the same time.
    for name, (kernel, _) in sorted(zip(names, isolated), key=lambda pair: -_length(pair[1].kernel)):
        if keys[name] not in supplier.units:
            unit = supplier.new_unit()
            supplier.add(keys[name], unit, emit_kernel_function(unit, name, kernel).facts())
    functions = [KernelFunction(name, **supplier.units[keys[name]].facts) for name in names]
    return dict(zip(kernels, functions)), keys


def _length(kernel: Kernel) -> int:
    return sum(stage.cost for stage in kernel.stages)


def _routines_of(keys: Iterable[str], supplier: UnitSupplier) -> dict[str, str]:
    """Return the key of each routine that the units call, directly or through another, by the routine's name."""
    routines: dict[str, str] = {}
    callers = list(keys)
    for caller in callers:
        for name, key in supplier.units[caller].routines.items():
            if name not in routines:
                routines[name] = key
                callers.append(key)
    return routines
