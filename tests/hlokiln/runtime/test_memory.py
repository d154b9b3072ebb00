"""A process that loads modules without end stays bounded."""

import weakref

import numpy as np

import emitters
from hlokiln.runtime import executable, linker
from tests.hlokiln.support import in_new_process

DOUBLE = "ENTRY e { x = f32[1000] parameter(0)  ROOT y = f32[1000] add(x, x) }"
ONES = np.ones(1000, np.float32)


def test_loading_and_dropping_leaks_nothing(tmp_path):
    emitters.compile(DOUBLE).save(tmp_path / "double.kiln")
    program = """
import ctypes, gc, sys, hlokiln

class Statistics(ctypes.Structure):
    _fields_ = [("before", ctypes.c_int * 7), ("bytes_in_use", ctypes.c_int), ("after", ctypes.c_int * 2)]

def in_use_after(loads):
    for _ in range(loads):
        hlokiln.load(sys.argv[1])
    gc.collect()
    return mallinfo().bytes_in_use

mallinfo = ctypes.CFUNCTYPE(Statistics)(("mallinfo", ctypes.CDLL(None)))
print(in_use_after(128), in_use_after(640))
"""
    # The process uses malloc for Python's objects too, so that one figure covers both Python and LLVM.
    before, after = map(int, in_new_process(program, tmp_path / "double.kiln", PYTHONMALLOC="malloc").split())
    assert before > 0
    assert (after - before) / 640 < 100


def test_an_executable_outlives_the_others_that_shared_its_jit():
    artifact = emitters.compile(DOUBLE)
    survivors = [artifact.load() for _ in range(3 * linker._LIBRARIES_PER_JIT)][:: linker._LIBRARIES_PER_JIT]
    assert [run(ONES)[0].sum() for run in survivors] == [2000] * 3


def test_many_loads_free_the_memory_that_idle_executables_keep():
    artifact = emitters.compile(DOUBLE)
    run = artifact.load()
    (held,), dropped = run(ONES), weakref.ref(run(ONES)[0].base)
    assert dropped() is not None
    for _ in range(executable._LOADS_BETWEEN_SWEEPS):
        artifact.load()
    assert dropped() is None
    assert (run(2 * ONES)[0].sum(), held.sum()) == (4000, 2000)
