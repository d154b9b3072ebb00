"""Runs the products of an AVX-512 target on a CPU that has only AVX2.

LLVM splits the 16-lane vectors by itself. The dot-product instructions become functions in `dot_products.ll`.
"""

import contextlib
import dataclasses
import re
from pathlib import Path
from unittest import mock

from emitters.kernel import codegen, memory
from emitters.machine import MACHINES
from hlokiln.format.targets import why_not_runnable

DEFINITIONS = Path(__file__).with_name("dot_products.ll").read_text()


@contextlib.contextmanager
def emulated(target):
    """Yield the name to compile for, so that `target`'s code runs here. Without AVX2 that is this machine's own."""
    if not why_not_runnable(target):
        yield target
        return
    if why_not_runnable("x86-64-v3"):
        yield "host"
        return
    machine, prepared = dataclasses.replace(MACHINES[target], cpu="x86-64-v3", features=""), codegen._prepared

    def with_definitions(text, machine):
        text, count = re.subn(r"@llvm\.x86\.avx512\w*\.(vpdpbusd|dpbf16ps|pmaddw\.d)\.512", r"@\1", text)
        return prepared(text + DEFINITIONS * (count > 0), machine)

    with (
        mock.patch.dict(MACHINES, {"x86-64-v3": machine}),
        mock.patch.object(codegen, "_prepared", with_definitions),
        mock.patch.object(memory, "can_look_up", return_value=False),  # LLVM cannot split AVX-512's permutations.
    ):
        yield "x86-64-v3"
