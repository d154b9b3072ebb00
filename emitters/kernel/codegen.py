"""Hands LLVM text to LLVM's back end, for an object file or for assembly."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm

from emitters.machine import Machine


def object_code(text: str, machine: Machine) -> bytes:
    """Return the ELF object that an LLVM module compiles to."""
    module = _prepared(text, machine)
    with _without_strength_reduction():
        return bytes(_target_machine(machine).emit_object(module))


def assembly(text: str, machine: Machine) -> str:
    """Return the assembly that an LLVM module compiles to. For a GPU, that is PTX."""
    module = _prepared(text, machine)
    with _without_strength_reduction():
        return str(_target_machine(machine).emit_assembly(module))


@contextmanager
def _without_strength_reduction() -> Iterator[None]:
    """Turn off loop strength reduction, which takes a fifth of LLVM's time and makes our loops worse.

    The kernel builder has already hoisted the invariant part of each address, and the pass would turn the one offset
    that the arrays share into a pointer to step for each array. LLVM's only switch for it is process-wide. llvmlite's
    lock is held while the switch is off, so Numba and other users of llvmlite never compile with it off.
    """
    with llvm.ffi.lib._lock:
        llvm.set_option("hlokiln", "-disable-lsr=true")
        try:
            yield
        finally:
            llvm.set_option("hlokiln", "-disable-lsr=false")


def _prepared(text: str, machine: Machine) -> Any:
    """Parse and verify a module, and promote its stack variables to registers.

    No other optimisation runs, because building the kernel IR has already done the rest of a middle end's work.
    """
    target = _target_machine(machine)
    module = llvm.parse_assembly(text, llvm.create_context())
    module.data_layout = str(target.target_data)
    module.verify()
    # llvmlite leaks 1.5 KB with each pass builder. Keeping one would be worse: each run leaves callbacks in it that
    # point into a stack frame which has ended, and the next run calls them.
    _promotion().run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(0)))
    return module


@functools.cache
def _promotion() -> Any:
    """Return the one pass manager that all compiles share, since llvmlite never frees a pass manager."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    return passes


@functools.cache
def _target_machine(machine: Machine) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(machine.triple).create_target_machine(
        cpu=machine.cpu, features=machine.features, opt=2, reloc="pic", codemodel="small"
    )
