"""LLVM text to an object file or to assembly."""

import functools
from typing import Any

import llvmlite.binding as llvm

from emitters.machine import Machine


def object_code(text: str, machine: Machine) -> bytes:
    return bytes(_target_machine(machine).emit_object(_prepared(text, machine)))


def assembly(text: str, machine: Machine) -> str:
    return str(_target_machine(machine).emit_assembly(_prepared(text, machine)))


def _prepared(text: str, machine: Machine) -> Any:
    """The parsed module with its variables in registers. The kernel IR has done the rest of a middle end's work."""
    target = _target_machine(machine)
    module = llvm.parse_assembly(text, llvm.create_context())
    module.data_layout = str(target.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(0)))
    return module


@functools.cache
def _target_machine(machine: Machine) -> Any:
    # The builder has hoisted what is invariant in an address. Strength reduction takes a fifth of LLVM's time, and
    # turns one shared offset into a pointer to step for each array. LLVM has only this process-wide switch for it.
    llvm.set_option("hlokiln", "-disable-lsr")
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(machine.triple).create_target_machine(
        cpu=machine.cpu, features=machine.features, opt=2, reloc="pic", codemodel="small"
    )
