"""An exported model's check of the CPU agrees with LLVM's, which the loader uses."""

import ctypes
import platform

import llvmlite.binding as llvm
import pytest

from emitters.export import cpu_check
from emitters.kernel.codegen import object_code
from emitters.kernel.ir.builder import Unit
from emitters.kernel.ir.llvm_text import print_unit
from emitters.kernel.ir.types import POINTER, U8
from emitters.machine import MACHINES
from hlokiln.format.targets import CPU_FEATURES
from hlokiln.runtime.linker import Library


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs CPUID")
def test_each_feature_of_each_target():
    # Each is asked for with "xsave", as in a target, since reading which registers are saved needs it.
    features, machine = sorted(set().union(*CPU_FEATURES.values())), MACHINES["x86-64-v2"]
    b = Unit(machine).define("check", [POINTER])
    b.function.exported = True
    for number, feature in enumerate(features):
        b.store(b.offset(b.parameters[0], number), cpu_check.has_features(b, [feature, "xsave"]).to(U8))
    library = Library(object_code(print_unit(b.unit), machine), "check", cpu_check.support_objects(machine))
    found, present = ctypes.create_string_buffer(len(features)), llvm.get_host_cpu_features()
    ctypes.CFUNCTYPE(None, ctypes.c_char_p)(library.address("check"))(found)
    assert dict(zip(features, map(bool, found.raw))) == {each: present[each] and present["xsave"] for each in features}
